"""The record of everything made: one DuckDB file, beside folders of tensors."""

from store.database import StoreError
from store.records import Outcome, Request, Work
from store.work import Running, Store

__all__ = ["Outcome", "Request", "Running", "Store", "StoreError", "Work"]
