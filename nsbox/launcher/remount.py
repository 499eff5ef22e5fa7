"""Taking a lasting sandbox's workspace away, and mounting a fresh one with the same guards."""

from __future__ import annotations

import errno
import os

from nsbox.launcher import root
from nsbox.launcher.steps import step
from nsbox.linux import mounts
from nsbox.linux.paths import open_exact


class Workspace:
    def __init__(self, path: bytes, flags: int, proc: int) -> None:
        self.path, self._flags, self._proc = path, flags, proc
        self._inner: list[tuple[bytes, int | None, int]] = []  # path, mount or None to pin, flags

    def unmount(self, alone: bool) -> bool:
        """Returns whether it did. `alone`: no process could be using it."""
        table = self._table()
        below = sorted(path for path in table if path.startswith(self.path + b"/"))
        # Mounts within it would have to come off first, which would bare what they guard.
        if below and not alone:
            return False
        device, top, _ = table[self.path]
        carried: tuple[bytes, ...] = ()
        for path in below:
            if path.startswith(carried):
                continue
            if table[path][:2] == (device, top.rstrip(b"/") + path[len(self.path) :]):
                self._inner.append((path, None, mounts.RDONLY if table[path][2] else 0))
            else:
                self._inner.append((path, mounts.clone_path(path), 0))
                carried += (path + b"/",)
        try:
            mounts.unmount(self.path, lazily=alone)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def mount(self, tree: int) -> None:
        with step("mount", self.path):
            root.cover(open_exact(self.path), tree, self._flags)
        for path, inner, flags in self._inner:
            with step("protect", path):
                target = open_exact(path, os.O_PATH | os.O_NOFOLLOW)
                root.cover(target, mounts.clone_tree(target) if inner is None else inner, flags)
        self._inner = []

    def _table(self) -> dict[bytes, tuple[bytes, bytes, bool]]:
        """For each mount point, of its top mount: the device, the root, whether it is read-only."""
        with open(os.open("1/mountinfo", os.O_RDONLY, dir_fd=self._proc), "rb") as file:
            rows = [line.split(b" ") for line in file.read().split(b"\n") if line]
        listed = {int(row[0]): row for row in rows}
        table = {}
        for path in {_unescape(row[4]) for row in rows}:
            if (path + b"/").startswith(self.path + b"/"):
                try:
                    row = listed[mounts.id_at(path)]
                except (FileNotFoundError, NotADirectoryError):  # it is under a mask
                    continue
                if _unescape(row[4]) == path:
                    table[path] = row[2], _unescape(row[3]), row[5].startswith(b"ro")
        return table


def _unescape(field: bytes) -> bytes:
    first, *rest = field.split(b"\\")
    return first + b"".join(bytes([int(part[:3], 8)]) + part[3:] for part in rest)
