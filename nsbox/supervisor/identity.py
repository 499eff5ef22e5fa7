"""Who the sandbox user is on the host: the caller or, for root, an id that nobody has."""

from __future__ import annotations

import grp
import os
import pwd
import select
import signal
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING

from nsbox.errors import SetupError
from nsbox.linux import kernelfs, mounts, process

if TYPE_CHECKING:
    from nsbox.wire import Op

# Above what useradd and systemd hand out, and below 2**31, where some programs see a sign.
_UNUSED_IDS = 0x7000_0000
_MAPPINGS_KEPT = 32


def _id_ranges(kind: str) -> list[tuple[int, ...]]:
    lines = (kernelfs.read_optional(f"/proc/self/{kind}_map") or "0 0 4294967295").splitlines()
    return [tuple(map(int, line.split())) for line in lines]


def _unused_id(kind: str, look_up: Callable[[int], object]) -> int:
    ranges = [range(first, first + count) for first, _, count in _id_ranges(kind)]
    # An id for each supervisor, so that sandboxes of different callers share no per-user quota.
    candidates = [_UNUSED_IDS + os.getpid()]
    candidates += [id_ for ids in ranges for id_ in ids[:-100:-1]]  # a container has fewer ids
    for id_ in candidates:
        if id_ not in (0, 65534, 65535) and any(id_ in ids for ids in ranges):
            try:
                look_up(id_)
            except KeyError:
                return id_
    raise SetupError(f"there is no unused {kind} for the sandbox user; run nsbox as another user")


class Identity:
    def __init__(self) -> None:
        self.uid, self.gid = os.geteuid(), os.getegid()
        # Root in a namespace that maps only one user, to an ordinary one, is that ordinary user.
        ranges = _id_ranges("uid")
        self.is_root = self.uid == 0 and not (
            len(ranges) == 1 and ranges[0][1] and ranges[0][2] == 1
        )
        self._mappings: dict[tuple[int, int], int] = {}
        if self.is_root:
            self.uid = _unused_id("uid", pwd.getpwuid)
            self.gid = _unused_id("gid", grp.getgrgid)
            try:
                os.setgroups([])
            except OSError as error:
                raise SetupError(f"cannot drop root's groups: {error.strerror}") from error

    def give(self, fd: int) -> None:
        """Make a pipe the sandbox user's, so that /dev/stdout can open it again."""
        if self.is_root:
            os.fchown(fd, self.uid, self.gid)

    def open_trees(self, ops: list[Op], trees: list[int]) -> None:
        """Append a detached mount for each bind that only root's supervisor can prepare."""
        for op in ops if self.is_root else ():
            if op[0] == "bind" and op[4] != "init":
                _, _, source, flags, opener = op
                try:
                    trees.append(mounts.clone_path(source))
                except OSError as error:
                    message = f"cannot open {os.fsdecode(source)}: {error.strerror}"
                    raise SetupError(message) from error
                if opener == "map":
                    self._map_owner(trees[-1], os.fsdecode(source), bool(flags & mounts.RDONLY))

    def _map_owner(self, tree: int, source: str, read_only: bool) -> None:
        info = os.fstat(tree)
        needed = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(info.st_mode) else 0)
        public = read_only and info.st_mode & needed == needed
        try:
            mounts.map_ids(tree, self._mapping(info.st_uid, info.st_gid))
        except OSError as error:
            if not public:
                raise SetupError(
                    f"cannot give the sandbox user access to {source}: this kernel cannot id-map "
                    f"its file system, or one mounted below it ({error.strerror}); move it to "
                    "ext4, XFS or Btrfs, or run nsbox as an ordinary user"
                ) from error

    def _mapping(self, uid: int, gid: int) -> int:
        """A user namespace that turns this owner into the sandbox user."""
        if (uid, gid) not in self._mappings:
            if len(self._mappings) == _MAPPINGS_KEPT:
                os.close(self._mappings.pop(next(iter(self._mappings))))
            self._mappings[uid, gid] = _user_namespace((uid, self.uid), (gid, self.gid))
        return self._mappings[uid, gid]


def _user_namespace(uids: tuple[int, int], gids: tuple[int, int]) -> int:
    parent = os.pidfd_open(os.getpid())
    try:
        pid, pidfd = process.clone(process.NAMESPACES["user"])
        if pid == 0:
            try:
                poller = select.poll()
                poller.register(parent)
                poller.poll()  # until killed, or orphaned
            finally:
                os._exit(0)
    finally:
        os.close(parent)
    try:
        process.write_id_maps(pid, uids, gids)
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(pidfd)
