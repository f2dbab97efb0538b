"""The record of everything made: one DuckDB file, beside folders of tensors."""

from store.database import StoreError
from store.ledger import Job, Store
from store.records import Outcome, Request, Work

__all__ = ["Job", "Outcome", "Request", "Store", "StoreError", "Work"]
