"""The `steer` stage: write a dictionary's features into a model, and measure what changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.eval import named_runs
from stages.eval.suite import Run
from stages.judge.panel import Need, Panel, Pending
from stages.report.table import Table
from stages.settings import Settings, choose, make
from stages.steer.backtracking import Backtracking, BacktrackingConfig
from stages.steer.misalignment import Misalignment, MisalignmentConfig
from stages.steer.prompt import PromptConfig, steer_prompt
from stages.steer.rounds import Writer, WriterConfig
from stages.steer.study import Study
from stages.steer.traces import Traces, TracesConfig, export
from stages.sweep import Sweep
from store import Store, Work
from tempbench.errors import InputError, require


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


def planned_calls(panel: Panel, name: str, config: WriterConfig, runs: int) -> list[Need]:
    """The most judge calls for this many runs, none of which need exist yet."""
    if isinstance(config, ExportConfig):
        return Traces(panel, config).needs()
    return STUDIES[name].needs(config, runs, 1) if name in STUDIES else []


def _objection(run: Run, config: WriterConfig) -> str | None:
    if not run.cache.facts["model"]:
        return "It was trained on synthetic data, not on a model's activations."
    subject, c = Writer(run.store, "", config, run).subject, run.config
    if subject.d != c.d_in or subject.n_layers <= c.layer:
        return (
            f"It writes {c.d_in} numbers to layer {c.layer}, but {subject.source.name} has "
            f"{subject.n_layers} layers of width {subject.d}. Choose another --model."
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
    objections = {place: _objection(runs[0], config) for place, runs in groups.items()}
    kept = [runs for place, runs in groups.items() if not objections[place]]
    skipped = [(r.work.name, why) for p, why in objections.items() if why for r in groups[p]]
    if skipped and (strict or not kept):
        raise InputError(f"Cannot steer with {skipped[0][0]}. {skipped[0][1]}")
    return kept, skipped


def _export_traces(panel: Panel, config: ExportConfig) -> Sweep:
    traces, writer = Traces(panel, config), Writer(panel.store, "backtracking", config, None)
    if not panel.store.get(traces.key(writer)):
        panel.announce(traces.needs())
    try:
        work = traces.make(writer)
    except Pending as wait:
        return Sweep(skipped=[("steer traces", str(wait))])
    export(panel.store, work, Path(config.out).expanduser())
    return Sweep(done=[work])


def steer(
    panel: Panel,
    name: str,
    names: Sequence[str],
    settings: Settings,
    runs: Sequence[Work] | None = None,
) -> tuple[Sweep, list[Table]]:
    """Steer with the named runs, else with `runs`, else with every finished run that fits."""
    config, store = make_config(name, settings), panel.store
    if isinstance(config, ExportConfig):
        require(not names, "steer traces takes no run.")
        return _export_traces(panel, config), []
    works = named_runs(store, names) if names or runs is None else runs
    groups, skipped = _suitable(store, works, config, strict=bool(names))
    sweep = Sweep(skipped=skipped)
    if isinstance(config, PromptConfig):
        chosen = [run for group in groups for run in group]
        require(len(chosen) == 1, "steer prompt takes one run. Name it after `prompt`.")
        return sweep, [steer_prompt(chosen[0], config)]
    studies = [STUDIES[name](panel, config, group) for group in groups]
    panel.announce([need for study in studies for need in study.calls_left()])
    while studies:  # a finished study lets go of its model
        sweep.extend(studies.pop(0).conduct())
    return sweep, []
