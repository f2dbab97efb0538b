"""Where each run came from."""

import json
from collections.abc import Iterator

from stages.report.variants import Row
from stages.table import Listing
from store import Store

RUNS = Listing(
    "runs",
    "Runs",
    """\
SELECT run, arch, cache, layer, window_size, k_pos, k_win, d_sae, seed, steps, status, l0,
       parameters, round(seconds)::BIGINT AS seconds
FROM runs
ORDER BY cache, variant, seed
""",
)
_PROVENANCE = """
SELECT run, run_id, r.status, r.error, r.config, variant, r.device, precision, tokens_seen,
       r.version, strftime(r.created_at, '%Y-%m-%d %H:%M UTC') AS started, r.path, cache,
       w.facts AS cache_metadata, w.config AS cache_config
FROM runs r JOIN caches USING (cache) JOIN work w ON key = cache_id
ORDER BY cache, variant, seed
"""


def provenance(store: Store) -> Iterator[tuple[str, dict[str, Row]]]:
    """Yield each run's name, with its provenance, config and cache under those headings."""
    for row in store.select(_PROVENANCE):
        config, metadata, cache = (
            json.loads(row.pop(n)) for n in ("config", "cache_metadata", "cache_config")
        )
        sources = {name: metadata.get(name) for name in ("source", "adapter")}
        cache |= {name: "{name} at {revision}".format(**s) for name, s in sources.items() if s}
        cache |= {name: metadata.get(name) for name in ("data", "contents", "sequences", "tokens")}
        groups = {name: value for name, value in config.items() if isinstance(value, dict)}
        yield row.pop("run"), {"provenance": row, **groups, "cache": cache}
