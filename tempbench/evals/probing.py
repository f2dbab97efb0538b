"""The `probing` suite: how well a few features tell a text's class (section 5.1, appendix C)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="probing",
    title="Probing",
    about="How well a linear probe on a few features tells a text's label.",
    metrics={
        "auc": Metric("Held-out ROC-AUC of an L1 logistic probe on the given number of features."),
        "auc_bar": Metric("The mean of auc over 5 to 640 features, on a log scale (equation 1)."),
    },
    columns=[
        Column("auc_bar"),
        *(Column("auc", budget) for budget in (1, 5, 20, 160, 640)),
        Column("auc_bar", task="all tasks"),
    ],
    controls={
        "raw": "The same probe on the text's mean activation.",
        "untrained": "The same dictionary before its first training step.",
    },
    note="Means over tasks. auc_bar spans 5 to 640 features.",
    recipe="paper-probing",
    order=40,
)
