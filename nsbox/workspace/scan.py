"""Turning a stage into the journal of steps that would make the workspace like it.

The cost follows what was touched. An entry of the host's whose ctime is later than the start of the
run was changed by someone else, so a step that would lose that change is held as a conflict.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from nsbox.workspace import protect
from nsbox.workspace.copying import MODE, can_copy, same
from nsbox.workspace.folder import Folder, is_dir, join
from nsbox.workspace.stages import Copy, Upper
from nsbox.workspace.store import ChangeSet, Step, signature

CONFLICT = "it was changed outside the sandbox meanwhile"

# Instead of recursing, which a deep tree would break, a task yields steps and further tasks.
Task = Iterator["Step | Task"]


def journal(changes: ChangeSet) -> None:
    with Folder(changes.files) as stage, Folder(changes.workspace) as host:
        scanner = _Scanner(changes, stage, host)
        steps, tasks = [], [scanner.folder("", os.fstat(stage.fd), os.fstat(host.fd), False)]
        while tasks:
            item = next(tasks[-1], None)
            if isinstance(item, Step):
                steps.append(item)
            elif item is None:
                tasks.pop()
            else:
                tasks.append(item)
        changes.steps = protect.hold_back(steps, stage, host, changes)


class _Scanner:
    def __init__(self, changes: ChangeSet, stage: Folder, host: Folder) -> None:
        self._changes, self._stage, self._host = changes, stage, host
        self._source = Upper(changes, stage, host) if changes.overlay else Copy(changes, stage)

    def _conflict(self, path: str, old: os.stat_result | None) -> str | None:
        if old is not None and old.st_ctime_ns > self._changes.since:
            return CONFLICT
        known = self._source.started_with(path) if old is None or can_copy(old) else None
        return None if known in (None, old is not None) else CONFLICT

    def folder(
        self, path: str, new: os.stat_result, old: os.stat_result | None, replaced: bool
    ) -> Task:
        """`old` is the host's folder there, if it has one."""
        touched = self._source.touched(path)
        replaced |= touched.replaced
        deleted = touched.deleted
        if replaced and old:
            deleted = [name for name in self._host.entries(path) if name not in touched.present]
        for child in (join(path, name) for name in deleted):
            if gone := self._host.stat(child):
                yield self._removal(child, gone, "deleted", None)
        for name, info in touched.present.items():
            child = join(path, name)
            yield self._entry(child, info, self._host.stat(child) if old else None, replaced)

        busy = old is not None and old.st_ctime_ns > self._changes.since
        if old and (new.st_mode ^ old.st_mode) & MODE:
            yield Step(
                "finish", path, "modified", hold=CONFLICT if busy else None, mode=new.st_mode & MODE
            )
        if not busy and (
            not old or touched.present or deleted or old.st_mtime_ns != new.st_mtime_ns
        ):
            yield Step(
                "finish", path, mode=None if old else new.st_mode & MODE, mtime=new.st_mtime_ns
            )

    def _entry(
        self, path: str, new: os.stat_result, old: os.stat_result | None, replaced: bool
    ) -> Task:
        kind = "modified" if old else "added"
        if not can_copy(new):
            if len(self._changes.notes) < 10:
                self._changes.notes.append(f"{path} is a socket or a device, and is left out")
            if old and can_copy(old):
                yield self._removal(path, old, "deleted", None)
            return
        if is_dir(new) and is_dir(old):
            yield self.folder(path, new, old, replaced)
            return
        hold = self._conflict(path, old)
        if old and (is_dir(new) or is_dir(old)):
            yield self._removal(path, old, None, None)
            old = None
        if is_dir(new):
            yield Step("mkdir", path, kind, hold=hold)
            yield self.folder(path, new, None, replaced)
            return
        # Maybe it was only opened for writing, or another run has written the same.
        comparable = old and (hold or new.st_mtime_ns == old.st_mtime_ns)
        if not (old and comparable and same(self._stage, self._host, path, new, old)):
            yield Step("put", path, kind, signature(old), hold)
        elif new.st_nlink > 1 and not hold:  # unchanged, but it has another name now
            yield Step("put", path, None, signature(old))

    def _removal(self, path: str, old: os.stat_result, kind: str | None, hold: str | None) -> Task:
        hold = hold or self._conflict(path, old)
        if not stat.S_ISDIR(old.st_mode):
            yield Step("unlink", path, kind, signature(old), hold)
            return
        for name, info in self._host.entries(path).items():
            yield self._removal(join(path, name), info, "deleted", hold)
        yield Step("rmdir", path, kind, hold=hold)
