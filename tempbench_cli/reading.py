"""The commands that only read the store."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from tempbench.errors import require
from tempbench_cli import options
from tempbench_cli.render import say, show

if TYPE_CHECKING:
    from store import Store

Format = Literal["table", "csv", "json"]


class BareSql(TyperCommand):
    """Lets `--sql` stand without a value, which Typer has no way to declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        following = [*(arg.partition("=")[0] for arg in args[1:]), "--help"]
        bare = [
            arg == "--sql" and after in flags for arg, after in zip(args, following, strict=False)
        ]
        return super().parse_args(
            ctx, ["--sql=" if b else a for a, b in zip(args, bare, strict=True)]
        )


def _answer(store: Store, sql: str, form: Format) -> None:
    from stages.report.sql import answer

    table = answer(store, sql)
    if form == "table":
        show([table])
    else:
        sys.stdout.write(table.to_csv() if form == "csv" else table.to_json())


def _prompt(store: Store, form: Format) -> None:
    from stages.sweep import MENDABLE

    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)

    _answer(store, "SELECT view_name AS view FROM duckdb_views() WHERE NOT internal", "table")
    say("End a query with a semicolon. Ctrl-D or `exit` leaves.")
    sql = ""
    while True:
        try:
            sql += input("...> " if sql.strip() else "sql> ") + "\n"
            if sql.strip(" ;\n").lower() in ("exit", "quit"):
                return
            if not sql.rstrip().endswith(";"):
                continue
            _answer(store, sql, form)
        except EOFError:
            return
        except KeyboardInterrupt:
            say("")
        except MENDABLE as error:
            say(f"Error: {error}")
        sql = ""


def report(
    context: typer.Context,
    sql: Annotated[
        str | None,
        typer.Option(
            metavar="[QUERY]",
            help="A read-only query. With none, read standard input or open a prompt.",
        ),
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", help="The form of a query's result.")
    ] = "table",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also draw the figures into this folder.")
    ] = None,
    store: options.StoreOption = None,
) -> None:
    """Print the leaderboards, draw the figures, or query the store."""
    require(sql is None or out is None, "Give --sql or --out, not both. Save a result with `>`.")
    opened = options.open_store(context, store)
    if sql == "" and sys.stdin.isatty():
        _prompt(opened, form)
    elif sql is not None:
        _answer(opened, sql or sys.stdin.read().removeprefix("\ufeff"), form)
    else:
        from stages.report.leaderboards import leaderboards

        require(form == "table", '--format needs a query, such as --sql "FROM summary".')
        show(tables := leaderboards(opened) if opened.exists() else [])
        if not tables:
            say(f"There are no scores in {opened.root} yet. `tempbench eval` makes them.")
        elif out:
            from stages.report.folder import write_report

            write_report(opened, out.expanduser())


def status(context: typer.Context, store: options.StoreOption = None) -> None:
    """List caches and runs, with progress, disk use and the cause of any failure."""
    import stages.status

    opened = options.open_store(context, store)
    show(tables := stages.status.status(opened))
    if not tables:
        say(f"There is nothing in {opened.root} yet. Try `tempbench run demo`.")
