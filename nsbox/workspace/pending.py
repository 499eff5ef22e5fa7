"""Sets of changes that outlive their run: applying, withholding and recovering them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from nsbox import state
from nsbox.errors import SetupError
from nsbox.workspace import store
from nsbox.workspace.folder import Folder, remove_tree
from nsbox.workspace.locks import Locks
from nsbox.workspace.main import perform
from nsbox.workspace.scan import CONFLICT
from nsbox.workspace.store import ChangeSet

PATIENCE = 30.0  # seconds to wait for the other runs on a workspace
INTERRUPTED = "the run was interrupted"
BUSY = "another run has the workspace mounted"


def advice(changes: ChangeSet) -> str:
    return f"see `nsbox changes show {changes.id}`"


def cause(error: Exception) -> str:
    return error.strerror or str(error) if isinstance(error, OSError) else str(error)


class Pending:
    def __init__(self, say: Callable[[str], None] = lambda message: None) -> None:
        self.top = os.path.realpath(state.folder("changes"))
        self.locks = Locks(self.top)
        self.mine: str | None = None  # the set of the run in progress
        self._say = say

    def close(self) -> None:
        self.locks.close()

    def unowned(self, workspace: str | None = None) -> Iterator[ChangeSet]:
        """Each set that no process is working on, oldest first. This one owns it meanwhile."""
        found = []
        try:
            for folder in store.folders(self.top, workspace):
                if store.id_of(folder) != self.mine and self.locks.own(store.id_of(folder)):
                    found.append((folder, store.load(folder)))
            for folder, changes in sorted(found, key=lambda each: each[1].since if each[1] else 0):
                if changes is None:
                    remove_tree(folder)
                else:
                    yield changes
        finally:
            for folder, _ in found:
                self.locks.disown(store.id_of(folder))

    def take(self, folder: str) -> ChangeSet | None:
        return store.load(folder) if self.locks.own(store.id_of(folder)) else None

    def release(self, changes: ChangeSet, force: bool) -> str | None:
        """Apply on the user's word. A conflict stays one unless forced."""
        changes.workspace_inode = os.stat(changes.workspace).st_ino
        changes.steps = [
            step._replace(hold=CONFLICT if CONFLICT in (step.hold or "") and not force else None)
            for step in changes.steps or ()
        ]
        changes.phase = "applying"
        changes.save()
        return self.apply(changes, PATIENCE, force)

    def scan(self, changes: ChangeSet) -> bool:
        """Make the journal. If the stage cannot be read, it is withheld as it is."""
        try:
            perform("scan", changes, self.locks.fd)
        except (OSError, SetupError) as error:
            changes.phase, changes.reason = "withheld", f"they cannot be read: {cause(error)}"
            with suppress(OSError):
                changes.save()
            return False
        return True

    def withhold(self, changes: ChangeSet, reason: str) -> bool:
        """Keep what is left of the journal for the user. Returns whether there is anything."""
        if not any(step.kind for step in changes.steps or ()):
            changes.drop()
            return False
        changes.phase, changes.reason = "withheld", reason
        changes.save()
        return True

    def recover(self, changes: ChangeSet) -> bool:
        """Settle a set whose run died before the journal. Returns whether it is kept."""
        if changes.discard or not changes.since:
            changes.drop()
            return False
        return not self.scan(changes) or self.withhold(changes, INTERRUPTED)

    def apply(self, changes: ChangeSet, patience: float, force: bool = False) -> str | None:
        """Apply a saved journal after any earlier ones. Returns why it has to wait, if so."""
        message = f"waiting for another run on {changes.workspace} to end before applying changes"
        with self.locks.applying(changes.workspace, patience, lambda: self._say(message)) as free:
            if not free:
                return BUSY
            if changes.id == self.mine:
                for earlier in self.unowned(changes.workspace):
                    if earlier.phase == "applying":
                        self._carry_out(earlier, False)
            return self._carry_out(changes, force)

    def _carry_out(self, changes: ChangeSet, force: bool) -> str | None:
        before = changes.steps or []
        try:
            if os.stat(changes.workspace).st_ino != changes.workspace_inode:
                changes.steps = [
                    step._replace(hold="the workspace was replaced") for step in before
                ]
            else:
                perform("apply", changes, self.locks.fd, force)
            reasons = dict.fromkeys(step.hold for step in changes.steps or () if step.kind)
            if self.withhold(changes, "; ".join(filter(None, list(reasons)[:3]))):
                _prune(changes, before)
        except (OSError, SetupError) as error:
            changes.phase = "applying"
            return cause(error)
        return None

    def catch_up(self, workspace: str) -> list[str]:
        """Finish what an earlier call left half done. Returns what to tell the user."""
        news = []
        for changes in self.unowned(workspace):
            whose = f"the changes of run {changes.id}"
            if changes.phase == "running" and self.recover(changes):
                news.append(f"{whose} were not applied, as {changes.reason}; {advice(changes)}")
            elif changes.phase == "applying":
                if problem := self.apply(changes, patience=0):
                    news.append(f"{whose} are not all applied yet: {problem}")
                elif os.path.isdir(changes.folder):
                    news.append(f"some of {whose} were withheld; {advice(changes)}")
                else:
                    news.append(f"finished applying {whose}")
        return news


def _prune(changes: ChangeSet, before: list[store.Step]) -> None:
    """One withheld hook must not keep a whole build on the disk."""
    needed = {step.path for step in changes.steps or ()}
    with Folder(changes.files) as stage:
        for step in before:
            if step.action == "put" and step.path not in needed:
                with suppress(OSError), stage.parent(step.path) as (folder, name):
                    os.unlink(name, dir_fd=folder)
