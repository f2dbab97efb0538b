"""The samples that a dictionary is trained and scored on, and how much of a cache they cover."""

from tempbench.activations.cache import Cache
from tempbench.activations.sampler import Sampler
from tempbench.dictionaries import DictionaryConfig
from tempbench.errors import require
from tempbench.progress import log
from tempbench.training.trainer import TrainConfig

ENOUGH_COVERED = 0.75
"""A run is warned about if its samples cover less than this share of the cache's windows."""


def _length_settings(config: DictionaryConfig) -> str:
    return "--window or stretch" if config.sample_windows > 1 else "--window"


def require_samples(count: int, config: DictionaryConfig, length: int | None, split: str) -> None:
    """Refuse a split of the cache that gives no sample of `length` tokens."""
    require(
        count,
        f"No {split} sequence of the cache has {length or 1} usable tokens in a row. Lower "
        f"skip_positions or {_length_settings(config)}, or cache more or longer texts.",
    )


def samples(
    cache: Cache,
    config: DictionaryConfig,
    training: TrainConfig,
    held_out: bool = False,
    window: int | None = None,
) -> Sampler:
    """A sampler of what this dictionary reads, from one split of the cache."""
    skips = training.skip_outliers, training.skip_positions
    sampler = Sampler(cache, config.sample_length, held_out, *skips, window)
    split = "held-out" if held_out else "training"
    require_samples(len(sampler), config, window or config.sample_length, split)
    return sampler


def scored_samples(cache: Cache, config: DictionaryConfig, training: TrainConfig) -> Sampler:
    """The samples behind a run's NMSE. Unlike a stretch in training, they leave no text out."""
    window = config.window if config.sample_windows > 1 else None
    return samples(cache, config, training, cache.manifest.held_out > 0, window)


def epoch_size(sampler: Sampler, config: DictionaryConfig) -> int:
    """The different things that `batch_size` counts: windows, or else whole sequences."""
    length = config.sample_length
    return sampler.windows(length - config.sample_windows + 1, length) if length else len(sampler)


def report_short_texts(sampler: Sampler, config: DictionaryConfig) -> None:
    """Warn if many texts hold a window, but are too short for a training sample."""
    length, window = config.sample_length or config.window, config.window
    covered, every = sampler.windows(window, length), sampler.windows(window, window)
    if covered < ENOUGH_COVERED * every:
        log.warning(
            "Warning: a training sample takes %d tokens, so this run sees only %.0f%% of the "
            "cache's windows, and a rival may see more. Lower %s, or cache longer texts.",
            length,
            100 * covered / every,
            _length_settings(config),
        )
