"""The workspace of a lasting sandbox: checkpoints, rollbacks and one commit after another."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from nsbox.audit.log import now
from nsbox.errors import PolicyError, SetupError
from nsbox.policy.values import expected
from nsbox.result import Change
from nsbox.system import interrupts, state
from nsbox.workspace import pending
from nsbox.workspace.apply_result import ApplyResult
from nsbox.workspace.locks import Locks
from nsbox.workspace.main import perform
from nsbox.workspace.store import ChangeSet
from nsbox.workspace.transaction import Transaction

if TYPE_CHECKING:
    from nsbox.protocol.messages import Stage

_DIFF_TRIES = 5


class History:
    def __init__(
        self,
        transaction: Transaction,
        sandbox_id: str,
        unmount: Callable[[bool], None],
        mount: Callable[[Stage], None],
    ) -> None:
        self._transaction, self._work, self._id = transaction, transaction.work, sandbox_id
        self._workspace = transaction.changes.workspace
        self._ask_unmount, self._ask_mount = unmount, mount
        self._checkpoints: dict[int, ChangeSet] = {}
        self._latest: str | None = None  # the snapshot that the stage is most like
        self._last_mark = 0
        self._held, self._seen = True, self._work.locks.generation()
        self.mounted = True
        self.release()
        # Each checkpoint is a set of its own, so a crash withholds them one by one. These locks
        # make them another owner's to this sandbox's own commits, which would otherwise do so too.
        self._owner = Locks(self._work.top)

    # An idle sandbox lets others apply their changes, and then mounts afresh before it goes on.

    @property
    def is_held(self) -> bool:
        return self._held and self._transaction.overlay

    def release(self) -> None:
        """No process is left in the sandbox."""
        if self._held:
            self._work.locks.unmount(self._workspace)
            self._held = False

    def hold_at_once(self) -> bool:
        if self._held or not self._transaction.overlay:
            return True
        locks = self._work.locks
        if locks.try_mount(self._workspace):
            self._held = locks.generation() == self._seen
            if not self._held:
                locks.unmount(self._workspace)
        return self._held

    def hold(self) -> None:
        if not self.hold_at_once():
            self._remount(False, self._transaction.resume)
        if self._transaction.overlay and (outside := self._transaction.outside):
            outside.refresh()

    def _remount(self, kill: bool, work: Callable[[], Stage]) -> None:
        if self._transaction.overlay and not self._held:
            self._work.locks.mount(self._workspace)
        with interrupts.shielded():
            self._unmount(kill)
            self._mount(work())

    def _unmount(self, kill: bool) -> None:
        try:
            self.mounted = False  # a forced interrupt leaves no way to know
            self._ask_unmount(kill)
        except Exception as error:
            self.mounted = not isinstance(error, SetupError | OSError)
            if not self._held:
                self._work.locks.unmount(self._workspace)
            raise
        self._held = True

    def _mount(self, stage: Stage) -> None:
        self._held, self._seen = True, self._work.locks.generation()
        self._ask_mount(stage)
        self.mounted = True

    def _step(self, kill: bool, work: Callable[[], Stage]) -> None:
        was_idle = not self._held
        self._remount(kill, work)
        if was_idle:
            self.release()

    def diff(self, lines: bool) -> tuple[list[Change], list[str]]:
        live = dataclasses.replace(self._transaction.changes)
        self._transaction.note_index(live)
        for tries_left in reversed(range(_DIFF_TRIES)):
            try:
                found, text = perform("preview", live, self._work.locks.fd, self._latest, lines)
                break
            except OSError:  # a background process may have moved something
                if not tries_left:
                    raise
        return [Change(path, kind, False) for path, kind in sorted(found)], text

    def checkpoint(self, kill: bool) -> int:
        mark = self._last_mark + 1
        failures: list[BaseException] = []

        def save() -> Stage:
            try:
                self._checkpoints[mark] = self._snapshot(mark)
                self._last_mark = mark
            except OSError as error:
                failures.append(SetupError(f"cannot save a checkpoint: {error.strerror}"))
            except BaseException as error:  # a snapshot only reads the stage, which is unharmed
                failures.append(error)
            return self._transaction.resume()

        self._step(kill, save)
        if failures:
            raise failures.pop()
        return mark

    def _snapshot(self, mark: int) -> ChangeSet:
        live, set_id = self._transaction.changes, os.urandom(8).hex()
        folder, label = os.path.join(self._work.top, set_id), f"checkpoint {mark} of {self._id}"
        saved = dataclasses.replace(live, folder=folder, id=set_id, created=now(), notes=[])
        saved.reason = label
        self._owner.own(set_id)
        try:
            state.make_private(folder)
            perform("snapshot", live, self._work.locks.fd, folder, self._latest)
            self._transaction.note_index(saved)
            saved.save()
            if outside := self._transaction.outside:
                outside.checkpoint(mark)
        except BaseException:
            saved.drop()
            self._owner.disown(set_id)
            raise
        self._latest = folder
        return saved

    def rollback(self, mark: int | None, kill: bool) -> None:
        if mark is not None and (type(mark) is not int or mark not in self._checkpoints):
            marks = ", ".join(map(str, list(self._checkpoints)[-10:])) or "none"
            raise PolicyError(f"mark: {expected(f'one since the last commit ({marks})', mark)}")

        def restore() -> Stage:
            if mark is None:
                self._transaction.drop()
                return self._begin_again()
            self._latest = self._checkpoints[mark].folder
            perform("restore", self._transaction.changes, self._work.locks.fd, self._latest)
            if outside := self._transaction.outside:
                outside.rollback(mark)
            return self._transaction.resume()

        self._step(kill, restore)

    def _begin_again(self) -> Stage:
        self._drop_checkpoints()
        return self._transaction.begin(os.urandom(8).hex())

    def _drop_checkpoints(self) -> None:
        self._latest = None
        if outside := self._transaction.outside:
            outside.drop_checkpoints()
        while self._checkpoints:
            (saved := self._checkpoints.popitem()[1]).drop()
            self._owner.disown(saved.id)

    def commit(self, kill: bool) -> ApplyResult:
        if self._transaction.changes.discard:
            raise PolicyError("a workspace in the mode discard is never committed")
        settled, locks = ApplyResult([]), self._work.locks
        interrupted: list[BaseException] = []

        def apply() -> Stage:
            nonlocal settled
            # If the changes were queued, the next overlay would not show them.
            locks.unmount(self._workspace)
            with ExitStack() as stack:
                try:
                    with interrupts.shielded(False):  # nothing has changed yet
                        turn = locks.applying(self._workspace, pending.PATIENCE)
                        free = stack.enter_context(turn)
                except BaseException as error:
                    interrupted.append(error)
                    free = False
                if free:
                    self._work.news.clear()
                    settled = self._transaction.settle(violation=False)
            if free:
                return self._begin_again()
            settled = ApplyResult([], f"nothing was committed, as {pending.BUSY}; try again later")
            locks.mount(self._workspace)
            return self._transaction.resume()

        self._step(kill, apply)
        if interrupted:
            raise interrupted.pop()
        return settled

    def close(self, keep: str | None, evidence: bool) -> ApplyResult:
        """The sandbox is gone. With `keep`, its changes are withheld for that reason."""
        self._work.news.clear()
        try:
            if keep and (evidence or not self._transaction.changes.discard):
                return self._withhold_all(keep)
            settled = self._transaction.settle(violation=False)
            self._drop_checkpoints()
            return settled
        finally:
            self._owner.close()

    def _withhold_all(self, why: str) -> ApplyResult:
        settled, kept = self._transaction.settle(violation=True, reason=why), []
        for mark, saved in self._checkpoints.items():
            label = saved.reason
            with suppress(OSError):  # it is then found like that of a crash
                if not self._work.scan(saved) or self._work.withhold(saved, f"{label}: {why}"):
                    kept.append(str(mark))
        note = f"its checkpoints {', '.join(kept)} are kept; see `nsbox changes list`"
        return settled._replace(warnings=(*settled.warnings, *([note] if kept else [])))

    def abandon(self) -> None:
        self._transaction.abort(started=True)
        self._owner.close()
