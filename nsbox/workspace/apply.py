"""Carrying out a journal.

The stage keeps its files, each file appears whole or not at all, and every step first looks at what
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
from functools import cache, partial

from nsbox.system import copying
from nsbox.system.folder_handle import ABSENT, Folder, ancestors
from nsbox.system.linux import kernelfs
from nsbox.workspace import databases, protect, syncing
from nsbox.workspace.applier import Applier
from nsbox.workspace.conflicts import Conflicts
from nsbox.workspace.holds import Holds
from nsbox.workspace.store import CONFLICT, ChangeSet, Step
from nsbox.workspace.writers import Writers

THROUGH_A_LINK = "a link has taken the place of a folder above it"
_PASSING = errno.ENOSPC, errno.EDQUOT, *kernelfs.SHORTAGES
_BATCH_FILES, _BATCH_BYTES = 1024, 64 << 20

Unit = list[int]  # the indexes of steps that are applied together: one, or those of a database


def carry_out(changes: ChangeSet, force: bool, last_try: bool) -> None:
    """Leaves in `changes.steps` those that were not applied. `force` overwrites conflicts.

    Raises OSError on a shortage that may pass, and PermissionError unless this is the `last_try`.
    """
    with Folder(changes.files) as stage, Folder(changes.workspace) as host, Writers() as writers:
        steps, conflicts = changes.steps or [], Conflicts(changes, stage, host, writers)
        with stage.reusing(), host.reusing():
            files = databases.find(steps, stage, host)
            if not force:
                steps = conflicts.hold(steps, files, last_try)
            if any(step.hold for step in steps):
                steps = _with_reasons(steps, Holds(steps, stage, files))
        steps = protect.before_applying(steps, stage, host, changes, force)
        follow = partial(
            protect.after_failure, steps=steps, stage=stage, host=host, changes=changes
        )
        holds = Holds(steps, stage, files, follow)
        steps = _with_reasons(steps, holds)
        with closing(Applier(changes, steps, stage, host, conflicts, writers, force)) as applier:
            _Pass(changes, steps, holds, applier, stage, host, last_try).run(files)
    changes.steps = [steps[index].held(why) for index, why in sorted(holds.reasons.items())]


def _with_reasons(steps: list[Step], holds: Holds) -> list[Step]:
    steps = list(steps)
    for index, why in holds.reasons.items():
        steps[index] = steps[index].held(why)
    return steps


class _Pass:
    """The order of the steps, and of the syncs between them."""

    def __init__(
        self,
        changes: ChangeSet,
        steps: list[Step],
        holds: Holds,
        applier: Applier,
        stage: Folder,
        host: Folder,
        last_try: bool,
    ) -> None:
        self._holds, self._applier, self._host, self._last_try = holds, applier, host, last_try
        self._steps, self._stage = steps, stage
        # Only a copy is made of a workspace that has further file systems within it.
        self._most_room = changes.most_room if changes.overlay else None
        wanted = [step for step in self._steps if not step.hold]
        self._sync = changes.sync and any(step.kind or step.action == "put" for step in wanted)
        self._few = len(wanted) <= syncing.FEW
        self._unsynced: set[str] = set()
        self._batch: list[Unit] = []
        self._copied = 0  # the batches that began with a file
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

        @cache
        def is_removed(folder: str) -> bool:
            return not removed.isdisjoint([folder, *ancestors(folder)])

        for index, step in wanted:
            database = files.get(step.path) if step.kind else None
            if step.action == "finish":
                finishes.append([index])
            elif step.action in ("put", "mkdir") and (
                step.path in removed or is_removed(step.path.rpartition("/")[0])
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
        if self._has_ample_room():
            return
        used: dict[int, int] = defaultdict(int)
        peaks: dict[int, tuple[int, str]] = {}
        steps = (self._steps[index] for unit in order for index in unit)
        with self._stage.reusing(), self._host.reusing():
            for device, folder, taken, freed in self._applier.room_for(steps):
                if device not in peaks or used[device] + taken > peaks[device][0]:
                    peaks[device] = max(0, used[device] + taken), folder
                used[device] += taken - freed
        for needed, folder in peaks.values():
            with self._host.dir(folder, os.O_PATH) as fd:
                copying.check_room(fd, needed, use_reserve=self._applier.force)

    def _has_ample_room(self) -> bool:
        """Then no file has to be looked at."""
        if self._most_room is None:
            return False
        try:
            copying.check_room(self._host.fd, self._most_room, use_reserve=self._applier.force)
        except OSError:
            return False
        return True

    def _perform(self, units: Iterable[Unit]) -> None:
        for unit in units:
            if self._take_shortcut(unit):
                continue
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
            elif len(self._batch) == 1 and self._is_exception():
                self._install_batch(one_by_one=True)
        self._install_batch()
        self._applier.shortcut.close()

    def _is_exception(self) -> bool:
        """Whether to end a new batch at once, as the files that join it are copied, not linked."""
        if not self._applier.drafts():  # a symbolic link, for one, needs no sync
            return True
        self._copied += 1
        return self._applier.shortcut.has_linked and self._copied <= syncing.FEW

    def _take_shortcut(self, unit: Unit) -> bool:
        """No step overtakes a batch: a ref, for one, must come after its objects."""
        index, shortcut = unit[0], self._applier.shortcut
        if self._batch or len(unit) > 1 or index in self._holds.reasons:
            return False
        if not shortcut.take(step := self._steps[index]):
            shortcut.close()  # the step may take long, or remove a folder that is open
            return False
        self._holds.done.add(index)
        self._unsynced.add(step.path)
        return True

    def _install_batch(self, one_by_one: bool = False) -> None:
        if self._batch:
            if self._sync:
                syncing.open_files(self._applier.drafts(), self._few or one_by_one)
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
