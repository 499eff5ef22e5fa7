"""The ids of a batch. SQLite keeps them in a temporary file, so that memory does not grow."""

from __future__ import annotations

import json
import sqlite3
from typing import Any, NamedTuple

from nsbox.batch.jobs import Id
from nsbox.errors import SetupError


class Earlier(NamedTuple):
    """A result from before the batch was resumed."""

    digest: str
    status: str
    ok: bool


class Ledger:
    def __init__(self) -> None:
        self._db = sqlite3.connect("", isolation_level=None)
        self._db.executescript(
            "PRAGMA cache_size = -256; PRAGMA journal_mode = OFF; BEGIN;"
            "CREATE TABLE seen (id TEXT PRIMARY KEY, line) WITHOUT ROWID;"
            "CREATE TABLE earlier (id TEXT PRIMARY KEY, digest, status, ok) WITHOUT ROWID;"
        )

    def close(self) -> None:
        self._db.close()

    def claim(self, job: Id, line: int) -> int:
        """Returns the first line that has this id."""
        self._ask("INSERT OR IGNORE INTO seen VALUES (?, ?)", json.dumps(job), line)
        return int(self._ask("SELECT line FROM seen WHERE id = ?", json.dumps(job))[0])

    def remember(self, job: Id, result: Earlier) -> None:
        self._ask("INSERT OR REPLACE INTO earlier VALUES (?, ?, ?, ?)", json.dumps(job), *result)

    def earlier(self, job: Id) -> Earlier | None:
        row = self._ask("SELECT digest, status, ok FROM earlier WHERE id = ?", json.dumps(job))
        return Earlier(row[0], row[1], bool(row[2])) if row else None

    def strays(self) -> int:
        """How many earlier results are of no job that has been seen."""
        return int(
            self._ask("SELECT count() FROM earlier WHERE id NOT IN (SELECT id FROM seen)")[0]
        )

    def _ask(self, statement: str, *arguments: object) -> Any:
        try:
            return self._db.execute(statement, arguments).fetchone()
        except sqlite3.Error as error:
            raise SetupError(f"cannot keep the jobs' ids in TMPDIR or /var/tmp: {error}") from None
