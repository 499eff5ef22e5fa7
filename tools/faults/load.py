"""Keeping a number of runs going, and noting which faults each has met."""

import heapq
import itertools
import select
import time
from dataclasses import dataclass, field

from faults.crew import Exec, Library
from faults.jobs import Job

PATIENCE = 120  # seconds until a run counts as hanging


@dataclass
class Fault:
    kind: str
    pids: list[int] = field(default_factory=list)  # those that it killed


@dataclass
class Run:
    job: Job
    began: float = 0.0
    faults: list[Fault] = field(default_factory=list)
    reply: dict = field(default_factory=dict)

    @property
    def result(self):
        return self.reply.get("result")


class Load:
    def __init__(self, ground, random, at_once):
        self.ground, self.random, self._at_once = ground, random, at_once
        spared = [(), ("caller", "supervisor", "both"), ("caller", "both"), (), ()]
        self.callers = [Library(ground, each) for each in spared[: (at_once + 9) // 10]]
        self.numbers = itertools.count(1)
        self.flying, self.ended, self.faults = {}, [], []
        self.hardship = None  # the fault that is in force
        self.open_files = None  # for `nsbox exec`
        self._timers, self._order = [], itertools.count()

    @property
    def libraries(self):
        return [each for each in self.callers if isinstance(each, Library)]

    def after(self, delay, action):
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), action))

    def strike(self, fault, numbers):
        self.faults.append(fault)
        for number in numbers:
            self.flying[number].faults.append(fault)

    def drive(self, jobs, on_start=lambda: None):
        """The jobs have been set up."""
        for job in jobs:
            while len(self.flying) >= self._at_once or not any(c.is_ready for c in self.libraries):
                self._turn()
            self.start(job)
            on_start()
        self.finish()

    def start(self, job, caller=None):
        if job.front == "exec":
            self.callers.append(caller := Exec(self.ground, job, self.open_files))
        else:
            ready = (each for each in self.libraries if each.is_ready)
            caller = caller or min(ready, key=lambda each: len(each.jobs))
            caller.send(tuple(job))
        caller.jobs.add(job.number)
        self.flying[job.number] = Run(job, time.monotonic(), [*filter(None, [self.hardship])])

    def finish(self):
        while self.flying or self._timers:
            self._turn()

    def _turn(self):
        wait = max(0, self._timers[0][0] - time.monotonic()) if self._timers else 1
        for caller in select.select(self.callers, [], [], min(wait, 1))[0]:
            self._hear(caller)
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()
        oldest = next(iter(self.flying.values()), None)
        if oldest and time.monotonic() > oldest.began + PATIENCE:
            self._end({"number": oldest.job.number, "hung": True})

    def _hear(self, caller):
        for reply in caller.hear():
            self._end(reply)
        if caller.is_over:
            self.callers.remove(caller)
            if isinstance(caller, Library):
                if not caller.is_ready:
                    raise RuntimeError("a caller could not start")
                self.callers.append(Library(self.ground, caller.spared))

    def hear_out(self, caller):
        """One that is dead, so that it gets no more jobs."""
        while not caller.is_over:
            self._hear(caller)

    def _end(self, reply):
        for caller in self.callers:
            caller.jobs.discard(reply["number"])
        if run := self.flying.pop(reply["number"], None):  # or it was given up on
            run.reply = reply
            self.ended.append(run)
