"""`tempbench status`."""

import typer

from tempbench_cli import options
from tempbench_cli.render import say, show


def status(ctx: typer.Context, store: options.StoreOption = None) -> None:
    """List caches and runs, with their progress and failures."""
    bench = options.open_bench(ctx, store)
    show(tables := bench.status())
    if not tables:
        say(f"There is nothing in {bench.path} yet. Try `tempbench run demo`.")
