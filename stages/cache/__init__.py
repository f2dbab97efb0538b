"""The `cache` stage: activations to train on, from a model or from a synthetic bench."""

from stages.cache import synthetic, text
from stages.jobs.graph import Job, Results, perform_all
from stages.settings import Settings, field_types, grid, make, parse
from store import Store
from tempbench.errors import require
from tempbench.synthetic.benches import Bench


def configs(settings: Settings) -> list[text.CacheConfig | Bench]:
    """The caches that the settings ask for."""
    rest = {name: value for name, value in settings.items() if name != "name"}
    kind: type[text.CacheConfig | Bench] = text.CacheConfig
    if str(rest.get("model")) in synthetic.BENCHES:
        kind = synthetic.BENCHES[rest.pop("model")]
    found = [make(kind, cell) for cell in grid(rest, field_types(kind))]
    require(len(found) == 1 or "name" not in settings, "--name fits one cache, not a sweep.")
    return found


def plan(store: Store, settings: Settings) -> list[Job]:
    name = parse("name", settings.get("name"), str | None)
    return [
        synthetic.plan(store, c, name) if isinstance(c, Bench) else text.plan(store, c, name)
        for c in configs(settings)
    ]


def cache(store: Store, settings: Settings, dry_run: bool = False) -> Results:
    return perform_all(store, plan(store, settings), dry_run)
