"""The `import` and `export` stages: other tools' dictionaries as runs, and runs as theirs."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

import tempbench
from stages.eval import named_runs
from stages.jobs.graph import Job, Results, perform_all
from stages.jobs.resources import check_disk
from stages.settings import Settings, as_text, changed, make, make_key, make_name
from stages.train import chosen_cache
from store import Outcome, Request, Running, Store, Work
from tempbench import formats
from tempbench.activations.cache import Cache
from tempbench.dictionaries import Dictionary
from tempbench.dictionaries.folder import CONFIG, WEIGHTS, config_as_json, write_config
from tempbench.dictionaries.portable import Portable
from tempbench.errors import InputError, choose, require
from tempbench.files import intact, write_tensors
from tempbench.progress import log
from tempbench.training.loop import held_out_batch, held_out_scores
from tempbench.training.trainer import TrainConfig, samples

VERSION = 1
ARCH = "imported"
SUSPECT_NMSE = 0.5


@dataclass(frozen=True, kw_only=True)
class ImportConfig:
    source: str
    """A folder, or OWNER/REPO/FOLDER on the Hub."""
    cache: str | None = None
    """The cache to score it on; by default the latest of its model and layer."""
    layer: int | None = None
    """For files that do not name theirs."""
    name: str | None = None
    centred: bool | None = None
    """Whether it was trained on a residual stream that TransformerLens had centred."""
    unit_decoder: bool = False
    """Rescale the latents so that each atom has norm 1."""


def _fetch(source: str) -> Path:
    """A local path. From the Hub, only the one dictionary is downloaded."""
    if (local := Path(source).expanduser()).exists():
        return local
    found = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@([\w.-]+))?((?:/\w[\w.-]*)*)/?", source)
    if not found:
        raise InputError(f"{source} is neither a folder nor OWNER/REPO/FOLDER on the Hub.")
    repo, revision, inside = found[1], found[2], Path(found[3].lstrip("/"))
    folder = inside.parent if inside.name in formats.READERS else inside
    files = [folder / name for name in (*formats.READERS, "cfg.json", "config.json")]
    wanted = [file.as_posix() for file in (*files, folder.parent / "config.json")]
    try:
        root = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted))
    except (OSError, HFValidationError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"Cannot find {source} as a folder or on the Hub ({cause}). Check the spelling and "
            "the network; if it is gated or private, run `hf auth login`."
        ) from error
    require(
        any((root / folder / name).is_file() for name in formats.READERS),
        f"{source} holds none of {', '.join(formats.READERS)}. Name one dictionary's folder, as "
        f"{repo}/FOLDER.",
    )
    return root / inside


def _short(model: str | None) -> str:
    """Tools name a model with or without its owner, and TransformerLens calls gpt2 gpt2-small."""
    return Path(model or "").name.lower().replace("gpt2-small", "gpt2")


def _cache(store: Store, name: str | None, foreign: formats.Foreign, layer: int | None) -> Work:
    c, model = foreign.dictionary.config, foreign.model

    def same_model(cache: Work) -> bool:
        return not model or _short(model) == _short(cache.facts["model"])

    if name is not None:
        cache = chosen_cache(store, name)
        if not same_model(cache):
            log.warning("It was trained on %s, and will read %s.", model, cache.facts["model"])
        return cache
    layers = range(0) if layer is None else replace(c, layer=layer).layers
    for cache in map(store.observed, reversed(store.work("kind = 'cache' AND status = 'done'"))):
        fits = cache.facts["d"] == c.d_in and set(layers) <= set(cache.facts["layers"])
        if cache.status == "done" and fits and same_model(cache):
            log.info("Using the cache %s, of %s.", cache.name, cache.facts["model"] or "a bench")
            return cache
    span = "-".join(dict.fromkeys(map(str, (*layers[:1], *layers[-1:])))) or "L"
    raise InputError(
        f"A run is scored on a cache, and {store.root} has none that suits this dictionary of "
        f"width {c.d_in}. Make one with `tempbench cache {model or 'MODEL'} --layer {span}`, or "
        "name a cache of a related model with --cache."
    )


def _place(store: Store, config: ImportConfig, foreign: formats.Foreign) -> Work:
    """Settle the cache and the layer that the dictionary reads."""
    require(
        config.layer is None or foreign.layer in (None, config.layer),
        f"This dictionary reads layer {foreign.layer}, not {config.layer}. Leave --layer out.",
    )
    layer = config.layer if foreign.layer is None else foreign.layer
    cache = _cache(store, config.cache, foreign, layer)
    held, d = cache.facts["layers"], cache.facts["d"]
    if layer is None:
        require(len(held) == 1, f"Its files name no layer. Choose one of {held} with --layer.")
        log.info("Its files name no layer, so it will read the cache's layer %d.", layer := held[0])
    c = foreign.dictionary.config = replace(foreign.dictionary.config, layer=layer)
    require(
        c.d_in == d and set(c.layers) <= set(held),
        f"This dictionary reads layers {list(c.layers)} of width {c.d_in}, but the cache "
        f"{cache.name} holds layers {held} of width {d}. Choose another --cache.",
    )
    return cache


def _adapt(config: ImportConfig, foreign: formats.Foreign) -> None:
    require(
        config.centred is not None or not foreign.maybe_centred,
        "This dictionary may have been trained on a residual stream that TransformerLens had "
        "centred, and its codes depend on that. Add --set centred=true if the model has LayerNorm "
        "(GPT-2, Pythia) and was loaded with center_writing_weights, as for gpt2-small-res-jb. "
        "Otherwise add --set centred=false.",
    )
    sae = foreign.dictionary
    if not isinstance(sae, Portable):
        require(not (config.centred or config.unit_decoder), "A TFA is imported only as it is.")
        return
    sae.config = replace(sae.config, centred=bool(config.centred))
    if config.unit_decoder:
        sae.unit_decoder()
    low, high = sae.W_dec.norm(dim=1).aminmax()
    if high > 1.1 * low:
        log.warning(
            "Its atoms have norms from %.3g to %.3g, which sways suites that rank latents by "
            "activation.%s",
            *(low, high),
            " --set unit_decoder=true evens them." * (sae.config.selection == "threshold"),
        )


def _measure(dictionary: Dictionary, folder: Path) -> tuple[float, float]:
    """NMSE and L0 on the sample that `train` reports on. A threshold's L0 becomes its k_pos."""
    c = dictionary.config
    held_out = samples(Cache(folder, c.layers), c, TrainConfig(), held_out=True)
    nmse, l0 = held_out_scores(dictionary, held_out_batch(held_out, dictionary))
    if isinstance(dictionary, Portable) and dictionary.config.selection == "threshold":
        k_pos = min(max(1, round(l0)), c.d_sae // c.slots)
        dictionary.config = replace(dictionary.config, k_pos=k_pos)
    if nmse > SUSPECT_NMSE:
        log.warning("It reconstructs this cache poorly. Are the model and the layer its own?")
    return nmse, l0


def _digest(dictionary: Dictionary) -> str:
    digest = hashlib.sha256()
    for tensor in dictionary.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def import_run(store: Store, settings: Settings) -> Results:
    config = make(ImportConfig, settings)
    foreign = formats.read(_fetch(config.source))
    cache, dictionary = _place(store, config, foreign), foreign.dictionary
    _adapt(config, foreign)
    digest = _digest(dictionary)
    key = make_key("import", VERSION, digest, changed(dictionary.config), cache.key)
    nmse, l0 = _measure(dictionary, store.folder(cache))
    c, parameters = dictionary.config, sum(p.numel() for p in dictionary.parameters())
    label = make_name(key, foreign.file.parent.name)
    shown = {"source": label, "window": c.window, "k_pos": c.k_pos, "d_sae": c.d_sae}
    shown = {name: value for name, value in shown.items() if (name, value) != ("window", 1)}
    origin: dict[str, Any] = {
        "source": config.source,
        "format": foreign.format,
        "file": str(foreign.file),
        "model": foreign.model,
        "unit_decoder": config.unit_decoder,
    }
    request = Request(
        key=key,
        kind="run",
        default_name=f"{ARCH}-{label}",
        name=config.name,
        # With no training settings, the views show no seed or steps.
        config={**config_as_json(c), "training": {}, ARCH: origin},
        facts={
            "arch": ARCH,
            "cache": cache.key,
            "variant": f"{ARCH} {as_text(shown)} method={VERSION} cache={cache.key}",
            "options": {name: str(value) for name, value in shown.items()},
            "smoke": False,
        },
        inputs=[cache.key],
    )

    def save(running: Running) -> Outcome:
        write_config(running.folder, c, {"arch": ARCH, ARCH: origin, "cache": cache.facts})
        write_tensors(running.folder / WEIGHTS, dictionary.state_dict())
        scores = {"nmse": nmse if np.isfinite(nmse) else None, "l0": l0, "dead": None}
        return Outcome(scores | {"parameters": parameters})

    cell = Job(
        request,
        save,
        prepare=lambda: check_disk(store.root, 4 * parameters, "This run", "Free some space"),
        whole=lambda folder: intact(folder / CONFIG, folder / WEIGHTS),
    )
    return perform_all(store, [cell])


def export_run(store: Store, name: str, to: str, out: Path) -> None:
    choose(formats.WRITERS, to, "format")
    [run] = named_runs(store, [name])
    dictionary = tempbench.load_dictionary(store.folder(run))
    cache = store.find("cache", run.facts["cache"])
    bos = None
    if store.observed(cache).status == "done":
        bos = Cache(store.folder(cache)).manifest.bos_id is not None
    formats.write(
        dictionary,
        to,
        out,
        formats.Origin(
            model=cache.facts["model"],
            data=cache.facts["data"],
            context=cache.facts["positions"] + 1,
            prepend_bos=bos,
        ),
    )
    if (c := dictionary.config).slots > 1:
        log.warning(
            "There it reads %d activations concatenated, so it cannot be attached to a model.",
            c.slots,
        )
    if run.facts["smoke"]:
        log.warning("%s is a smoke run. Do not publish it.", run.name)
