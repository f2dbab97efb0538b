"""`tempbench export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from tempbench_cli import options
from tempbench_cli.render import say


def export(
    ctx: Context,
    run: Annotated[str, Argument(help="A finished run.")],
    to: Annotated[str, Option(metavar="FORMAT", help="saelens or sparsify.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    store: options.StoreOption = None,
) -> None:
    """Save a run as a folder that SAELens or sparsify loads."""
    options.open_bench(ctx, store).export(run, to=to, out=out)
    loader = "sae_lens.SAE" if to.lower() == "saelens" else "sparsify.SparseCoder"
    say(f"Wrote {out}. Next, in Python: {loader}.load_from_disk({str(out.expanduser())!r})")
