"""The `core` suite: reconstruction, sparsity, and the loss with the dictionary spliced in."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="core",
    title="Reconstruction",
    about="How much of the held-out activations each dictionary keeps, and how much of the "
    "model's prediction survives when its reconstruction takes their place.",
    metrics={
        "fvu": Metric("The fraction of variance that the reconstruction misses.", "lower"),
        "fvu_inliers": Metric("fvu over the windows that hold no outlier token.", "lower"),
        "l0": Metric("Active latents for each position.", "neither"),
        "l0_novel": Metric("Active latents in TFA's novel code, for each position.", "neither"),
        "dead_fraction": Metric("The share of latents that fire on no held-out window.", "lower"),
        "ce_clean": Metric("The model's own next-token loss.", "neither"),
        "ce_spliced": Metric("The loss with the reconstruction spliced in.", "lower"),
        "ce_ablated": Metric("The loss with the layer's output set to zero.", "neither"),
        "ce_recovered": Metric("The share of the loss from zeroing that the splice wins back."),
        "kl": Metric("KL divergence from the model's predictions to the spliced ones.", "lower"),
    },
    columns=[
        Column(metric)
        for metric in (
            "fvu_inliers",
            "fvu",
            "l0",
            "l0_novel",
            "dead_fraction",
            "ce_recovered",
            "kl",
        )
    ],
    note="fvu_inliers leaves out the windows with an outlier token, which can dominate fvu.",
    recipe="demo",
    # Unlike fvu, it covers the same positions and layer for every architecture.
    overview_score=Column("ce_recovered"),
    order=10,
)
