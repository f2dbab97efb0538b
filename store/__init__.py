"""The record of everything made: one DuckDB file, beside folders of tensors."""

from store.errors import StoreError
from store.records import Outcome, Request, Work
from store.running import Running
from store.work import Store

__all__ = ["Outcome", "Request", "Running", "Store", "StoreError", "Work"]
