"""What a stage says while it works. All of it goes to standard error."""

import logging
import sys
import time
from collections.abc import Iterable
from typing import Any, Self, TypeVar

from tqdm import tqdm

from store import Running, StoreError

log = logging.getLogger("tempbench")
T = TypeVar("T")

RECORD_SECONDS, RETRY_SECONDS = 5, 120


def bar(
    label: str, total: int | None, unit: str, items: Iterable[T] = (), done: int = 0
) -> "tqdm[T]":
    """A progress bar with rate and time left. In a log file it prints seldom."""
    interval = 0.2 if sys.stderr.isatty() else 20
    options: dict[str, Any] = {"mininterval": interval, "maxinterval": 60, "delay": 1}
    return tqdm(items, label, total, unit=f" {unit}", initial=done, **options)


class Progress:
    """A bar whose position also reaches the store, for `status`, every few seconds."""

    def __init__(self, running: Running, total: int, unit: str, done: int = 0) -> None:
        self.bar: tqdm[None] = bar(
            running.request.name or running.request.default_name, total, unit, (), done
        )
        self.pending: dict[str, list[dict[str, Any]]] = {}
        """Rows to record along with the position, by table."""
        self._running, self._done, self._total = running, done, total
        self._recorded_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def advance(self, count: int = 1) -> None:
        self._done += count
        self.bar.update(count)
        if time.monotonic() - self._recorded_at > RECORD_SECONDS:
            try:
                self.flush()
            except StoreError as error:  # the work itself can go on
                log.warning("Progress is not recorded for now. %s", error)
                self._recorded_at = time.monotonic() + RETRY_SECONDS

    def flush(self) -> None:
        self._running.advance(self._done, self._total, self.pending)
        self.pending, self._recorded_at = {}, time.monotonic()
