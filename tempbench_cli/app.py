"""The application: its commands, and how it ends when something is wrong."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tempbench_cli import causal, exchange, features, making, reading, removing, scoring
from tempbench_cli.options import StoreOption

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for stage in (making.cache, making.train, scoring.eval, causal.steer, causal.judge, making.run):
    app.command()(stage)
app.command()(features.exclusive)
app.command("import")(exchange.import_)
app.command()(exchange.export)
app.command()(reading.status)
app.command()(removing.rm)
app.command(cls=reading.BareSql)(reading.report)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tempbench {version('tempbench')}")
        raise typer.Exit


@app.callback()
def tempbench(
    context: typer.Context,
    store: StoreOption = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Does a dictionary that reads several tokens find features that a per-token SAE misses?

    Start with `tempbench run demo`.
    """
    context.obj = store or Path(os.environ.get("TEMPBENCH_STORE") or "tempbench-store")


def main(arguments: list[str] | None = None) -> None:
    from tempbench_cli.render import Notes, say

    log = logging.getLogger("tempbench")
    log.handlers, log.propagate = [Notes()], False
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="tempbench")
    except SystemExit as end:
        if end.code == 130:
            say("Interrupted. The same command resumes the work.")
        raise
    except Exception as error:
        from stages.jobs.graph import USER_ERRORS

        if not isinstance(error, USER_ERRORS):
            raise
        say(f"Error: {error}")
        sys.exit(1)
