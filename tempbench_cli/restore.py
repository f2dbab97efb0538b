"""`tempbench restore`."""

import typer

from tempbench_cli import options


def restore(ctx: typer.Context, store: options.StoreOption = None) -> None:
    """Make a damaged or deleted tempbench.duckdb again, from the journal beside it."""
    bench = options.open_bench(ctx, store)
    bench.restore()
    print(f"The database in {bench.path} is sound. `tempbench status` checks the folders.")
