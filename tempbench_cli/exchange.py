"""The commands that bring dictionaries from other tools, and take them there."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_store, settings
from tempbench_cli.render import conclude, say


def import_(
    context: typer.Context,
    source: Annotated[str, Argument(help="A folder, or OWNER/REPO/FOLDER on the Hub.")],
    cache: Annotated[
        str | None, Option(metavar="NAME", help="By default the latest of its model and layer.")
    ] = None,
    layer: Annotated[
        int | None, Option(metavar="L", help="The layer it reads, if its files do not say.")
    ] = None,
    name: options.Name = None,
    assignments: options.Set = None,
    store: options.StoreOption = None,
) -> None:
    """Make a run of a SAELens, sparsify, Gemma Scope or dictionary_learning dictionary."""
    from stages.exchange import import_run

    opened = open_store(context, store)
    values = settings(assignments, source=source, cache=cache, layer=layer, name=name)
    sweep = import_run(opened, values)
    suite = opened.find("cache", sweep.done[0].inputs[0]).facts.get("bench", "core")
    conclude(opened, sweep, f"tempbench eval {suite} {shlex.quote(sweep.done[0].name)}")


def export(
    context: typer.Context,
    run: Annotated[str, Argument(help="A finished run.")],
    to: Annotated[str, Option(metavar="FORMAT", help="saelens or sparsify.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    store: options.StoreOption = None,
) -> None:
    """Save a run as a folder that SAELens or sparsify loads."""
    from stages.exchange import export_run

    to, out = to.lower(), out.expanduser()
    export_run(open_store(context, store), run, to, out)
    loader = "sae_lens.SAE" if to == "saelens" else "sparsify.SparseCoder"
    say(f"Wrote {out}. Next, in Python: {loader}.load_from_disk({str(out)!r})")
