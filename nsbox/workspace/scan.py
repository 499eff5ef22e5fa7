"""Turning a stage into the journal of steps that would make the workspace like it.

The cost follows what was touched. An entry of the host's whose ctime is later than the start of the
run (see `epochs`) was changed by someone else, so a step that would lose that change is held as a
conflict.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from nsbox.workspace import gitindex, protect
from nsbox.workspace.copying import MODE, Comparer, can_copy
from nsbox.workspace.epochs import Epochs
from nsbox.workspace.folder import Folder, is_dir, join
from nsbox.workspace.stages import Copy, Upper
from nsbox.workspace.store import CONFLICT as CONFLICT
from nsbox.workspace.store import ChangeSet, Step, signature

# Instead of recursing, which a deep tree would break, a task yields steps and further tasks.
Task = Iterator["Step | Task"]


def journal(changes: ChangeSet) -> None:
    with Folder(changes.files) as stage, Folder(changes.workspace) as host:
        scanner = _Scanner(changes, stage, host)
        steps, tasks = [], [scanner.folder("", os.fstat(stage.fd), os.fstat(host.fd), False, 0)]
        while tasks:
            item = next(tasks[-1], None)
            if isinstance(item, Step):
                steps.append(item)
            elif item is None:
                tasks.pop()
            else:
                tasks.append(item)
        # Unless the command removed something, and so may have moved them there itself.
        if not any(step.action == "unlink" for step in steps):
            lost = scanner.lost_on_the_host
            steps = [step._replace(hold=CONFLICT) if step.path in lost else step for step in steps]
        changes.steps = protect.hold_back(steps, stage, host, changes)


class _Scanner:
    def __init__(self, changes: ChangeSet, stage: Folder, host: Folder) -> None:
        self._changes, self._stage, self._host = changes, stage, host
        self._source = Upper(changes, stage, host) if changes.overlay else Copy(changes, stage)
        self._epochs, self._comparer = Epochs(changes), Comparer(stage, host)
        self._suspects: list[str] = []  # folders whose old entries may have been moved in
        self.lost_on_the_host: set[str] = set()  # copied up from an entry that is not there

    def _folder_changed(self, path: str, old: os.stat_result | None) -> bool:
        return old is not None and old.st_ctime_ns > self._epochs.of_folder(path)

    def _conflict(self, path: str, old: os.stat_result | None) -> str | None:
        foreign = (old is None or can_copy(old)) and not self._source.is_original(path, old)
        suspect = old is not None and any(path.startswith(f"{top}/") for top in self._suspects)
        changed = old is not None and old.st_ctime_ns > self._epochs.of_entry(path)
        return CONFLICT if changed or foreign or suspect else None

    def folder(
        self,
        path: str,
        new: os.stat_result,
        old: os.stat_result | None,
        replaced: bool,
        stirred: int,
    ) -> Task:
        """`old` is the host's folder there, if any. `stirred` is the ctime of the nearest above."""
        touched, busy = self._source.touched(path), self._folder_changed(path, old)
        stirred = old.st_ctime_ns if old else stirred
        # Only a rename or a chmod, not a new entry, gives a folder a ctime that is not its mtime.
        handled = busy and old is not None and old.st_ctime_ns != old.st_mtime_ns
        # Two new folders of one name merge: the command never saw the host's.
        newborn = busy and self._host.born(path) > self._epochs.of_folder(path)
        replaced = (replaced or touched.replaced) and not newborn
        if self._changes.overlay and path and busy:
            above = path.rpartition("/")[0]
            moved_here = handled and self._folder_changed(above, self._host.stat(above))
            recent = old is not None and old.st_ctime_ns > self._epochs.of_entry(path)
            self._suspects += [path] if moved_here or (replaced and recent) else []

        deleted = touched.deleted
        if replaced and old:
            deleted = [name for name in self._host.entries(path) if name not in touched.present]
        for child in (join(path, name) for name in deleted):
            if gone := self._host.stat(child):
                yield self._removal(child, gone, "deleted", None)
        for name, info in touched.present.items():
            child = join(path, name)
            there = self._host.stat(child) if old else None
            lost = not there and stat.S_ISREG(info.st_mode) and info.st_nlink == 1
            if (
                lost
                and stirred > self._epochs.of_entry(child)
                and self._source.was_copied_up(child)
            ):
                self.lost_on_the_host.add(child)
            yield self._entry(child, info, there, replaced, stirred)

        mode = new.st_mode & MODE
        if old and mode != old.st_mode & MODE:
            yield Step("finish", path, "modified", hold=CONFLICT if handled else None, mode=mode)
        if not old or (
            not busy and (touched.present or deleted or old.st_mtime_ns != new.st_mtime_ns)
        ):
            yield Step("finish", path, mode=None if old else mode, mtime=new.st_mtime_ns)

    def _is_refreshed_index(self, side: Folder, path: str, info: os.stat_result | None) -> bool:
        if path != gitindex.PATH or not (
            self._changes.git_index and info and stat.S_ISREG(info.st_mode)
        ):
            return False
        with side.open(path) as file:
            return gitindex.digest(file.fileno()) == self._changes.git_index

    def _entry(
        self,
        path: str,
        new: os.stat_result,
        old: os.stat_result | None,
        replaced: bool,
        stirred: int,
    ) -> Task:
        kind = "modified" if old else "added"
        if not can_copy(new):
            if len(self._changes.notes) < 10:
                self._changes.notes.append(f"{path} is a socket or a device, and is left out")
            if old and can_copy(old):
                yield self._removal(path, old, "deleted", None)
            return
        if is_dir(new) and is_dir(old):
            yield self.folder(path, new, old, replaced, stirred)
            return
        hold = self._conflict(path, old)
        if old and self._is_refreshed_index(self._stage, path, new):
            return
        if hold and self._is_refreshed_index(self._host, path, old):
            hold = None
        if old and (is_dir(new) or is_dir(old)):
            yield self._removal(path, old, None, None)
            old = None
        if is_dir(new):
            yield Step("mkdir", path, kind, hold=hold)
            yield self.folder(path, new, None, replaced, stirred)
            return
        # Maybe it was only opened for writing, or another run has written the same.
        comparable = old and (hold or new.st_mtime_ns == old.st_mtime_ns)
        if not (old and comparable and self._comparer.same(path, new, old)):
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
