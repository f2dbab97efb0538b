"""The job that trains one dictionary, alone or with others that share a streamed cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import psutil
import torch

from stages.inputs.models import recorded_model
from stages.inputs.runs import Run, at_once
from stages.jobs.graph import Job, Member
from stages.jobs.launcher import processes
from stages.jobs.progress import Progress
from stages.jobs.resources import check_disk, check_memory, disk_use
from store import Outcome, Request, Running
from store.metadata import RunMetadata
from tempbench.activations.stream import Stream
from tempbench.devices import default_device, describe, training_device
from tempbench.dictionaries.folder import CHECKPOINT, CONFIG, WEIGHTS
from tempbench.files import intact
from tempbench.progress import log
from tempbench.training.architectures import count_parameters, fresh
from tempbench.training.loop import Observer, Point
from tempbench.training.run import START, Setup, Summary, Training
from tempbench.training.together import Together
from tempbench.training.trainer import samples

MOST_TOGETHER = 32


class _Unrecorded:
    """Stands in for the curve in a process that leaves the recording to another."""

    def stepped(self, point: Point | None) -> None:
        pass

    def flush(self) -> None:
        pass


class _Curve(Progress):
    """Records the training curve along with the run's progress."""

    def stepped(self, point: Point | None) -> None:
        if point:
            self.pending.setdefault("curve_points", []).append(point._asdict())
            self.bar.set_postfix_str(f"nmse {point.nmse:.3f}, L0 {point.l0:.1f}", refresh=False)
        self.advance()


@dataclass(frozen=True)
class PlannedRun:
    """A run that a `train` step asks for."""

    request: Request[RunMetadata]
    run: Run
    setup: Setup

    @property
    def streams(self) -> bool:
        return bool(self.run.cache.config.get("stream"))

    @property
    def positions(self) -> int:
        """The positions in a training sample."""
        return self.setup.config.sample_length or self.run.shape.positions

    @property
    def samples(self) -> int:
        """The samples in a step."""
        return self.setup.config.samples_in(self.setup.training.batch_size)

    @property
    def appetite(self) -> int:
        """The tokens of a stream that the whole run uses up."""
        training, whole = self.setup.training, self.setup.config.sample_length is None
        return training.steps * self.samples * (self.positions if whole else 1)

    @cached_property
    def weight_bytes(self) -> int:
        config, own = self.setup.config, self.setup.own
        if own is None:
            return 4 * count_parameters(config)
        return 4 * sum(p.numel() for p in fresh(config, 0, own).parameters())

    def memory(self) -> int:
        config = self.setup.config
        # Weights, gradients and two moments, and a few arrays of the batch's size.
        rows = self.samples * (self.positions - config.window + 1)
        dense = 4 * rows * (2 * config.d_sae + 4 * config.slots * config.d_in)
        if default_device().type == "cuda":
            dense += 3 * self.weight_bytes // 4  # half-precision copies, and one product
        if self.setup.training.moments == "bf16":
            dense -= self.weight_bytes
        return 4 * self.weight_bytes + dense

    def check(self) -> None:
        store, device = self.run.store, default_device()
        gpu = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None
        check_memory(self.memory(), gpu, "This run", "Lower --d-sae, --window or --batch-size")
        # While a checkpoint is written, the one before it is still there.
        held = disk_use(store.root / str(self.request.path))
        check_disk(store.root, 6 * self.weight_bytes - held, "This run", "Lower --d-sae")
        activations = self.run.activations()
        self.setup.sampler(activations)
        samples(activations, self.setup.config, self.setup.training, held_out=True)
        if self.streams:
            _ = recorded_model(self.run.cache.metadata).blocks

    def _about(self) -> dict[str, Any]:
        """What the run's config file says besides the dictionary's config."""
        [cached] = self.run.store.done([self.run.cache.key])
        about = {"arch": self.request.metadata.arch, "training": asdict(self.setup.training)}
        return about | {"cache": cached.metadata.as_dict()}

    def _curve(self, running: Running, steps_done: int) -> _Curve:
        with self.run.store.transaction() as db:
            sql = "DELETE FROM curve_points WHERE key = ? AND step > ?"
            db.execute(sql, [self.request.key, steps_done])
        return _Curve(running, self.setup.training.steps, "steps", steps_done)

    def _outcome(self, summary: Summary) -> Outcome:
        return Outcome(replace(self.request.metadata, **summary._asdict()))

    def _train(
        self, folder: Path, name: str, observe: Callable[[int], AbstractContextManager[Observer]]
    ) -> Summary:
        cache, model = self.run.activations(), partial(recorded_model, self.run.cache.metadata)
        stream = Stream(cache, model, self.setup.shard) if self.streams else None
        return self.setup.train(cache, folder, name, self._about(), observe, stream)

    def train(self, running: Running) -> Outcome:
        curve = partial(self._curve, running)
        return self._outcome(self._train(running.folder, running.name, curve))

    def follow(self, folder: Path) -> None:
        """Train this process's latents of a sharded run, which the first process records."""
        self._train(folder, self.request.default_name, lambda _: nullcontext(_Unrecorded()))

    @contextmanager
    def join(
        self, stream: Stream, together: Together, running: Running
    ) -> Iterator[Callable[[], Outcome]]:
        """Begin the run on a shared stream, and give the function that takes it to its end."""

        def finish(training: Training) -> Outcome:
            together.finish(training)
            return self._outcome(training.summary())

        cache, curve, folder = self.run.activations(), partial(self._curve, running), running.folder
        with self.setup.begin(cache, folder, running.name, self._about(), curve, stream) as begun:
            together.add(begun)
            yield partial(finish, begun)


class Sweep:
    """The runs of one `train` step."""

    def __init__(self) -> None:
        self._runs: dict[str, PlannedRun] = {}
        self._jobs: dict[str, Job[RunMetadata]] = {}

    def add(self, planned: PlannedRun) -> Job[RunMetadata]:
        """Give the job that trains this run."""
        config, training = planned.setup.config, planned.setup.training
        matrix = config.d_sae * (config.d_in if config.sample_length else config.d_sae)
        vectors = training.steps * planned.samples * planned.positions * config.n_layers
        shards, device = planned.setup.shard.count, describe(training_device(training.mps))
        job = Job(
            planned.request,
            planned.train,
            device if shards == 1 else f"{shards} × {device}",
            planned.check,
            whole=lambda folder: intact(folder / CONFIG, folder / WEIGHTS, *folder.glob(START)),
            tidy=lambda folder: (folder / CHECKPOINT).unlink(missing_ok=True),
            cost=vectors * matrix,
            disk=lambda: planned.weight_bytes,
            at_once=1 if planned.streams else at_once(config),
            company=partial(self._company, planned) if planned.streams and shards == 1 else None,
            follow=planned.follow,
        )
        self._runs[job.request.key], self._jobs[job.request.key] = planned, job
        return job

    def _group(self, first: PlannedRun, others: Sequence[PlannedRun]) -> list[PlannedRun]:
        """A run, with as many of the others of its cache as fit in memory beside it."""
        family = [own for own in self._runs.values() if own.run.cache.key == first.run.cache.key]
        most = min(MOST_TOGETHER, -(-len(family) // processes()))  # each process gets some
        group = [first]
        for other in others:
            if len(group) < most and other.run.cache.key == first.run.cache.key:
                needed = sum(own.memory() for own in [*group, other])
                if needed < psutil.virtual_memory().available / 2:
                    group.append(other)
        return group

    def _company(self, first: PlannedRun, free: Sequence[Job[Any]]) -> list[Member]:
        others = [self._runs[job.request.key] for job in free if job.request.key in self._runs]
        group = sorted(self._group(first, others), key=lambda own: -own.appetite)
        layers = sorted({layer for own in group for layer in own.setup.config.layers})
        model = partial(recorded_model, first.run.cache.metadata)
        stream, together = Stream(first.run.activations().at(layers), model), Together()
        if len(group) > 1:
            log.info("%d runs share the model's pass.", len(group))
        return [
            Member(self._jobs[own.request.key], partial(own.join, stream, together))
            for own in group
        ]
