"""The `steer` stage: write a dictionary's features into a model, and measure what changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.eval import named_runs
from stages.eval.suite import Run
from stages.grading.judges import Judges, Need, Pending
from stages.jobs.graph import Results
from stages.settings import Settings, make
from stages.steer.backtracking import Backtracking, BacktrackingConfig
from stages.steer.misalignment import Misalignment, MisalignmentConfig
from stages.steer.prompt import PromptConfig, steer_prompt
from stages.steer.rounds import Writer, WriterConfig
from stages.steer.study import Study
from stages.steer.traces import Traces, TracesConfig, export
from stages.table import Table
from store import Store, Work
from tempbench.errors import InputError, choose, require


@dataclass(frozen=True, kw_only=True)
class ExportConfig(TracesConfig):
    out: str = "traces.jsonl"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.out.endswith(".jsonl"), "out must end in .jsonl.")
        inputs = {Path(name).expanduser().resolve() for name in self.sources() if name}
        require(Path(self.out).expanduser().resolve() not in inputs, "out would replace an input.")


STUDIES: dict[str, type[Study[Any]]] = {"backtracking": Backtracking, "misalignment": Misalignment}
CONFIGS: dict[str, type[WriterConfig]] = {
    "backtracking": BacktrackingConfig,
    "misalignment": MisalignmentConfig,
    "prompt": PromptConfig,
    "traces": ExportConfig,
}


def make_config(name: str, settings: Settings) -> WriterConfig:
    return make(choose(CONFIGS, name, "study"), settings)


def planned_calls(judges: Judges, name: str, config: WriterConfig, runs: int) -> list[Need]:
    """The most judge calls for this many runs, none of which need exist yet."""
    if isinstance(config, ExportConfig):
        return Traces(judges, config).needs()
    return STUDIES[name].needs(config, runs, 1) if name in STUDIES else []


def _skip_reason(run: Run, config: WriterConfig) -> str | None:
    if not run.cache.facts["model"]:
        return "It was trained on synthetic data, not on a model's activations."
    lm, c = Writer(run.store, "", config, run).lm, run.config
    if lm.d != c.d_in or lm.n_layers <= c.layer:
        return (
            f"It writes {c.d_in} numbers to layer {c.layer}, but {lm.source.name} has "
            f"{lm.n_layers} layers of width {lm.d}. Choose another --model."
        )
    return None


def _suitable(
    store: Store, works: Sequence[Work], config: WriterConfig, strict: bool
) -> tuple[list[list[Run]], list[tuple[str, str]]]:
    """The runs that can be steered, by cache and layer, and the others with the reason."""
    caches = {cache.key: cache for cache in store.work("kind = 'cache'")}
    groups: dict[tuple[str, int], list[Run]] = {}
    for work in {work.key: work for work in works}.values():
        run = Run(store, work, caches[work.facts["cache"]])
        groups.setdefault((run.cache.key, run.config.layer), []).append(run)
    skip_reasons = {place: _skip_reason(runs[0], config) for place, runs in groups.items()}
    kept = [runs for place, runs in groups.items() if not skip_reasons[place]]
    skipped = [(r.work.name, why) for p, why in skip_reasons.items() if why for r in groups[p]]
    if skipped and (strict or not kept):
        raise InputError(f"Cannot steer with {skipped[0][0]}. {skipped[0][1]}")
    return kept, skipped


def _export_traces(judges: Judges, config: ExportConfig) -> Results:
    traces, writer = Traces(judges, config), Writer(judges.store, "backtracking", config, None)
    if not judges.store.get(traces.key(writer)):
        judges.announce(traces.needs())
    try:
        work = traces.make(writer)
    except Pending as wait:
        return Results(skipped=[("steer traces", str(wait))])
    export(judges.store, work, Path(config.out).expanduser())
    return Results(done=[work])


def steer(
    judges: Judges,
    name: str,
    names: Sequence[str],
    settings: Settings,
    runs: Sequence[Work] | None = None,
) -> tuple[Results, list[Table]]:
    """Steer with the named runs, else with `runs`, else with every finished run that fits."""
    config, store = make_config(name, settings), judges.store
    if isinstance(config, ExportConfig):
        require(not names, "steer traces takes no run.")
        return _export_traces(judges, config), []
    works = named_runs(store, names) if names or runs is None else runs
    groups, skipped = _suitable(store, works, config, strict=bool(names))
    results = Results(skipped=skipped)
    if isinstance(config, PromptConfig):
        chosen = [run for group in groups for run in group]
        require(len(chosen) == 1, "steer prompt takes one run. Name it after `prompt`.")
        return results, [steer_prompt(chosen[0], config)]
    studies = [STUDIES[name](judges, config, group) for group in groups]
    judges.announce([need for study in studies for need in study.calls_left()])
    while studies:  # a finished study lets go of its model
        results.extend(studies.pop(0).conduct())
    return results, []
