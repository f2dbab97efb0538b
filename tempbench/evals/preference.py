"""The `preference` suite: features that separate rejected from chosen responses (appendix E)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="preference",
    title="Preference",
    about="The features that separate rejected from chosen responses, and how many merely follow "
    "their length.",
    metrics={
        "semantic_mass": Metric("The semantic features' share of the top features' total |Δμ|."),
        "semantic": Metric("Top features with |r| under 0.2 against length.", "higher", "count"),
        "mixed": Metric("Top features with |r| from 0.2 to 0.5.", "neither", "count"),
        "length_spurious": Metric("Top features with |r| of 0.5 or more.", "lower", "count"),
        "length_chosen": Metric("Mean tokens in a chosen response.", "neither"),
        "length_rejected": Metric("Mean tokens in a rejected response.", "neither"),
        "length_t": Metric("The paired t statistic of rejected less chosen length.", "neither"),
        "length_p": Metric("The p-value of a paired t-test on the lengths.", "neither", "p-value"),
    },
    columns=[
        *map(Column, ("semantic_mass", "semantic", "mixed", "length_spurious")),
        *map(Column, ("length_chosen", "length_rejected", "length_p")),
    ],
    controls={"untrained": "The same dictionary before its first training step."},
    note="`semantic` means only that a feature's correlation with length is under 0.2.",
    recipe="paper-preference",
    order=50,
)
