"""From lines to records, with no more read ahead than can run."""

from __future__ import annotations

from collections import Counter
from typing import Any, Protocol

from nsbox.batch import jobs, records
from nsbox.batch.job_index import Ledger
from nsbox.batch.lines import Line, Lines
from nsbox.batch.output import Output
from nsbox.errors import PolicyError

_TICK = 0.25  # seconds


class Workers(Protocol):
    def __len__(self) -> int:
        """How many jobs are in flight."""

    def has_room(self) -> bool: ...

    def submit(self, job: jobs.Job) -> None: ...

    def wait(self, also: int | None, within: float) -> list[records.Record]:
        """Those that have finished. Returns soon after `also` becomes readable."""

    def close(self) -> None:
        """Kill the jobs in flight."""


class Watcher(Protocol):
    def note(self, message: str) -> None: ...

    def before_output(self) -> None: ...

    def show(self) -> None:
        """The tally may have changed."""


class Tally:
    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.ok = self.earlier = 0

    def add(self, status: str, ok: bool) -> None:
        self.statuses[status] += 1
        self.ok += ok

    def _ranked(self) -> list[tuple[str, int]]:
        return sorted(self.statuses.items(), key=lambda entry: (-entry[1], entry[0]))

    def as_json(self) -> dict[str, Any]:
        counts = {"jobs": self.statuses.total(), "ok": self.ok, "earlier": self.earlier}
        return {**counts, "statuses": dict(self._ranked())}

    def __str__(self) -> str:
        total = self.statuses.total()
        parts = [
            f"{count:,} {status}" + (f" ({self.ok:,} ok)" if status == "exited" else "")
            for status, count in self._ranked()
        ]
        earlier = f" ({self.earlier:,} from before)" if self.earlier else ""
        return f"{total:,} job{'s' * (total != 1)}{earlier}{': ' * bool(parts)}{', '.join(parts)}"


class Flow:
    def __init__(self, ledger: Ledger, output: Output, tally: Tally, watcher: Watcher) -> None:
        self._ledger, self._output, self._tally, self._watcher = ledger, output, tally, watcher

    def run(self, lines: Lines, workers: Workers) -> None:
        while True:
            while workers.has_room() and (line := lines.take()):
                if job := self._admit(line):
                    workers.submit(job)
                    continue
                self._watcher.show()
                if workers:  # so that a long stretch of such lines holds back no result
                    self._deliver(*workers.wait(None, 0))
            if lines.exhausted and not workers:
                return
            self._watcher.show()
            hungry = workers.has_room() and not lines.exhausted
            self._deliver(*workers.wait(lines.fd if hungry else None, _TICK))

    def _admit(self, line: Line) -> jobs.Job | None:
        """None if there is nothing to run for it."""
        owner = None  # of the error record: never a job that has another record
        try:
            fields = jobs.decode(line.content)
            name = jobs.id_of(fields)
            if (first := self._ledger.claim(name, line.number)) != line.number:
                raise PolicyError(f"the id {name!r:.80} is taken by line {first}")
            if not (earlier := self._ledger.earlier(name)):
                owner = name
            job = jobs.parse(line.number, fields)
        except PolicyError as error:
            self._deliver(records.of_error(owner, line.number, error))
            return None
        if not earlier:
            return job
        if earlier.digest != job.digest:
            raise PolicyError(
                f"line {line.number}: the job {name!r:.80} has changed since its result was "
                f"written; give it a new id, or remove that result from {self._output.name}"
            )
        self._tally.add(earlier.status, earlier.ok)
        self._tally.earlier += 1
        return None

    def _deliver(self, *finished: records.Record) -> None:
        for record in finished:
            self._watcher.before_output()
            self._output.write(record)
            self._tally.add(record.status, record.ok)
            if record.note:
                self._watcher.note(record.note)
