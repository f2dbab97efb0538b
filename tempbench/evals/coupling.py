"""The `coupling` suite: whether atoms point at hidden chains or at their emissions (section 4)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="coupling",
    title="Coupling",
    about="On synthetic data, whether the atoms are the hidden chains or only their emissions.",
    metrics={
        "gauc": Metric("How closely atoms match each chain's summed feature directions."),
        "eauc": Metric("How closely atoms match the single feature directions."),
    },
    columns=[Column("gauc"), Column("eauc")],
    controls={"mean": "A dictionary whose only atom is the data's mean."},
    note="`mean` has the data's mean as its only atom. A perfect match scores 0.990.",
    recipe="synthetic",
    synthetic=True,
    order=30,
)
