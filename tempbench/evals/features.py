"""The `features` suite: each feature's top windows, rate, span and survival (appendix G)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="features",
    title="Autointerp",
    about="How far features depend on several positions and on their order, and what a model says "
    "that they mean. The feature browser has each one.",
    metrics={
        "span": Metric("The positions that a feature's atom effectively writes to.", "neither"),
        "survival": Metric("The share of activation left when a window is shuffled.", "neither"),
        "firing": Metric("Features that fire at least once.", "neither", "count"),
        "silhouette": Metric("The silhouette of the clusters of explanations.", "neither"),
        "cohesion": Metric("The mean cosine between the explanations of a cluster.", "neither"),
        "temporal_fraction": Metric(
            "The share of explanations with a word of sequence or position.", "neither"
        ),
        "clusters": Metric("Clusters of explanations.", "neither", "count"),
        "noise_fraction": Metric("The share of explanations in no cluster.", "neither"),
        "explained": Metric("Features that the judge explained.", "neither", "count"),
        "unexplained": Metric("Features for which the judge gave no answer.", "neither", "count"),
    },
    columns=[
        *map(Column, ("span", "survival", "firing", "silhouette", "cohesion", "temporal_fraction")),
        *map(Column, ("clusters", "noise_fraction", "explained", "unexplained")),
    ],
    controls={"untrained": "The same dictionary before its first training step."},
    note="These describe a dictionary; more is not better. Means are over firing features.",
    in_overview=False,
    order=80,
)
