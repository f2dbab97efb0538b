"""A cache of one of the synthetic benches."""

import math
from dataclasses import asdict

from stages.jobs.graph import Job
from stages.jobs.resources import check_disk
from stages.settings import as_text, changed, make_key, make_name
from store import Outcome, Request, Store
from tempbench.activations.cache import is_complete
from tempbench.files import intact
from tempbench.synthetic.benches import TRUTH, Bench, Coupling, Denoising, write_bench

VERSION = 1
BENCHES: dict[str, type[Bench]] = {"denoising": Denoising, "coupling": Coupling}


def plan(store: Store, bench: Bench, name: str | None) -> Job:
    kind = type(bench).__name__.lower()
    key = make_key("cache", kind, VERSION, changed(bench))
    regime = {"n_parents": bench.n_parents} if isinstance(bench, Coupling) else {}
    label = f"{kind} {as_text(regime | changed(bench))}".strip()
    facts = {
        "model": None,
        "bench": kind,
        "data": label,
        "layers": [0],
        "d": bench.d,
        "positions": bench.context,
    }
    request = Request(
        key=key,
        kind="cache",
        default_name=make_name(key, label),
        name=name,
        config=asdict(bench),
        facts=facts,
    )
    size = (bench.sequences + bench.held_out_sequences) * bench.context * (4 * bench.d + 16)
    about = {"config": request.config, **facts}
    return Job(
        request,
        lambda running: Outcome(write_bench(running.folder, bench, about).counts()),
        "cpu",
        prepare=lambda: check_disk(store.root, size, "This cache", "Lower --sequences"),
        whole=lambda folder: is_complete(folder) and intact(folder / TRUTH),
        cost=math.inf,  # all else waits for it
    )
