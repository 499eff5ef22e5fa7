"""Sandboxes that are prepared ahead, up to the exec. Each is used once at most."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from nsbox import plan
from nsbox.client.connection import Connection, Supervisor
from nsbox.client.run_config import RunConfig, new_id
from nsbox.errors import SetupError

if TYPE_CHECKING:
    from nsbox.protocol import messages


class Stock:
    """Those of one plan."""

    blueprint: RunConfig | None = None  # the one that it was last planned from

    def __init__(
        self, supervisor: Supervisor, prepared: plan.Prepared, request: messages.Request
    ) -> None:
        self.supervisor, self.prepared, self.request = supervisor, prepared, request
        self.size, self.used = 0, time.monotonic()
        self.expires: float | None = None
        self._ready: deque[tuple[str, Connection]] = deque()
        self._lock = threading.Lock()

    def take(self) -> tuple[str, Connection] | None:
        with self._lock:
            return self._ready.popleft() if self._ready else None

    def fill(self) -> None:
        """Does not wait for them. A failure is for the run that then finds none to report."""
        with self._lock, suppress(SetupError):
            while len(self._ready) < self.size:
                sandbox: messages.Plan = {**self.request["plan"], "id": new_id()}
                request: messages.Request = {
                    **self.request,
                    "plan": sandbox,
                    "expires": self.expires,
                }
                self._ready.append((sandbox["id"], Connection.open(self.supervisor, request)))

    def close(self, wait: bool = False) -> None:
        with self._lock:
            self.size = 0
            for _, connection in self._ready:
                connection.cancel()
            while self._ready:
                self._ready.pop()[1].close(wait)


class Shelf:
    """The stocks of the latest plans."""

    def __init__(self, plans: int, size: int, expires: float | None, eager: bool = False) -> None:
        """With `expires`, a plan gets sandboxes only while it is asked for that often.

        If `eager`, one that is taken is replaced while its command runs, at some cost to it.
        """
        self.eager = eager
        self._plans, self._size, self._expires = plans, size, expires
        self._stocks: list[Stock] = []
        self._lock = threading.Lock()

    def unchanged(self, blueprint: RunConfig) -> tuple[plan.Prepared, messages.Request] | None:
        """A plan that was made for its like, if making it again would give the same."""
        for stock in list(self._stocks):
            if stock.blueprint and stock.blueprint.is_like(blueprint):
                prepared = plan.renew(stock.prepared, blueprint.effective)
                return (prepared, stock.request) if prepared else None
        return None

    def stock(
        self, supervisor: Supervisor, prepared: plan.Prepared, request: messages.Request
    ) -> Stock | None:
        if prepared.stamp is None:
            return None
        now, key = time.monotonic(), (supervisor, prepared.stamp, request)
        with self._lock:
            same = (s for s in self._stocks if (s.supervisor, s.prepared.stamp, s.request) == key)
            if stock := next(same, None):
                self._stocks.remove(stock)
                if self._expires and now > stock.used + self._expires:
                    stock.close()
                else:
                    stock.size = self._size
            else:
                stock = Stock(supervisor, prepared, request)
                stock.size, stock.expires = 0 if self._expires else self._size, self._expires
            stock.used = now
            self._stocks.insert(0, stock)
            while len(self._stocks) > self._plans:
                self._stocks.pop().close()
        return stock

    def close(self, wait: bool = False) -> None:
        with self._lock:
            self._size *= bool(self._expires)  # a pool makes no more
            while self._stocks:
                self._stocks.pop().close(wait)


def _forget() -> None:
    global recent
    recent = Shelf(plans=3, size=2, expires=1.0)


recent: Shelf  # for the calls of `nsbox.run` that come in quick succession
_forget()
os.register_at_fork(after_in_child=_forget)
