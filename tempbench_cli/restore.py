"""`tempbench restore`."""

import typer

from tempbench_cli import options


def restore(ctx: typer.Context, store: options.StoreOption = None) -> None:
    """Rebuild a damaged or deleted database from its journal."""
    bench = options.open_bench(ctx, store)
    bench.restore()
    print(f"The database in {bench.path} is sound. `tempbench status` checks the folders.")
