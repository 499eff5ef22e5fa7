"""Building the sandbox's root from a list of operations (see `nsbox.wire.Op`) and entering it."""

from __future__ import annotations

import errno
import os

from nsbox.launcher.steps import step
from nsbox.linux import mounts
from nsbox.linux.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from nsbox.linux.paths import is_folder, open_beneath, open_exact, open_in_root

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nsbox.wire import Op


def open_sources(ops: list[Op], trees: list[int]) -> list[int]:
    """A detached mount for each bind, in order. `trees` are those that the supervisor opened."""
    with step("make the mounts private"):
        mounts.make_all_private()
    given = iter(trees)
    sources = []
    for op in ops:
        if op[0] == "bind":
            _, _, source, flags, opener = op
            with step("open", source):
                tree = next(given) if trees and opener != "init" else mounts.clone_path(source)
                mounts.restrict(tree, flags)
            sources.append(tree)
    return sources


def enter(ops: list[Op], sources: list[int]) -> dict[bytes, int]:
    """Build the root and pivot into it. Returns a descriptor for each writable tmpfs."""
    with step("create the root"):
        builder = _Builder(sources)
    for kind, path, *arguments in ops:
        with step(_STEPS.get(kind, "create"), path):
            getattr(builder, kind)(path, *arguments)
    with step("pivot into the root"):
        mounts.restrict(builder.root, RDONLY, recursive=False)
        builder.close()
        mounts.pivot_into(builder.root)
        os.close(builder.root)
    return builder.scratch


_STEPS = {
    "bind": "mount",
    "tmpfs": "mount",
    "devpts": "mount",
    "proc": "mount a fresh",
    "pin": "protect",
    "freeze": "protect",
    "mask": "hide",
}


class _Builder:
    """One method for each kind of operation."""

    def __init__(self, sources: list[int]) -> None:
        self.sources = iter(sources)
        self.scratch: dict[bytes, int] = {}
        # The stage holds the root and the empty things that masks are made of. It covers the
        # old /proc, which is sure to exist, and leaves with the old root.
        self.stage = mounts.new_filesystem(b"tmpfs", NOSUID | NODEV, {b"mode": b"755"})
        _attach(self.stage, open_exact(b"/proc"))
        os.mkdir("root", 0o755, dir_fd=self.stage)
        os.mkdir("folder", 0o555, dir_fd=self.stage)
        os.mknod("file", 0o444, dir_fd=self.stage)
        target = open_beneath(self.stage, b"root")
        self.root = mounts.clone_tree(target)
        _attach(self.root, target)
        self.own_devices = {os.fstat(self.root).st_dev}

    def close(self) -> None:
        os.close(self.stage)

    def folder(self, path: bytes) -> None:
        os.close(self._mount_point(path, True))

    def file(self, path: bytes, content: bytes) -> None:
        parent, name = self._parent(path)
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent)
        os.write(fd, content)
        os.close(fd)
        os.close(parent)

    def link(self, path: bytes, target: bytes) -> None:
        parent, name = self._parent(path)
        os.symlink(target, name, dir_fd=parent)
        os.close(parent)

    def bind(self, path: bytes, *_: object) -> None:
        self._place(next(self.sources), path)

    def tmpfs(self, path: bytes, flags: int, options: dict[bytes, bytes]) -> None:
        tree = self.scratch[path] = mounts.new_filesystem(b"tmpfs", flags, options)
        self.own_devices.add(os.fstat(tree).st_dev)
        _attach(tree, self._mount_point(path, True))

    def proc(self, path: bytes) -> None:
        self._place(mounts.new_filesystem(b"proc", NOSUID | NODEV | NOEXEC, {}), path)

    def devpts(self, path: bytes) -> None:
        # Terminals come out of one pool for the whole host.
        options = {b"ptmxmode": b"666", b"mode": b"620", b"max": b"256"}
        self._place(mounts.new_filesystem(b"devpts", NOSUID | NOEXEC, options), path)

    def pin(self, path: bytes, flags: int = 0) -> None:
        """A mount point cannot be renamed or removed, so bind the path onto itself."""
        target = open_beneath(self.root, path, os.O_PATH | os.O_NOFOLLOW)
        self._cover(target, target, flags)

    def freeze(self, path: bytes) -> None:
        self.pin(path, RDONLY)

    def mask(self, path: bytes) -> None:
        try:
            target = open_in_root(self.root, path)
        except (FileNotFoundError, NotADirectoryError):
            return
        if os.path.samestat(os.fstat(target), os.fstat(self.root)):
            raise OSError(errno.EINVAL, "It is the root")
        empty = open_beneath(self.stage, b"folder" if is_folder(target) else b"file")
        self._cover(empty, target, RDONLY | NOEXEC)
        os.close(empty)

    def _cover(self, source: int, target: int, flags: int) -> None:
        tree = mounts.clone_tree(source)
        mounts.restrict(tree, flags)
        _attach(tree, target)
        os.close(tree)

    def _place(self, tree: int, path: bytes) -> None:
        folder = is_folder(tree)
        target = self._mount_point(path, folder)
        if is_folder(target) != folder:
            raise OSError(errno.ENOTDIR, "A file and a folder cannot be mounted on each other")
        _attach(tree, target)
        os.close(tree)

    def _mount_point(self, path: bytes, folder: bool) -> int:
        try:
            return open_beneath(self.root, path)
        except FileNotFoundError:
            parent, name = self._parent(path)
        if folder:
            os.mkdir(name, 0o755, dir_fd=parent)
        else:
            os.mknod(name, 0o644, dir_fd=parent)
        target = open_beneath(parent, name)
        os.close(parent)
        return target

    def _parent(self, path: bytes) -> tuple[int, bytes]:
        """The folder in which to create `path`, which must be on a tmpfs of this sandbox."""
        above, _, name = path.rpartition(b"/")
        parent = self._mount_point(above, True)
        if os.fstat(parent).st_dev not in self.own_devices:
            raise OSError(
                errno.ENOENT, "It does not exist, and nsbox creates nothing in your folders"
            )
        return parent, name


def _attach(tree: int, target: int) -> None:
    mounts.attach(tree, target)
    os.close(target)
