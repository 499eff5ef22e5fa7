"""Carrying out a journal.

The stage is only read, each file appears whole or not at all, and every step first looks at what
is there. So after a kill or a full disk the same journal is simply carried out again.

Against a power cut, a file's data is on the disk before it gets its name, and the new names are
before any old one is removed.
"""

from __future__ import annotations

import errno
import os
import resource
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

from nsbox.linux import kernelfs
from nsbox.workspace import copying, databases, protect, syncing
from nsbox.workspace.applier import Applier
from nsbox.workspace.conflicts import Conflicts
from nsbox.workspace.folder import ABSENT, Folder, ancestors
from nsbox.workspace.holds import Holds
from nsbox.workspace.store import CONFLICT, ChangeSet, Step

THROUGH_A_LINK = "a link has taken the place of a folder above it"
_PASSING = errno.ENOSPC, errno.EDQUOT, *kernelfs.SHORTAGES
_BATCH_FILES, _BATCH_BYTES = 1024, 64 << 20

Unit = list[int]  # the indexes of steps that are applied together: one, or those of a database


def carry_out(changes: ChangeSet, force: bool, last_try: bool) -> None:
    """Leaves in `changes.steps` those that were not applied. `force` overwrites conflicts.

    Raises OSError on a shortage that may pass, and PermissionError unless this is the `last_try`.
    """
    with Folder(changes.files) as stage, Folder(changes.workspace) as host:
        steps, conflicts = changes.steps or [], Conflicts(changes, stage, host)
        files = databases.find(steps, stage, host)
        if not force:
            steps = conflicts.hold(steps, files, last_try)
        steps = Holds(steps, stage, files).steps()
        steps = protect.before_applying(steps, stage, host, changes, force)
        follow = partial(
            protect.after_failure, steps=steps, stage=stage, host=host, changes=changes
        )
        holds = Holds(steps, stage, files, follow)
        with closing(Applier(changes, holds.steps(), stage, host, conflicts, force)) as applier:
            _Pass(changes, holds, applier, host, last_try).run(files)
    changes.steps = [step for step in holds.steps() if step.hold]


class _Pass:
    """The order of the steps, and of the syncs between them."""

    def __init__(
        self, changes: ChangeSet, holds: Holds, applier: Applier, host: Folder, last_try: bool
    ) -> None:
        self._holds, self._applier, self._host, self._last_try = holds, applier, host, last_try
        self._steps = holds.steps()
        wanted = [step for step in self._steps if not step.hold]
        self._sync = changes.sync and any(step.kind or step.action == "put" for step in wanted)
        self._few = len(wanted) <= syncing.FEW
        self._unsynced: set[str] = set()
        self._batch: list[Unit] = []
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._batch_files = min(_BATCH_FILES, open_files // 4) if self._sync else 1

    def run(self, files: dict[str, str]) -> None:
        new, removals, replacing, finishes = self._phases(files)
        try:
            self._check_room([*new, *removals, *replacing])
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._check_room([*removals, *new, *replacing])
            new, replacing = [], new + replacing  # the stage still has what is being moved
        self._perform(new)
        if removals:
            self._sync_entries()
        self._perform([*removals, *replacing, *finishes])
        self._sync_entries()

    def _phases(self, files: dict[str, str]) -> tuple[list[Unit], ...]:
        """New entries; removals; new entries for which a removal makes way; folders' attributes."""
        new: list[Unit] = []
        removals: list[Unit] = []
        replacing: list[Unit] = []
        finishes: list[Unit] = []
        wanted = [(index, step) for index, step in enumerate(self._steps) if not step.hold]
        removed = {step.path for _, step in wanted if step.action in ("unlink", "rmdir")}
        rewritten = {files.get(step.path) for _, step in wanted if step.action == "put"}
        units: dict[str, Unit] = {}
        for index, step in wanted:
            database = files.get(step.path) if step.kind else None
            if step.action == "finish":
                finishes.append([index])
            elif step.action in ("put", "mkdir") and not removed.isdisjoint(
                [step.path, *ancestors(step.path)]
            ):
                replacing.append([index])
            elif database and database in rewritten and step.action in ("put", "unlink"):
                if database not in units:
                    new.append(units.setdefault(database, []))
                units[database].append(index)
            else:
                (removals if step.path in removed else new).append([index])
        return new, removals, replacing, finishes

    def _check_room(self, order: list[Unit]) -> None:
        """For the most that is in use at any one time, on each file system."""
        used: dict[int, int] = defaultdict(int)
        peaks: dict[int, tuple[int, str]] = {}
        steps = (self._steps[index] for unit in order for index in unit)
        for device, folder, taken, freed in self._applier.room_for(steps):
            peaks[device] = max(peaks.get(device, (0, folder)), (used[device] + taken, folder))
            used[device] += taken - freed
        for needed, folder in peaks.values():
            with self._host.dir(folder, os.O_PATH) as fd:
                copying.check_room(fd, needed, use_reserve=self._applier.force)

    def _perform(self, units: Iterable[Unit]) -> None:
        for unit in units:
            if not any(self._steps[index].action == "put" for index in unit):
                if self._steps[unit[0]].action != "mkdir":
                    self._install_batch()
                self._install(unit)
                continue
            try:
                self._each(unit, self._applier.draft)
            except OSError as error:
                if error.errno not in _PASSING or not self._batch:
                    raise
                self._install_batch()  # which gives back descriptors, and the old files' room
                self._each(unit, self._applier.draft)
            self._batch.append(unit)
            if len(self._batch) >= self._batch_files or self._applier.drafted > _BATCH_BYTES:
                self._install_batch()
        self._install_batch()

    def _install_batch(self) -> None:
        if self._batch:
            if self._sync:
                syncing.open_files(self._applier.drafts(), self._few)
            for unit in self._batch:
                self._install(unit)
            self._batch.clear()
            self._applier.close()

    def _install(self, unit: Unit) -> None:
        self._each(unit, self._applier.check)
        self._each(unit, self._applier.perform, finishes=True)

    def _each(
        self, unit: Unit, action: Callable[[Step], str | None], finishes: bool = False
    ) -> None:
        for index in (index for index in unit if index not in self._holds.reasons):
            if reason := self._attempt(action, step := self._steps[index]):
                self._holds.add(index, reason)
            elif finishes:
                self._holds.done.add(index)
                self._unsynced.add(step.path)

    def _attempt(self, action: Callable[[Step], str | None], step: Step) -> str | None:
        """Returns why the step could not be applied, if so."""
        try:
            return action(step)
        except OSError as error:
            if error.errno in _PASSING:
                raise
            if isinstance(error, PermissionError) and not self._last_try:
                raise
            above = (self._host.stat(path) for path in ancestors(step.path))
            if error.errno in ABSENT and any(i and stat.S_ISLNK(i.st_mode) for i in above):
                return THROUGH_A_LINK
            raced = error.errno in (*ABSENT, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR)
            return CONFLICT if raced else f"writing it failed: {error.strerror}"

    def _sync_entries(self) -> None:
        if self._sync and self._unsynced:
            syncing.entries(self._host, self._unsynced, self._few)
        self._unsynced.clear()
