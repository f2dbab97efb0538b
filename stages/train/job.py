"""The job that trains one dictionary."""

from dataclasses import asdict, replace
from functools import cache

import torch

from stages.inputs.runs import Run, at_once
from stages.jobs.graph import Job
from stages.jobs.progress import Progress
from stages.jobs.resources import check_disk, check_memory, disk_use
from store import Outcome, Request, Running
from store.metadata import RunMetadata
from tempbench.devices import default_device, describe
from tempbench.dictionaries.folder import CHECKPOINT, CONFIG, WEIGHTS
from tempbench.files import intact
from tempbench.training.architectures import count_parameters, fresh
from tempbench.training.loop import Point
from tempbench.training.run import START, Setup
from tempbench.training.trainer import samples


class _Curve(Progress):
    """Records the training curve along with the run's progress."""

    def stepped(self, point: Point | None) -> None:
        if point:
            self.pending.setdefault("curve_points", []).append(point._asdict())
            self.bar.set_postfix_str(f"nmse {point.nmse:.3f}, L0 {point.l0:.1f}", refresh=False)
        self.advance()


def training_job(request: Request[RunMetadata], run: Run, setup: Setup) -> Job[RunMetadata]:
    store, config, training, device = run.store, setup.config, setup.training, default_device()
    positions = config.sample_length or run.shape.positions

    @cache
    def weight_bytes() -> int:
        if setup.own is None:
            return 4 * count_parameters(config)
        return 4 * sum(p.numel() for p in fresh(config, 0, setup.own).parameters())

    def check() -> None:
        # Weights, gradients and two moments, and a few arrays of the batch's size.
        weights, rows = weight_bytes(), training.batch_size * (positions - config.window + 1)
        needed = 4 * weights + 4 * rows * (2 * config.d_sae + 4 * config.slots * config.d_in)
        gpu = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None
        if gpu:
            needed += 3 * weights // 4  # half-precision copies, and one product
        check_memory(needed, gpu, "This run", "Lower --d-sae, --window or --batch-size")
        # While a checkpoint is written, the one before it is still there.
        held = disk_use(store.root / str(request.path))
        check_disk(store.root, 6 * weights - held, "This run", "Lower --d-sae")
        activations = run.activations()
        for held_out in (False, True):
            samples(activations, config, training, held_out)

    def train(running: Running) -> Outcome:
        def curve(steps_done: int) -> _Curve:
            with store.transaction() as db:
                sql = "DELETE FROM curve_points WHERE key = ? AND step > ?"
                db.execute(sql, [request.key, steps_done])
            return _Curve(running, training.steps, "steps", steps_done)

        [cached] = store.done([run.cache.key])
        about = {"arch": request.metadata.arch, "training": asdict(training)}
        about["cache"] = cached.metadata.as_dict()
        summary = setup.train(run.activations(), running.folder, running.name, about, curve)
        return Outcome(replace(request.metadata, **summary._asdict()))

    matrix = config.d_sae * (config.d_in if config.sample_length else config.d_sae)
    return Job(
        request,
        train,
        describe(device),
        check,
        whole=lambda folder: intact(folder / CONFIG, folder / WEIGHTS, *folder.glob(START)),
        tidy=lambda folder: (folder / CHECKPOINT).unlink(missing_ok=True),
        cost=training.steps * training.batch_size * positions * config.n_layers * matrix,
        disk=weight_bytes,
        at_once=at_once(config),
    )
