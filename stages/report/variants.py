"""How the report names and draws each variant: a dictionary's config without its seed."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from stages.report.poor_runs import poor_runs
from store import Store
from tempbench.shipped import shipped

Row = dict[str, Any]

COLOURS = ("#000000", "#117733", "#AA4499", "#661100", "#6699CC", "#CC6677", "#44AA99")
MARKERS = "*p>d"
"""These go in turn to the dictionaries that `locked_archs.yaml` does not list."""


class Style(NamedTuple):
    """The look of an architecture, or of one imported or wrapped dictionary, in every figure."""

    order: int
    label: str
    colour: str
    marker: str


class Variant(NamedTuple):
    label: str
    options: dict[str, str]
    """Its settings, with the version of the method that made it as `method`."""
    cache_id: str
    style: Style
    poor_runs: list[str]
    """The names of its runs that are worse than predicting the mean."""


class Variants:
    """A store's variants, which it attaches to the rows of the report's queries."""

    def __init__(self, store: Store) -> None:
        self._store = store
        styles = {
            arch: Style(order, own["label"], own["colour"], own["marker"])
            for order, (arch, own) in enumerate(shipped("locked_archs").items())
        }
        built_in = len(styles)
        self._variants, poor = {}, poor_runs(store)
        for row in store.select("FROM variants ORDER BY external, label"):
            label = row["label"]
            if row["external"] and (label in styles or label in (s.label for s in styles.values())):
                label = f"{label} ({row['arch']})"
            n = len(styles) - built_in
            new = Style(len(styles), label, COLOURS[n % len(COLOURS)], MARKERS[n % len(MARKERS)])
            options = {**(row["options"] or {}), "method": row["method"]}
            style = styles.setdefault(label, new)
            names = [work.name for work in poor if work.metadata.variant == row["variant"]]
            self._variants[row["variant"]] = Variant(label, options, row["cache_id"], style, names)

    def select(self, sql: str) -> list[Row]:
        """Run a query. A row with a `variant` gains its Variant, or None, as `dictionary`."""
        rows = self._store.select(sql)
        for row in rows:
            if "variant" in row:
                row["dictionary"] = self._variants.get(row["variant"])
        return rows


def poor_run_notes(rows: Iterable[Row]) -> list[str]:
    """Return a note that names the poor runs of these rows' variants, if they have any."""
    variants = filter(None, (row.get("dictionary") for row in rows))
    names = ", ".join(sorted({name for variant in variants for name in variant.poor_runs}))
    return [f"Worse than predicting the mean (held-out NMSE over 1): {names}."] if names else []


def shared_options(variants: Iterable[Variant]) -> dict[str, str]:
    """Return the options that have the same value in all of these variants."""
    first, *rest = [variant.options for variant in variants] or [{}]
    return {name: value for name, value in first.items() if all(o.get(name) == value for o in rest)}


def as_words(options: dict[str, str], without: Iterable[str] = ()) -> list[str]:
    return [f"{name}={value}" for name, value in options.items() if name not in without]


def variant_names(rows: Iterable[Row], brief: bool = False) -> dict[str, str]:
    """Name each variant in these rows by its label and the options that the others do not share.

    A `brief` name, for a figure, has the architecture's printed name, and only the options that
    tell that architecture's own variants apart.
    """
    variants = {row["variant"]: row["dictionary"] for row in rows if row["variant"]}
    names = {}
    for key, own in variants.items():
        shared = shared_options(v for v in variants.values() if not brief or v.style == own.style)
        label = own.style.label if brief else own.label
        names[key] = " ".join([label, *as_words(own.options, without=shared)])
    return names
