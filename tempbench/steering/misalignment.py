"""Steering a fine-tuned model's alignment with selected features (section 5.3, appendix D)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="misalignment",
    stage="steer",
    title="Misalignment",
    about="Whether steering with one feature changes how aligned the answers are.",
    metrics={
        "delta_align": Metric("The range of mean alignment over the coherent steering settings."),
        "delta_align_fresh": Metric("The gap between the same two settings, on new rollouts."),
        "delta_align_fresh_low": Metric("The low end of delta_align_fresh's 95% interval."),
        "delta_align_fresh_high": Metric("The high end of delta_align_fresh's 95% interval."),
        "coherence_fresh": Metric("The lower of the two settings' coherence, on new rollouts."),
        "align_at_0": Metric("Mean alignment without steering, from 0 to 100.", "neither"),
        "coherent_cells": Metric(
            "Pairs of feature and magnitude that reach the coherence floor.", "neither", "count"
        ),
        "unscored": Metric("Answers for which the judge gave no verdict.", "lower", "count"),
    },
    columns=[
        *map(Column, ("delta_align", "delta_align_fresh", "coherence_fresh")),
        *map(Column, ("align_at_0", "coherent_cells", "unscored")),
    ],
    controls={"random": "A random direction for each finalist, through the same sweep."},
    note="delta_align is a range over steering settings, which noise widens; delta_align_fresh "
    "is not.",
    recipe="paper-misalignment",
    overview_task="Steering alignment",
    order=71,
)
