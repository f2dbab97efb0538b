"""`report --sql`."""

from stages.table import Table
from store import Store
from store.query import query


def answer(store: Store, sql: str) -> Table:
    return Table(*query(store.root, sql))
