"""A table, ready to be shown in any form."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    title: str = ""
    notes: Sequence[str] = ()

    def to_csv(self) -> str:
        """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

        def cell(value: Any) -> Any:
            risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
            return f"'{value}" if risky else value

        out = io.StringIO()
        rows = ([cell(value) for value in row] for row in (self.columns, *self.rows))
        csv.writer(out, lineterminator="\n").writerows(rows)
        return out.getvalue()

    def to_json(self) -> str:
        """One array of objects. JSON has no NaN or infinity, so those are null."""

        def cell(value: Any) -> Any:
            if isinstance(value, float | Decimal):
                return float(value) if math.isfinite(value) else None
            return value

        # A query can give two columns one name, and an object cannot.
        repeats = (self.columns[:i].count(name) for i, name in enumerate(self.columns))
        names = [
            f"{name}_{n}" if n else name for name, n in zip(self.columns, repeats, strict=True)
        ]
        objects = [dict(zip(names, map(cell, row), strict=True)) for row in self.rows]
        return json.dumps(objects, default=str) + "\n"
