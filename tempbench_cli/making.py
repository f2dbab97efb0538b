"""The commands that make caches and runs."""

import shlex
from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.causal import conclude_judged
from tempbench_cli.options import ask, open_store, settings
from tempbench_cli.render import conclude


def cache(
    context: typer.Context,
    model: Annotated[
        str,
        Argument(help="An alias such as gemma-2-2b-it, a Hub id, a folder, denoising or coupling."),
    ],
    layer: Annotated[
        str | None, Option(metavar="L", help="A block's output, from 0: 13, or a range 11-15.")
    ] = None,
    data: options.Data = None,
    sequences: Annotated[int | None, Option(help="How many; 24000 by default.")] = None,
    length: Annotated[
        int | None, Option("--context", help="Tokens in a sequence; 128 by default.")
    ] = None,
    text_column: options.TextColumn = None,
    adapter: options.Adapter = None,
    name: options.Name = None,
    assignments: options.Set = None,
    dry_run: options.DryRun = False,
    store: options.StoreOption = None,
) -> None:
    """Store a model's activations on a corpus, or a synthetic bench."""
    import stages.cache.synthetic

    values = settings(
        assignments,
        model=model,
        layer=layer,
        data=data,
        sequences=sequences,
        context=length,
        text_column=text_column,
        adapter=adapter,
        name=name,
    )
    opened = open_store(context, store)
    sweep = stages.cache.cache(opened, values, dry_run)
    made = shlex.quote(sweep.done[-1].name) if sweep.done else ""
    budget = 2 if model in stages.cache.synthetic.BENCHES else 20
    conclude(opened, sweep, f"tempbench train topk,txc-base --k-pos {budget} --cache {made}")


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
    import stages.train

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
    )
    opened = open_store(context, store)
    sweep = stages.train.train(opened, values, dry_run)
    facts = opened.find("cache", sweep.done[0].inputs[0]).facts if sweep.done else {}
    conclude(opened, sweep, f"tempbench eval {facts.get('bench', 'core')}")


def run(
    context: typer.Context,
    recipe: Annotated[str, Argument(help="A shipped recipe such as demo, or a YAML file.")],
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A parameter of the recipe.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the work, check its inputs and total its cost.")
    ] = False,
    judge: options.Judge = None,
    batch: options.Batch = False,
    max_cost: options.MaxCost = None,
    yes: options.Yes = False,
    store: options.StoreOption = None,
) -> None:
    """Run a recipe of stages, skipping finished work."""
    import stages.recipes
    from stages.grading.judges import JudgeConfig, Judges

    opened = open_store(context, store)
    judges = Judges(opened, JudgeConfig(judge=judge, batch=batch, max_cost=max_cost, yes=yes), ask)
    course = stages.recipes.run(opened, recipe, settings(assignments), dry_run, judges)
    conclude_judged(judges, course.results, "tempbench report --sql", course.tables)
