"""What a recipe will read and how much it will do, found without doing any of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stages.data import open_data
from stages.jobs.graph import Job
from stages.jobs.resources import check_disk, size_text
from stages.table import Table
from store import Store
from store.metadata import RunMetadata
from tempbench.errors import InputError

OK = "ok"


@dataclass
class Preview:
    """Steps fill this in, in their order, before any of them starts."""

    caches: int = 1
    """How many the last `cache` step makes."""
    runs: int = 0
    """How many are trained after that step."""
    stored_runs: int = 0
    """How many the store holds, which a step takes if none has been trained."""
    latents: int | None = None
    """The largest d_sae of the last `train` step, if it names one."""
    promised: set[str] = field(default_factory=set)
    """The files that earlier steps will write."""
    inputs: dict[tuple[str, str], Callable[[], object]] = field(default_factory=dict)
    """For the kind and name of each input, a function that fails if it is out of reach."""
    access: dict[tuple[str, str], str] = field(default_factory=dict)
    """What `check_inputs` has found for each: `ok`, or what is wrong."""
    steps: list[int] = field(default_factory=list)
    """The training steps of each run that is not done."""
    disk: int = 0
    largest_run: int = 0
    incomplete: bool = False
    """Some sizes are unknown, because a model is out of reach."""
    _counted: set[str] = field(default_factory=set)

    def reads(self, data: str | None) -> None:
        """Note that a step reads this file or dataset."""
        if data and data not in self.promised:
            self.inputs["data", data] = lambda: open_data(data).fingerprint(())

    def check_inputs(self) -> None:
        for name in [name for name in self.inputs if name not in self.access]:
            try:
                self.inputs[name]()
                self.access[name] = OK
            except InputError as error:
                self.access[name] = str(error)

    def count(self, store: Store, jobs: Sequence[Job[Any]]) -> list[tuple[str, str]]:
        """Add up the jobs that are not done, and return each job's name and state."""
        states, listed = {work.key: work.status for work in store.all()}, []
        for job in jobs:
            request = job.request
            if request.key in self._counted:
                continue
            self._counted.add(request.key)
            listed.append((request.name or request.default_name, states.get(request.key, "to do")))
            if states.get(request.key) != "done":
                self.disk += (size := job.disk())
                if isinstance(request.metadata, RunMetadata):
                    self.steps.append(request.total)
                    self.largest_run = max(self.largest_run, size)
        return listed

    def tables(self, store: Store, judge_calls: int, judge_cost: str) -> list[Table]:
        """Each input's state, and the totals."""
        # A run in progress also holds two checkpoints, each three times its weights.
        needed = self.disk + 6 * self.largest_run
        check = partial(check_disk, store.root, needed, "This recipe", "Run it in parts")
        self.inputs["disk", str(store.root)] = check
        self.check_inputs()
        disk, up_to = size_text(needed), "up to " if judge_calls else ""
        totals = [
            ["runs to train", f"{len(self.steps):,}"],
            ["training steps", f"{sum(self.steps):,}"],
            ["disk for caches and runs", f"over {disk}" if self.incomplete else disk],
            ["judge calls", f"{up_to}{judge_calls:,}"],
            ["judge cost", f"{up_to}{judge_cost}"],
        ]
        notes = ["Disk leaves out the models and the activations that evaluations keep."]
        if judge_calls:
            notes.append("Judge figures take every text at full length, and no call as made.")
        access = [[*name, state] for name, state in self.access.items()]
        return [Table(["input", "name", "access"], access), Table(["total", ""], totals, "", notes)]
