"""What each step of a journal does to the workspace."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from nsbox.system import copying, state
from nsbox.system.folder_handle import Folder, ancestors, is_dir
from nsbox.workspace.conflicts import Conflicts
from nsbox.workspace.owners import HostOwners
from nsbox.workspace.shortcut import Shortcut
from nsbox.workspace.store import ChangeSet, Step, signature
from nsbox.workspace.writers import Writers


class Applier:
    """A file is first written with no name, so that a kill leaves no litter."""

    def __init__(
        self,
        changes: ChangeSet,
        steps: list[Step],
        stage: Folder,
        host: Folder,
        conflicts: Conflicts,
        writers: Writers,
        force: bool,
    ) -> None:
        self._stage, self._host, self._conflicts, self.force = stage, host, conflicts, force
        self._owners = HostOwners(changes, steps, stage, host)
        self._sync, self._staged = changes.sync, cache(stage.stat)
        self._user = changes.sandbox_user
        self._brief_name = f".nsbox-{changes.token}"
        self.shortcut = Shortcut(stage, host, self._owners, writers, self._brief_name)
        # These two are by the inode in the stage, so that a file with many names is written once.
        self._drafts: dict[int, int] = {}
        self._first_names: dict[int, str] = {}
        self.drafted = 0  # bytes
        for step in steps:
            if step.action == "put" and not (step.kind or step.hold):
                self._keep_unchanged(step)

    def _keep_unchanged(self, step: Step) -> None:
        """A file that has only been given more names stays, and they are linked to it."""
        new, now = self._staged(step.path), self._host.stat(step.path)
        if not (new and now and signature(now) == step.expected and stat.S_ISREG(now.st_mode)):
            return
        privileged = now.st_mode & (stat.S_ISUID | stat.S_ISGID) or self._host.attribute(
            step.path, "security.capability"
        )
        if not privileged and os.geteuid() in (0, now.st_uid):
            self._first_names.setdefault(new.st_ino, step.path)

    def close(self) -> None:
        self.shortcut.close()
        while self._drafts:
            os.close(self._drafts.popitem()[1])
        self.drafted = 0

    def drafts(self) -> list[int]:
        return list(self._drafts.values())

    def room_for(self, steps: Iterable[Step]) -> Iterator[tuple[int, str, int, int]]:
        """For each step: its device, a folder on that, the bytes it takes, and those it frees."""
        written = set(self._first_names)
        names_left: dict[tuple[int, int], int] = {}

        @cache
        def place(folder: str) -> tuple[int, str]:
            found = ((self._stat(path), path) for path in (folder, *ancestors(folder)))
            return next((info.st_dev, path) for info, path in found if info and is_dir(info))

        for step in (step for step in steps if step.action in ("put", "unlink")):
            now, taken, freed = self._stat(step.path), 0, 0
            if step.action == "put" and (new := self._staged(step.path)):
                done = now and (now.st_size, now.st_mtime_ns) == (new.st_size, new.st_mtime_ns)
                if new.st_ino not in written and not (done and signature(now) != step.expected):
                    taken = copying.room_for(self._stage, step.path, new)
                written.add(new.st_ino)
            if now and signature(now) == step.expected and (step.kind or step.action == "unlink"):
                key = now.st_dev, now.st_ino
                names_left[key] = names_left.get(key, now.st_nlink) - 1
                freed = 0 if names_left[key] else now.st_blocks * 512
            yield *place(step.path.rpartition("/")[0]), taken, freed

    def _stat(self, path: str) -> os.stat_result | None:
        try:
            return self._host.stat(path)
        except PermissionError:  # its step will say so
            return None

    def draft(self, step: Step) -> None:
        if step.action != "put":
            return
        for above in [*ancestors(step.path)][-2::-1] if self.force else ():
            if self._host.stat(above) is None:  # removed on the host since
                self._mkdir(made := Step("mkdir", above))
                self._finish(made._replace(mode=self._source(made).st_mode & copying.MODE))
        new = self._source(step)
        known = new.st_ino in self._drafts or new.st_ino in self._first_names
        if known or not stat.S_ISREG(new.st_mode) or self._is_done(step):
            return
        with self._host.parent(step.path) as (folder, _):
            if (fd := state.nameless_file(folder)) is None:
                return
        try:
            copying.fill(fd, self._stage, step.path, new, self._owners.of(step.path))
        except BaseException:
            os.close(fd)
            raise
        self._drafts[new.st_ino] = fd
        self.drafted += new.st_blocks * 512

    def check(self, step: Step) -> str | None:
        """Once more at the last moment, as writing the drafts may have taken long."""
        if self.force or (step.action == "put" and not step.kind and self._is_linked(step)):
            return None
        return self._conflicts.of(step)

    def perform(self, step: Step) -> None:
        match step.action:
            case "unlink":
                self._unlink(step)
            case "rmdir":
                self._rmdir(step)
            case "mkdir":
                self._mkdir(step)
            case "put":
                self._put(step)
            case "finish":
                self._finish(step)

    def _is_done(self, step: Step) -> bool:
        if self.force and step.action == "put":
            return False
        return self._conflicts.is_done(step, self._host.stat(step.path))

    def _is_linked(self, step: Step) -> bool:
        """Whether the host's entry is the file that all of these names are to have."""
        first = self._first_names.get(self._source(step).st_ino)
        if not first or not (now := self._host.stat(step.path)):
            return False
        return signature(now) == signature(self._host.stat(first))

    def _source(self, step: Step) -> os.stat_result:
        if (new := self._staged(step.path)) is None:
            raise OSError(errno.EIO, "it is missing from the stage")
        return new

    def _unlink(self, step: Step) -> None:
        if not self._is_done(step):
            with self._host.parent(step.path) as (folder, name):
                os.unlink(name, dir_fd=folder)

    def _rmdir(self, step: Step) -> None:
        if is_dir(self._host.stat(step.path)):
            with self._host.parent(step.path) as (folder, name):
                os.rmdir(name, dir_fd=folder)

    def _mkdir(self, step: Step) -> None:
        owners = self._owners.of(step.path)
        if not is_dir(now := self._host.stat(step.path)):
            with self._host.parent(step.path) as (folder, name):
                if now and self.force:
                    os.unlink(name, dir_fd=folder)
                copying.create((folder, name), self._stage, step.path, self._source(step), owners)
        elif owners and now and now.st_uid == 0 and not now.st_mode & 0o077:
            with self._host.dir(step.path) as fd:  # a kill came between the mkdir and the chown
                os.fchown(fd, *owners.of(self._source(step)))

    def _finish(self, step: Step) -> None:
        with self._host.dir(step.path) as fd:
            now = os.fstat(fd)
            if step.mode is not None:
                # From the stage, as a journal of nsbox 0.1.0 leaves that bit out.
                staged = copying.folder_mode(self._staged(step.path) or now, now, self._user)
                os.fchmod(fd, step.mode | staged & stat.S_ISGID)
            if step.mtime is not None and os.geteuid() in (0, now.st_uid):
                os.utime(fd, ns=(now.st_atime_ns, step.mtime))

    def _put(self, step: Step) -> None:
        new, now = self._source(step), self._host.stat(step.path)
        linked = new.st_ino in self._first_names and self._is_linked(step)
        with self._host.parent(step.path) as (folder, name):
            self._remove_brief_name(folder)
            if not (linked or (not self.force and self._conflicts.is_done(step, now))):
                try:
                    self._install(folder, name, step, new, replace=now is not None)
                finally:
                    self._remove_brief_name(folder)
        if new.st_nlink > 1:
            self._first_names.setdefault(new.st_ino, step.path)

    def _remove_brief_name(self, folder: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._brief_name, dir_fd=folder)

    def _install(
        self, folder: int, name: str, step: Step, new: os.stat_result, replace: bool
    ) -> None:
        target = self._brief_name if replace else name  # a link cannot replace
        if first := self._first_names.get(new.st_ino):
            self._host.link(first, folder, target)
        elif new.st_ino in self._drafts:
            os.link(f"/proc/self/fd/{self._drafts[new.st_ino]}", target, dst_dir_fd=folder)
        else:
            target, sync = self._brief_name, state.sync_file if self._sync else None
            owners = self._owners.of(step.path)
            copying.create((folder, target), self._stage, step.path, new, owners, sync)
        if target != name:
            os.rename(target, name, src_dir_fd=folder, dst_dir_fd=folder)
