"""The files of a SQLite database. One that is paired with another's log is corrupt."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from itertools import groupby

from nsbox.workspace.folder import ABSENT, Folder
from nsbox.workspace.store import Step

_LOGS = "-wal", "-shm", "-journal"
_HEADER = b"SQLite format 3\0"


def files_of(database: str) -> list[str]:
    return [database, *(database + suffix for suffix in _LOGS)]


def find(steps: list[Step], stage: Folder, host: Folder) -> dict[str, str]:
    """For each path that is a file of a database with a log, on either side: that database."""
    candidates, existing = set(), []
    for step in (step for step in steps if step.action in ("put", "unlink")):
        if step.path.endswith(_LOGS):
            candidates.add(step.path.rpartition("-")[0])
        elif step.expected:
            existing.append(step.path)
    candidates.update(_with_a_log(host, existing))
    databases = (path for path in candidates if _is_one(stage, path) or _is_one(host, path))
    return {path: database for database in databases for path in files_of(database)}


def _with_a_log(host: Folder, paths: list[str]) -> Iterator[str]:
    for above, siblings in groupby(paths, lambda path: path.rpartition("/")[0]):
        try:
            with host.dir(above, os.O_PATH | os.O_DIRECTORY) as folder:
                yield from (path for path in siblings if _has_a_log(folder, path))
        except OSError as error:
            if error.errno not in (*ABSENT, errno.EACCES):
                raise


def _has_a_log(folder: int, path: str) -> bool:
    name = path.rpartition("/")[2]
    return any(
        os.access(name + suffix, os.F_OK, dir_fd=folder, follow_symlinks=False) for suffix in _LOGS
    )


def _is_one(side: Folder, path: str) -> bool:
    """An encrypted one has no header, but no other file has a -wal beside it."""
    if len(os.fsencode(path.rpartition("/")[2])) > 255 - len(_LOGS[-1]):
        return False
    if side.stat(f"{path}-wal"):
        return True
    info = side.stat(path)
    if not (info and stat.S_ISREG(info.st_mode)):
        return False
    try:
        return side.read(path, len(_HEADER)) == _HEADER
    except (PermissionError, BlockingIOError):
        return True
