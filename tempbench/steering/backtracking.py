"""Inducing backtracking with a mined feature (section 5.2, appendix F)."""

from tempbench.evals.description import Column, Description, Metric

DESCRIPTION = Description(
    name="backtracking",
    stage="steer",
    title="Backtracking",
    about="Whether steering with one feature induces backtracking.",
    metrics={
        "delta_gc": Metric("Backtracking events added for each question, at the best magnitude."),
        "delta_gc_held_out": Metric("delta_gc with the magnitude chosen on the other questions."),
        **{
            f"{metric}_{end}": Metric(f"The {end} end of {metric}'s 95% interval over questions.")
            for metric in ("delta_gc", "delta_gc_held_out")
            for end in ("low", "high")
        },
        "peak_magnitude": Metric("The magnitude m* with the highest delta_gc.", "neither"),
        "net_rescue": Metric("Right answers at m*, less those at magnitude 0."),
        **{
            f"{name}{suffix}": Metric(f"Answers that turn {turn} {between}.", "neither", "count")
            for name, turn in (("rescues", "right"), ("regressions", "wrong"))
            for suffix, between in (
                ("", "from magnitude 0 to m*"),
                ("_uncut", "from the uncut trace to m*"),
                ("_uncut_at_0", "from the uncut trace to magnitude 0"),
            )
        },
        **{
            f"{name}{suffix}": Metric(f"Continuations at {at} that {kind}.", "neither", "count")
            for name, kind in (
                ("coherent_backtracking", "are coherent and backtrack"),
                ("coherent_other", "are coherent and do not backtrack"),
                ("incoherent_backtracking", "are incoherent and backtrack"),
                ("incoherent_other", "are incoherent and do not backtrack"),
                ("missing", "lack a verdict"),
            )
            for suffix, at in (("", "m*"), ("_at_0", "magnitude 0"))
        },
        "keyword_rate": Metric('The share of words at m* that are "wait" or "hmm".', "neither"),
        "keyword_rate_at_0": Metric("keyword_rate at magnitude 0.", "neither"),
        "unscored": Metric("Continuations for which the judge gave no count.", "lower", "count"),
    },
    columns=[
        *map(Column, ("delta_gc", "delta_gc_low", "delta_gc_high", "delta_gc_held_out")),
        *map(Column, ("peak_magnitude", "net_rescue", "keyword_rate", "unscored")),
    ],
    controls={"random": "A random direction of the same norm, through the same sweep."},
    note="delta_gc is a maximum over magnitudes, which noise lifts; delta_gc_held_out is not.",
    recipe="paper-backtracking",
    overview_task="Inducing backtracking",
    order=61,
)
