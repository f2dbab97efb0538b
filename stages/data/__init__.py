"""The one reader behind every `--data`."""

from stages.data.source import Data, open_data
from stages.data.table import Record

__all__ = ["Data", "Record", "open_data"]
