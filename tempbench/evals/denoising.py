"""The `denoising` suite: recovery of hidden states from their noisy firings (section 4)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="denoising",
    title="Denoising",
    about="On synthetic data, whether a code recovers hidden states from their noisy firings.",
    metrics={
        "r2_global": Metric("Held-out R² of a ridge probe from the code to the hidden states."),
        "r2_local": Metric("Held-out R² of a ridge probe from the code to the firings."),
        "r_global": Metric("Correlation of each feature's best latent with its hidden state."),
        "r_local": Metric("Correlation of each feature's best latent with its firings."),
        "auc": Metric("How closely atoms match the feature directions; a perfect match is 0.990."),
    },
    columns=[Column(metric) for metric in ("r2_global", "r2_local", "r_global", "r_local", "auc")],
    controls={
        "raw": "The activations themselves, in place of a code.",
        "emissions": "The true firings, which are the most that one token alone can tell.",
        "bayes": "The posterior of the hidden states, a ceiling for the global metrics only.",
    },
    note="`emissions` is the most that one token can tell, and `bayes` the ceiling for the "
    "global metrics. Averaging a per-token code over a window also passes `emissions`.",
    recipe="synthetic",
    synthetic=True,
    order=20,
)
