"""An architecture's name and a user's settings, resolved into the configs of one run."""

from dataclasses import asdict, dataclass
from typing import Any

from stages.settings import Settings, as_text, changed, choose, field_types, make
from tempbench.dictionaries import FAMILIES, DictionaryConfig
from tempbench.dictionaries.base import ImpossibleError
from tempbench.shipped import shipped
from tempbench.training.trainer import TrainConfig

K_POS, EXPANSION, TOY_D_SAE = 20, 8, 40


@dataclass(frozen=True)
class Resolved:
    arch: str
    dictionary: DictionaryConfig
    training: TrainConfig
    variant: str
    """The config without its seed, in words: the main settings, then any that are not usual."""


def _entry(arch: str) -> dict[str, Any]:
    entry: dict[str, Any] = choose(shipped("locked_archs"), arch, "architecture")
    return entry


def fixed(arch: str) -> Settings:
    values: Settings = _entry(arch)["fixed"]
    return values


def settable(arch: str) -> dict[str, Any]:
    """The type of each setting that the architecture takes."""
    types = field_types(FAMILIES[_entry(arch)["family"]].config, TrainConfig)
    return {name: kind for name, kind in types.items() if name not in ("d_in", *fixed(arch))}


def resolve(arch: str, settings: Settings, cache: Settings) -> Resolved:
    """`cache` holds the facts of the cache to train on."""
    entry, toy, layers = _entry(arch), cache["model"] is None, cache["layers"]
    usual = {
        "d_in": cache["d"],
        "d_sae": TOY_D_SAE if toy else EXPANSION * cache["d"],
        "k_pos": K_POS,
        "layer": layers[len(layers) // 2],
        **entry.get("defaults", {}),
        **(entry.get("toy", {}) if toy else {}),
        **entry["fixed"],
    }
    values, of_training = usual | dict(settings), field_types(TrainConfig)
    training = make(TrainConfig, {k: v for k, v in values.items() if k in of_training})
    family = FAMILIES[entry["family"]].config
    dictionary = make(family, {k: v for k, v in values.items() if k not in of_training})

    if not set(dictionary.layers) <= set(layers):
        first, last = dictionary.layers[0], dictionary.layers[-1]
        wanted = f"layers {first} to {last}" if first < last else f"layer {first}"
        fewer = ", or fewer layers with --set n_layers" if first < last else ""
        raise ImpossibleError(
            f"{arch} needs {wanted}, but the cache holds {layers}. Choose another --layer or "
            f"--cache{fewer}; `tempbench cache` takes a range such as --layer 11-15."
        )
    if (dictionary.sample_length or 1) > cache["positions"]:
        raise ImpossibleError(
            f"{arch} with a window of {dictionary.window} needs {dictionary.sample_length} "
            f"positions, but the cache's context leaves {cache['positions']}. Lower --window, or "
            "cache with a longer --context."
        )

    actual = asdict(dictionary) | asdict(training)
    main = ["window"] * (dictionary.window > 1 or "window" in settable(arch))
    shown = {name: actual[name] for name in (*main, "k_pos", "d_sae", "steps")}
    differing = changed(dictionary) | changed(training)
    for name in sorted(set(settable(arch)) - {"seed"}):
        if name in usual:
            unusual = as_text({name: actual[name]}) != as_text({name: usual[name]})
        else:
            unusual = name in differing
        if unusual:
            shown[name] = actual[name]
    return Resolved(arch, dictionary, training, f"{arch} {as_text(shown)}")
