"""Carrying out a journal.

The stage is only read, each file appears whole or not at all, and every step first looks at what
is there. So after a kill or a full disk the same journal is simply carried out again.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from nsbox import state
from nsbox.linux import kernelfs
from nsbox.workspace import copying, stages
from nsbox.workspace.folder import ABSENT, Folder, ancestors, is_dir
from nsbox.workspace.scan import CONFLICT
from nsbox.workspace.store import ChangeSet, Step, signature

THROUGH_A_LINK = "a link has taken the place of a folder above it"
_PASSING = errno.ENOSPC, errno.EDQUOT, *kernelfs.SHORTAGES


class _ConflictError(Exception):
    pass


def carry_out(changes: ChangeSet, force: bool, last_try: bool) -> None:
    """Leaves in `changes.steps` those that were not applied. `force` overwrites conflicts.

    Raises OSError on a shortage that may pass, and PermissionError unless this is the `last_try`.
    """
    with Folder(changes.files) as stage, Folder(changes.workspace) as host:
        applier = _Applier(changes, stage, host, force)
        steps = changes.steps or []
        copying.check_room(host.fd, sum(map(applier.room_for, steps)))
        left: list[Step] = []
        held: dict[str, str] = {}  # a held step also holds what replaces it and what lies below
        kept: dict[str, str] = {}  # the folders that a held removal keeps from being empty
        for step in steps:
            hold = step.hold or next(
                (held[p] for p in (step.path, *ancestors(step.path)) if p in held), None
            )
            hold = hold or (kept.get(step.path) if step.action == "rmdir" else None)
            hold = hold or applier.attempt(step, last_try)
            if hold and step.action != "finish":
                held[step.path] = hold
            if hold and step.action in ("unlink", "rmdir"):
                kept |= dict.fromkeys(ancestors(step.path), hold)
            if hold:
                left.append(step._replace(hold=hold))
    changes.steps = left


class _Applier:
    def __init__(self, changes: ChangeSet, stage: Folder, host: Folder, force: bool) -> None:
        self._stage, self._host, self._force = stage, host, force
        self._owners = stages.owners(changes, to_host=True)
        self._draft = f".nsbox-{changes.token}"
        self._first_names: dict[int, str] = {}

    def room_for(self, step: Step) -> int:
        if step.action != "put" or step.hold or not (new := self._stage.stat(step.path)):
            return 0
        now = self._host.stat(step.path)
        done = now and (now.st_size, now.st_mtime_ns) == (new.st_size, new.st_mtime_ns)
        return 0 if done else new.st_blocks * 512

    def attempt(self, step: Step, last_try: bool) -> str | None:
        """Returns why the step could not be applied, if so."""
        try:
            getattr(self, f"_{step.action}")(step)
        except _ConflictError:
            return CONFLICT
        except OSError as error:
            if error.errno in _PASSING or (isinstance(error, PermissionError) and not last_try):
                raise
            above = (self._host.stat(path) for path in ancestors(step.path))
            if error.errno in ABSENT and any(i and stat.S_ISLNK(i.st_mode) for i in above):
                return THROUGH_A_LINK
            raced = error.errno in (*ABSENT, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR)
            return CONFLICT if raced else f"writing it failed: {error.strerror}"
        return None

    def _unlink(self, step: Step) -> None:
        now = self._host.stat(step.path)
        if now is None or (is_dir(now) and step.kind is None):  # or already replaced
            return
        if signature(now) != step.expected and not self._force:
            raise _ConflictError
        with self._host.parent(step.path) as (folder, name):
            os.unlink(name, dir_fd=folder)

    def _rmdir(self, step: Step) -> None:
        if is_dir(self._host.stat(step.path)):
            with self._host.parent(step.path) as (folder, name):
                os.rmdir(name, dir_fd=folder)

    def _source(self, step: Step) -> os.stat_result:
        if (new := self._stage.stat(step.path)) is None:
            raise OSError(errno.EIO, "it is missing from the stage")
        return new

    def _mkdir(self, step: Step) -> None:
        if not is_dir(now := self._host.stat(step.path)):
            with self._host.parent(step.path) as (folder, name):
                if now and self._force:
                    os.unlink(name, dir_fd=folder)
                copying.create(
                    (folder, name), self._stage, step.path, self._source(step), self._owners
                )
        elif self._owners and now and now.st_uid == 0 and not now.st_mode & 0o077:
            with self._host.dir(step.path) as fd:  # a kill came between the mkdir and the chown
                os.fchown(fd, *self._owners.of(self._source(step)))

    def _finish(self, step: Step) -> None:
        with self._host.dir(step.path) as fd:
            now = os.fstat(fd)
            if step.mode is not None:
                os.fchmod(fd, step.mode | now.st_mode & stat.S_ISGID)
            if step.mtime is not None and os.geteuid() in (0, now.st_uid):
                os.utime(fd, ns=(now.st_atime_ns, step.mtime))

    def _put(self, step: Step) -> None:
        for above in [*ancestors(step.path)][-2::-1] if self._force else ():
            if self._host.stat(above) is None:  # removed on the host since
                self._mkdir(made := Step("mkdir", above))
                self._finish(made._replace(mode=self._source(made).st_mode & copying.MODE))
        new, now = self._source(step), self._host.stat(step.path)
        with self._host.parent(step.path) as (folder, name):
            self._remove_draft(folder)
            if signature(now) != step.expected and not self._force:
                if not (now and copying.same(self._stage, self._host, step.path, new, now)):
                    raise _ConflictError
            else:
                try:
                    self._install(folder, name, step.path, new, replace=now is not None)
                finally:
                    self._remove_draft(folder)
        if new.st_nlink > 1:
            self._first_names.setdefault(new.st_ino, step.path)

    def _remove_draft(self, folder: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._draft, dir_fd=folder)

    def _install(
        self, folder: int, name: str, path: str, new: os.stat_result, replace: bool
    ) -> None:
        """A file is written with no name, so that a kill leaves no litter. The draft is brief."""
        if first := self._first_names.get(new.st_ino):
            with self._host.parent(first) as (other, other_name):
                os.link(
                    other_name,
                    self._draft,
                    src_dir_fd=other,
                    dst_dir_fd=folder,
                    follow_symlinks=False,
                )
        elif stat.S_ISREG(new.st_mode) and (fd := state.nameless_file(folder)) is not None:
            try:
                copying.fill(fd, self._stage, path, new, self._owners)
                os.link(f"/proc/self/fd/{fd}", self._draft if replace else name, dst_dir_fd=folder)
            finally:
                os.close(fd)
            if not replace:
                return
        else:
            copying.create((folder, self._draft), self._stage, path, new, self._owners)
        os.rename(self._draft, name, src_dir_fd=folder, dst_dir_fd=folder)
