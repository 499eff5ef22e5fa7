"""Bounding what a flood can write to the audit log. It runs in the supervisor."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

BURST, PER_SECOND = 1000, 2
MOST_KEPT = 100
_PLACE = "host", "port", "address"


class Ledger:
    """Each event is written at once while its kind's allowance lasts, and then counted."""

    def __init__(
        self, record: Callable[..., None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._record, self._clock = record, clock
        self._allowances: dict[str, tuple[float, float]] = {}  # what was left, and when
        self._kept: dict[str, Counter[tuple[tuple[str, Any], ...]]] = {}

    def add(self, event: str, details: dict[str, Any]) -> bool:
        """True if this is the first event that waits for `flush`."""
        now = self._clock()
        left, then = self._allowances.get(event, (BURST, now))
        left = min(BURST, left + (now - then) * PER_SECOND)
        self._allowances[event] = left - (left >= 1), now
        if left >= 1:
            self._record(event, **details)
            return False
        first = not self._kept
        kept = self._kept.setdefault(event, Counter())
        if len(kept) >= MOST_KEPT and tuple(details.items()) not in kept:
            details = {key: None if key in (*_PLACE, "type") else details[key] for key in details}
        kept[tuple(details.items())] += 1
        return first

    def flush(self) -> None:
        everything, self._kept = self._kept, {}
        for event, kept in everything.items():
            for details, count in kept.items():
                self._record(event, **dict(details), count=count)
