"""Calls of nsbox that are interrupted or cancelled at a random moment."""

import asyncio
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from random import Random

CUT_OFF = object()  # what such a call returns


class Actor:
    """One thread or fork. Signals reach only the main thread, and cancellations any."""

    def __init__(self, ground, name, seed):
        self.ground, self.name, self.random = ground, name, Random(seed)
        self.counts, self.problems = Counter(), []
        self.starts = []  # of the calls in progress
        self._is_armed = self._gets_signals = False

    @property
    def operations(self):
        return sum(count for key, count in self.counts.items() if key.startswith("calls:"))

    def expect_interrupts(self):
        self._gets_signals = threading.current_thread() is threading.main_thread()
        if self._gets_signals:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGALRM, self._on_alarm)

    def _on_alarm(self, number, frame):
        if self._is_armed:
            self._is_armed = False
            signal.raise_signal(signal.SIGINT)

    def _delay(self):
        """Half of the calls get one, from 30 microseconds to 0.1 seconds."""
        delay = 10 ** self.random.uniform(-4.5, -1)
        return delay if self.random.random() < 0.5 else None

    @contextmanager
    def _counted(self, name):
        self.counts[f"calls:{name}"] += 1
        self.starts.append(start := time.monotonic())
        try:
            yield
        finally:
            self.starts.remove(start)

    def call(self, function, *arguments, **options):
        name, delay = function.__qualname__, self._delay()
        with self._counted(name):
            if not (delay and self._gets_signals):
                return function(*arguments, **options)
            try:
                try:
                    self._is_armed = True
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    return function(*arguments, **options)
                finally:
                    self._is_armed = False
            except KeyboardInterrupt:
                self.counts[f"interrupted:{name}"] += 1
                return CUT_OFF
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)

    async def task(self, function, *arguments, **options):
        name, delay = function.__qualname__, self._delay()
        with self._counted(name):
            task = asyncio.create_task(function(*arguments, **options))
            for _ in range(self.random.choice([1, 1, 3]) if delay else 0):
                await asyncio.wait([task], timeout=delay)
                task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            self.counts[f"cancelled:{name}"] += 1
            return CUT_OFF
        return task.result()
