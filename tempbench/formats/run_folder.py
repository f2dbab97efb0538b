"""TempBench's own: the folder of a run, from any store and any release."""

from pathlib import Path

from tempbench.dictionaries.folder import CONFIG, CUSTOM, WEIGHTS, load
from tempbench.errors import InputError, require
from tempbench.formats.common import Fields, Foreign
from tempbench.training.trainer import SMOKE_STEPS


def is_run(folder: Path) -> bool:
    """Whether a folder's config is that of a TempBench run."""
    return {"family", "dictionary"} <= Fields.load(folder / CONFIG, needed=False).values.keys()


def read(path: Path) -> Foreign:
    """The run whose weights file is, or would be, at this path."""
    folder, cfg = path.parent, Fields.load(path.with_name(CONFIG))
    require(
        cfg.maybe("family", str) != CUSTOM,
        f"{folder} is a run of a user's own class or function, and holds no code. In Python, build "
        "that dictionary and give it to bench.add, or merge its scores with `tempbench import "
        "STORE`.",
    )
    require(path.is_file(), f"{folder} holds no {WEIGHTS}. Finish the run, or copy all of it.")
    try:
        dictionary = load(folder)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{cfg.path} is not as this TempBench writes it ({error}). Copy it again, or upgrade."
        ) from error
    require(
        all(p.isfinite().all() for p in dictionary.parameters()), f"{path} holds NaN or infinity."
    )
    architecture = cfg.maybe("arch", str)
    if architecture == "imported":
        architecture = cfg.part("imported").maybe("architecture", str)
    steps = cfg.part("training").get("steps", int, SMOKE_STEPS)
    return Foreign(
        dictionary,
        "TempBench",
        path,
        dictionary.model,
        dictionary.config.layer,
        bench=cfg.part("cache").maybe("bench", str),
        architecture=architecture,
        smoke=cfg.get("smoke", bool, steps < SMOKE_STEPS),
    )
