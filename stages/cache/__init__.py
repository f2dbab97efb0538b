"""The `cache` stage: activations to train on."""

from stages.cache import text
from stages.settings import Settings, field_types, grid, make
from stages.sweep import Cell, Sweep, perform_all
from store import Store
from tempbench.errors import require


def configs(settings: Settings) -> list[text.CacheConfig]:
    """The caches that the settings ask for."""
    found = [make(text.CacheConfig, s) for s in grid(settings, field_types(text.CacheConfig))]
    require(len(found) == 1 or not found[0].name, "--name fits one cache, not a sweep of them.")
    return found


def plan(store: Store, settings: Settings) -> list[Cell]:
    return [text.plan(store, config) for config in configs(settings)]


def cache(store: Store, settings: Settings, dry_run: bool = False) -> Sweep:
    return perform_all(store, plan(store, settings), dry_run)
