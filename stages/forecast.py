"""What a dry run of a recipe finds: whether its inputs can be reached, and what it will take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from stages.data import open_data
from stages.data.source import Hub
from stages.grading.judges import Judges, Need, dollars
from stages.jobs.resources import check_disk, size_text
from stages.settings import Settings
from stages.table import Table
from store import Request
from tempbench.dictionaries import build
from tempbench.dictionaries.folder import config_from
from tempbench.errors import InputError
from tempbench.lm.source import locate
from tempbench.shipped import shipped

FINE = "ok"


def _cache_bytes(request: Request) -> int:
    c, facts = request.config, request.facts
    width = facts["d"] * (2 if "16" in c.get("dtype", "float32") else 4) + 16
    return int(c["sequences"] * facts["positions"] * len(facts["layers"]) * width)


def _run_bytes(request: Request) -> int:
    with torch.device("meta"):
        return 4 * sum(p.numel() for p in build(config_from(request.config)).parameters())


@dataclass
class Forecast:
    judges: Judges
    access: dict[tuple[str, str], str] = field(default_factory=dict)
    """For each kind and name of input, `ok` or what is wrong."""
    runs: int = 0
    steps: int = 0
    disk: int = 0
    largest_run: int = 0
    partial: bool = False
    """Some sizes are unknown, because a model is out of reach."""
    _counted: set[str] = field(default_factory=set)

    def _try(self, kind: str, name: str, attempt: Callable[[], object]) -> None:
        if (kind, name) not in self.access:
            try:
                attempt()
                self.access[kind, name] = FINE
            except InputError as error:
                self.access[kind, name] = str(error)

    def model(self, name: str | None, adapter: bool = False) -> None:
        if name:
            source = shipped("models").get(name.lower(), name)
            self._try("adapter" if adapter else "model", name, partial(locate, source, adapter))

    def data(self, name: str | None) -> None:
        if name:
            self._try("data", name, lambda: open_data(name).fingerprint(()))

    def suite(self, name: str, settings: Settings) -> None:
        self.model(settings.get("model"))
        self.model(settings.get("adapter"), adapter=True)
        self.data(settings.get("data", "hh-rlhf" if name == "preference" else None))
        if name == "probing" and "data" not in settings:
            for path in (own["source"]["path"] for own in shipped("datasources")["panel"].values()):
                self._try("data", path, partial(Hub(path, {"path": path}).fingerprint, ()))

    def count(self, requests: Sequence[Request]) -> None:
        """Add the caches and runs that are not done."""
        done = {work.key for work in self.judges.store.work("status = 'done'")} | self._counted
        for request in {r.key: r for r in requests if r.key not in done}.values():
            self._counted.add(request.key)
            if request.kind == "cache":
                self.disk += _cache_bytes(request)
            else:
                self.runs, self.steps = self.runs + 1, self.steps + request.total
                self.disk += (size := _run_bytes(request))
                self.largest_run = max(self.largest_run, size)

    def conclude(self, needs: Sequence[Need]) -> list[Table]:
        judges = self.judges
        for need in () if judges.later else needs:
            self._try("judge", judges.name(need.rubric), partial(judges.check, need.rubric))
        # A run in progress also holds two checkpoints, each three times its weights.
        disk, root = self.disk + 6 * self.largest_run, judges.store.root
        self._try(
            "disk", str(root), lambda: check_disk(root, disk, "This recipe", "Run it in parts")
        )
        calls, cost = judges.estimate(needs)
        totals = [
            ["runs to train", f"{self.runs:,}"],
            ["training steps", f"{self.steps:,}"],
            ["disk for caches and runs", "over " * self.partial + size_text(disk)],
            ["judge calls", "up to " * bool(calls) + f"{calls:,}"],
            ["judge cost", "up to " * bool(cost) + dollars(cost)],
        ]
        notes = ["Disk leaves out the models and the activations that evaluations keep."]
        notes += ["Judge figures take every text at full length, and no call as made."] * bool(
            calls
        )
        access = [[*name, state] for name, state in self.access.items()]
        return [Table(["input", "name", "access"], access), Table(["total", ""], totals, "", notes)]

    @property
    def faults(self) -> int:
        return sum(state != FINE for state in self.access.values())
