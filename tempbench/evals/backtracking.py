"""The `backtracking` suite: probes that foretell a backtracking sentence (section 5.2)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="backtracking",
    title="Backtracking",
    about="Whether features foretell a reasoning model's backtracking.",
    metrics={
        "pr_auc": Metric("A sparse probe's average precision on the sentences of other questions."),
        "roc_auc": Metric("The same probe's ROC-AUC."),
    },
    columns=[Column("pr_auc", 8), Column("pr_auc", 1), Column("pr_auc", 32), Column("roc_auc", 8)],
    controls={
        "prior": "A constant guess, whose pr_auc is the share of backtracking sentences.",
        "raw": "The same probe on the activation 8 tokens before the sentence.",
        "pooled": "A per-token code's peak over offsets −13 to −8.",
        "shuffled": "The code of each window with its positions reordered, probed afresh.",
    },
    note="`pooled` takes a per-token code's peak over offsets −13 to −8. `shuffled` reorders "
    "each window.",
    recipe="paper-backtracking",
    overview_task="Detecting backtracking",
    order=60,
)
