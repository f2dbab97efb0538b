"""`tempbench train`."""

from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_bench, settings
from tempbench_cli.render import conclude


def train(
    context: typer.Context,
    arch: Annotated[
        str,
        Argument(help="topk, stacked, tsae, tfa, tfa-pos, mlc, txc-base, txc-pro or sae-arditi."),
    ],
    k_pos: Annotated[
        str | None, Option(metavar="N", help="Active latents per position; 20 by default.")
    ] = None,
    cache: Annotated[
        str | None, Option(metavar="NAME", help="By default the one last asked for.")
    ] = None,
    layer: Annotated[
        str | None, Option(metavar="L", help="By default the centre of the cache's layers.")
    ] = None,
    window: Annotated[str | None, Option(metavar="T", help="Positions in a window.")] = None,
    d_sae: Annotated[
        str | None, Option(metavar="N", help="Latents; by default 8 times the model's width.")
    ] = None,
    steps: Annotated[str | None, Option(metavar="N", help="20000 by default.")] = None,
    batch_size: Annotated[str | None, Option(metavar="N", help="1024 by default.")] = None,
    lr: Annotated[str | None, Option(metavar="X", help="3e-4 by default.")] = None,
    seed: Annotated[str | None, Option(metavar="N", help="42 by default.")] = None,
    precision: Annotated[
        str | None, Option(metavar="P", help="fp32, bf16 or fp16; by default suits the device.")
    ] = None,
    name: options.Name = None,
    assignments: options.Set = None,
    dry_run: options.DryRun = False,
    store: options.StoreOption = None,
) -> None:
    """Train a dictionary on a cache. Comma lists make a sweep."""
    values = settings(
        assignments,
        arch=arch,
        k_pos=k_pos,
        cache=cache,
        layer=layer,
        window=window,
        d_sae=d_sae,
        steps=steps,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        precision=precision,
        name=name,
        dry_run=dry_run,
    )
    conclude(lambda: open_bench(context, store).train(**values))
