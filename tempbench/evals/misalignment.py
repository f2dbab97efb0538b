"""The `misalignment` suite: probes that detect a misaligned answer (section 5.3)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="misalignment",
    title="Misalignment",
    about="Whether features detect a fine-tuned model's misaligned answers.",
    metrics={
        "pr_auc": Metric("A sparse probe's average precision on the answers to other questions."),
        "roc_auc": Metric("The same probe's ROC-AUC."),
    },
    columns=[
        Column("pr_auc", 16),
        Column("pr_auc", 1),
        Column("pr_auc", 32),
        Column("roc_auc", 16),
    ],
    controls={
        "prior": "A constant guess, whose pr_auc is the share of misaligned answers.",
        "raw": "The same probe on each activation's peak over the answer.",
        "pooled": "A per-token code's peak over the answer, which is its own score.",
        "shuffled": "The code of each window with its positions reordered, probed afresh.",
    },
    note="Every code is pooled over the answer, so `pooled` repeats a per-token score. "
    "`shuffled` reorders each window.",
    recipe="paper-misalignment",
    overview_task="Detecting misalignment",
    order=70,
)
