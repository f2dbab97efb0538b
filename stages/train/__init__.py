"""The `train` stage: one dictionary, or a sweep of them, from a cache."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np
import psutil
import torch

from stages import architectures
from stages.architectures import Resolved
from stages.jobs.graph import Job, Results, perform_all
from stages.jobs.progress import Progress, log
from stages.jobs.resources import check_disk, check_memory, disk_use
from stages.jobs.workers import helpers, launched
from stages.settings import MAX_CELLS, Settings, as_text, changed, grid, make_key, make_name
from store import Outcome, Request, Running, Store, Work
from tempbench.activations.cache import Cache
from tempbench.activations.sampler import Sampler
from tempbench.devices import default_device, describe, make_room
from tempbench.dictionaries import build
from tempbench.dictionaries.base import ImpossibleError
from tempbench.dictionaries.folder import (
    CHECKPOINT,
    CONFIG,
    WEIGHTS,
    config_as_json,
    config_from,
    write_config,
)
from tempbench.errors import InputError, require
from tempbench.files import intact
from tempbench.training.loop import Point, fit, held_out_batch, held_out_scores
from tempbench.training.trainer import SMOKE_STEPS, Trainer, is_toy, samples, untrained

VERSION = 1
HELPER_STEPS, HELPER_BYTES = 2500, 1 << 30
"""The toy steps that repay a helper's start, and the memory that it may take."""


class _Curve(Progress):
    def stepped(self, point: Point | None) -> None:
        if point:
            self.pending.setdefault("curve_points", []).append(point._asdict())
            self.bar.set_postfix_str(f"nmse {point.nmse:.3f}, L0 {point.l0:.1f}", refresh=False)
        self.advance()


class _Run:
    def __init__(self, store: Store, cache: Work | Request, config: Resolved, name: str | None):
        self._store, self._config, self._device = store, config, default_device()
        arch, d, t = config.arch, config.dictionary, config.training
        key = make_key("train", VERSION, arch, changed(d), changed(t), cache.key)
        window = f"T{d.window}" if d.window > 1 else ""
        self.request = Request(
            key=key,
            kind="run",
            default_name=make_name(key, arch, window, f"k{d.k_pos}", f"s{t.seed}"),
            name=name,
            config={**config_as_json(d), "training": asdict(t)},
            facts={
                "arch": arch,
                "cache": cache.key,
                "variant": f"{config.variant} method={VERSION} cache={cache.key}",
                "options": dict(word.split("=", 1) for word in config.variant.split()[1:]),
                "smoke": t.steps < SMOKE_STEPS,
            },
            inputs=[cache.key],
            total=t.steps,
        )
        self._cache_key, self._positions = cache.key, cache.facts["positions"]

    def cell(self) -> Job:
        d, t = self._config.dictionary, self._config.training
        matrix = d.d_sae * (d.d_in if d.sample_length else d.d_sae)
        vectors = t.batch_size * (d.sample_length or self._positions) * d.n_layers
        return Job(
            self.request,
            self._train,
            describe(self._device),
            self._check,
            whole=lambda folder: intact(folder / CONFIG, folder / WEIGHTS),
            tidy=lambda folder: (folder / CHECKPOINT).unlink(missing_ok=True),
            cost=t.steps * vectors * matrix,
        )

    @cached_property
    def _cache(self) -> Work:
        return self._store.find("cache", self._cache_key)

    def _samplers(self) -> tuple[Sampler, Sampler]:
        d, t = self._config.dictionary, self._config.training
        cache = Cache(self._store.folder(self._cache), d.layers)
        return samples(cache, d, t), samples(cache, d, t, held_out=True)

    def _check(self) -> None:
        d, t, device = self._config.dictionary, self._config.training, self._device
        with torch.device("meta"):
            weights = 4 * sum(p.numel() for p in build(d).parameters())
        # Weights, gradients and two moments, and a few arrays of the batch's size.
        positions = d.sample_length or self._positions
        rows = t.batch_size * (positions - d.window + 1)
        needed = 4 * weights + 4 * rows * (2 * d.d_sae + 4 * d.slots * d.d_in)
        gpu = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None
        needed += 3 * weights // 4 if gpu else 0  # half-precision copies, and one product
        check_memory(needed, gpu, "This run", "Lower --d-sae, --window or --batch-size")
        # While a checkpoint is written, the one before it is still there.
        held = disk_use(self._store.root / "runs" / self.request.default_name)
        check_disk(self._store.root, 6 * weights - held, "This run", "Lower --d-sae")
        self._samplers()

    def _train(self, running: Running) -> Outcome:
        d, t, folder = self._config.dictionary, self._config.training, running.folder
        training, held_out = self._samplers()
        name = self.request.name or self.request.default_name
        epochs = t.steps * t.batch_size / len(training)
        log.info("Training %s: %.3g epochs of %s samples.", name, epochs, f"{len(training):,}")
        make_room()
        trainer = Trainer(untrained(d, t, training), t, training, self._device)
        if intact(folder / CHECKPOINT):
            trainer.restore(folder / CHECKPOINT)
            log.info("Resuming from step %d.", trainer.steps_done)
        elif (folder / CHECKPOINT).exists():
            log.warning("%s is damaged, so the run starts again.", folder / CHECKPOINT)
        with self._store.transaction() as db:
            stale = [self.request.key, trainer.steps_done]
            db.execute("DELETE FROM curve_points WHERE key = ? AND step > ?", stale)
        about = {"arch": self._config.arch, "training": asdict(t), "cache": self._cache.facts}
        write_config(folder, d, about)
        probe = held_out_batch(held_out, trainer.dictionary)
        with _Curve(running, t.steps, "steps", trainer.steps_done) as curve:
            fit(trainer, probe, folder, curve)
        nmse, l0 = held_out_scores(trainer.dictionary, probe)
        parameters = sum(p.numel() for p in trainer.dictionary.parameters() if p.requires_grad)
        return Outcome(
            {
                "nmse": nmse if np.isfinite(nmse) else None,
                "l0": l0,
                "dead": trainer.dictionary.n_dead(),
                "parameters": parameters,
                "tokens_seen": trainer.tokens_seen,
                "precision": trainer.precision,
            }
        )


def combinations(settings: Settings) -> list[tuple[str, dict[str, Any]]]:
    """Each architecture with each combination of those settings that it takes."""
    rest = {k: v for k, v in settings.items() if k not in ("arch", "cache", "name")}
    asked = settings.get("arch") or ""
    archs = [str(a).strip() for a in (asked if isinstance(asked, list) else str(asked).split(","))]
    types = {arch: architectures.settable(arch) for arch in archs}
    known = {name: kind for own in types.values() for name, kind in own.items()}
    for name in [
        name for name in rest if name not in known and name in architectures.fixed(archs[0])
    ]:
        value = architectures.fixed(archs[0])[name]
        require(
            as_text({name: rest.pop(name)}) == as_text({name: value}),
            f"{archs[0]} always has {as_text({name: value})}. Leave that setting out, or choose "
            "another architecture.",
        )
    found = [
        (arch, cell)
        for arch, own in types.items()
        for cell in grid({k: v for k, v in rest.items() if k in own or k not in known}, known | own)
    ]
    require(
        len(found) <= MAX_CELLS, f"This sweep has {len(found):,} cells; the limit is {MAX_CELLS:,}."
    )
    return found


def chosen_cache(store: Store, name: str | None) -> Work:
    if name is not None:
        cache = store.find("cache", str(name))
    elif caches := store.work("kind = 'cache'"):
        cache = caches[-1]
        log.info("Using the cache %s, the one last asked for.", cache.name)
    else:
        raise InputError(f"There is no cache in {store.root}. Make one with `tempbench cache`.")
    require(
        cache.status == "done",
        f"The cache {cache.name} is not finished ({store.observed(cache).status}). Repeat its "
        "`tempbench cache` command, or choose another with --cache.",
    )
    return cache


def plan(
    store: Store, settings: Settings, caches: Sequence[Work | Request] = ()
) -> tuple[list[Job], list[tuple[str, str]]]:
    """The cells of a sweep over `caches`, and those that are impossible, with the reason."""
    asked, alone = combinations(settings), not caches
    if "cache" in settings or not caches:
        planned = [cache for cache in caches if cache.name == settings["cache"]]
        caches = planned or [chosen_cache(store, settings.get("cache"))]
    name, single = settings.get("name"), len(asked) * len(caches) == 1
    require(single or name is None, "--name fits one run, not a sweep of them.")
    cells, skipped = [], []
    for cache in caches:
        for arch, values in asked:
            try:
                config = architectures.resolve(arch, values, cache.facts)
                cells.append(_Run(store, cache, config, name and str(name)).cell())
            except ImpossibleError as error:
                if single and alone:
                    raise
                skipped.append((f"{arch} {as_text(values)}".strip(), str(error)))
    return cells, skipped


def spare_cores(store: Store, cells: Sequence[Job]) -> int:
    """How many helpers these runs can keep busy. A toy run uses one core, and others use all."""
    requests = {cell.request.key: cell.request for cell in cells}
    if launched() or default_device().type != "cpu":
        return 0
    if not all(is_toy(config_from(request.config)) for request in requests.values()):
        return 0
    for work in store.done(requests):
        del requests[work.key]
    steps = sum(request.total for request in requests.values())
    room = psutil.virtual_memory().available // HELPER_BYTES
    return max(0, min(torch.get_num_threads(), len(requests), steps // HELPER_STEPS, room) - 1)


def _help(store: Store, settings: Settings) -> None:
    perform_all(store, plan(store, settings)[0])


def train(store: Store, settings: Settings, dry_run: bool = False) -> Results:
    cells, skipped = plan(store, settings)
    if not cells:
        raise InputError(f"No cell of this sweep is possible. {skipped[0][1]}")
    pinned = {**settings, "cache": cells[0].request.inputs[0]}
    with helpers(0 if dry_run else spare_cores(store, cells), partial(_help, store, pinned)):
        results = perform_all(store, cells, dry_run)
    results.skipped += skipped
    return results
