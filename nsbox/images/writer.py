"""Writing the entries of an untrusted source into a folder, layer upon layer.

Links are followed as they would be in a sandbox with that root, and what they lead to is opened
through the confined resolver. Nothing here takes a path on trust.
"""

from __future__ import annotations

import errno
import os
import stat
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

from nsbox import text
from nsbox.errors import PolicyError
from nsbox.images.progress import Progress
from nsbox.system.copying import check_room
from nsbox.system.folder_handle import ABSENT, Folder, ancestors, is_dir, join, remove_tree
from nsbox.system.linux.paths import open_beneath
from nsbox.system.paths import Trace, trace

_KEPT = 0o1777
_SET_ID = stat.S_ISUID | stat.S_ISGID
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_ROOM_EVERY = 16 << 20
_PATH_MAX = 4096
# Paths and links' targets are kept in memory, and long ones pack to almost nothing.
_NAMES_EACH, _NAMES_BESIDES = 256, 1 << 20


class Limits(NamedTuple):
    """For all layers together, counting what a later one replaces."""

    size: int | None = 32 << 30
    files: int | None = 1_000_000

    def check(self, size: int, files: int = 0, names: int = 0) -> None:
        if self.size is not None and size > self.size:
            raise PolicyError(f"the image is over {text.size(self.size)}; --max-size raises that")
        if self.files is not None and files > self.files:
            raise PolicyError(f"the image has over {self.files} files; --max-files raises that")
        if self.files is not None and names > self.files * _NAMES_EACH + _NAMES_BESIDES:
            raise PolicyError("the image's paths are too long in all; --max-files raises that")


def normal(name: str) -> str:
    """The name of an entry as a relative path, "" for the top."""
    path = os.path.normpath(name.lstrip("/"))
    if path.partition("/")[0] == ".." or "\0" in path:
        raise OSError(errno.EINVAL, "It leads out of the image")
    return "" if path == "." else path


def resolve(folder: Folder, path: str) -> Trace:
    """Follow links with `folder` as the root. The end need not exist."""

    def read_link(entry: str) -> str | None:
        try:
            return folder.readlink(entry[1:])
        except OSError as error:
            if error.errno in (errno.EINVAL, *ABSENT):
                return None
            raise

    return trace(f"/{path}", read_link)


class Writer:
    def __init__(self, path: str, limits: Limits, progress: Progress) -> None:
        os.mkdir(path)
        os.chmod(path, 0o700)
        self._top, self.limits, self.progress = Folder(path), limits, progress
        self.dropped: Counter[str] = Counter()
        self._size = self._files = self._names = self._read = self._room = 0
        # Folders stay open to their owner until the end, when they get these modes and times.
        self._folders: dict[str, tuple[int, int | None]] = {"": (0o755, None)}
        self._upper: set[str] = set()  # what this layer made, and the folders above
        self._hidden: set[str] = set()  # folders in which nothing of a lower layer is left
        self._left_out: set[str] = set()
        self._last: tuple[str, str, int] | None = None  # a folder: as named, resolved and open

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._forget_last()
        self._top.__exit__()

    def next_layer(self) -> None:
        self._upper.clear()
        self._hidden.clear()

    def count_read(self, size: int) -> None:
        """Of an archive. What does not become a file, such as padding, has the same limit."""
        self._read += size
        self.limits.check(self._read - self._size)

    def folder(self, path: str, mode: int, mtime: int | None) -> None:
        if not path:  # a sandbox's root has nsbox's own mode
            return
        parent, name, path = self._place(path, keep_folder=True)
        with suppress(FileExistsError):
            _make_folder(parent, name)
        self._folders[path] = mode & _KEPT | 0o500, mtime

    def ensure_folder(self, path: str) -> None:
        self._open_folder(path)

    def file(self, path: str, mode: int, mtime: int, size: int, chunks: Iterable[bytes]) -> None:
        self.limits.check(self._size + size)
        parent, name, _ = self._place(path)
        if mode & _SET_ID:
            self.dropped["setuid and setgid bits"] += 1
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with open(fd, "wb") as file:
            for chunk in chunks:
                self._count(len(chunk), 0)
                file.write(chunk)
            file.flush()
            os.fchmod(fd, mode & _KEPT | 0o400)  # or its owner could not verify it
            os.utime(fd, ns=(mtime, mtime))

    def symlink(self, path: str, target: str, mtime: int) -> None:
        self._names += len(target)
        parent, name, _ = self._place(path)
        os.symlink(target, name, dir_fd=parent)
        os.utime(name, ns=(mtime, mtime), dir_fd=parent, follow_symlinks=False)

    def hard_link(self, path: str, target: str) -> None:
        target = self._real(target)
        info = self._top.stat(target)
        if info is None and target in self._left_out:
            self.special(path)
        elif info is None or is_dir(info):
            raise OSError(errno.ENOENT, f"It is a hard link to /{target}, which is no file")
        elif self._real(path) == target:
            self._count(0, 1)
        else:
            parent, name, _ = self._place(path)
            with self._top.parent(target) as (folder, old):
                os.link(old, name, src_dir_fd=folder, dst_dir_fd=parent, follow_symlinks=False)

    def special(self, path: str) -> None:
        """A FIFO or a socket would join all sandboxes of the image, read-only or not."""
        self._left_out.add(self._place(path)[2])
        self.dropped["devices, FIFOs and sockets"] += 1

    def whiteout(self, path: str) -> bool:
        """Obey `path` if it is one. It hides only what lower layers made, wherever it stands."""
        above, _, name = path.rpartition("/")
        if f"/{_WHITEOUT}" not in f"/{path}":
            return False
        self._count(0, 1)
        if f"/{_WHITEOUT}" in f"/{above}":  # aufs's own bookkeeping
            return True
        victim = name.removeprefix(_WHITEOUT)
        if victim in ("", ".", ".."):
            raise OSError(errno.EINVAL, "It is a whiteout without a name")
        way = resolve(self._top, above)
        # Below a link that this layer made, it is about the folder that the link replaced.
        if not any(link[1:] in self._upper for link in way.links):
            above = way.real[1:]
            if is_dir(self._top.stat(above)):
                self._hide(self._lower_in(above) if name == _OPAQUE else [join(above, victim)])
        return True

    def finish(self) -> None:
        for path in sorted(self._folders, reverse=True):
            if is_dir(self._top.stat(path)):
                mode, mtime = self._folders[path]
                with self._top.dir(path) as fd:
                    os.fchmod(fd, mode)
                    if mtime is not None:
                        os.utime(fd, ns=(mtime, mtime))

    def _count(self, size: int, files: int) -> None:
        self._size, self._files = self._size + size, self._files + files
        self.limits.check(self._size, self._files, self._names)
        self._room -= size + 4096 * files
        if self._room < -_ROOM_EVERY:
            check_room(self._top.fd, _ROOM_EVERY)
            self._room = 0
        self.progress.advance(size, files)

    def _count_entry(self, path: str) -> None:
        if (length := len(os.fsencode(path))) >= _PATH_MAX:  # it could be made, but never opened
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        self._names += length
        self._count(0, 1)

    def _real(self, path: str) -> str:
        above, _, name = path.rpartition("/")
        return join(resolve(self._top, above).real[1:], name)

    def _lower_in(self, path: str) -> list[str]:
        """The entries to look at: none the second time, or repeats would take quadratic time."""
        if path in self._hidden:
            return []
        self._hidden.add(path)
        with self._top.dir(path) as fd:
            return [join(path, name) for name in os.listdir(fd)]

    def _hide(self, pending: list[str]) -> None:
        self._forget_last()
        while pending:
            info = self._top.stat(path := pending.pop())
            if info and path not in self._upper:
                self._remove(path, info)
            elif is_dir(info):
                pending += self._lower_in(path)

    def _remove(self, path: str, info: os.stat_result) -> None:
        with self._top.parent(path) as (parent, name):
            if is_dir(info):
                os.rename(name, aside := f"{self._top.path}.removed", src_dir_fd=parent)
                remove_tree(aside)
            else:
                os.unlink(name, dir_fd=parent)

    def _place(self, path: str, keep_folder: bool = False) -> tuple[int, str, str]:
        """Make room for an entry. Returns its open parent, its name and its resolved path."""
        if not path:
            raise OSError(errno.ENOTDIR, "The top of an image has to be a folder")
        above, _, name = path.rpartition("/")
        above, parent = self._open_folder(above)
        self._count_entry(path := join(above, name))
        with suppress(FileNotFoundError):
            info = os.lstat(name, dir_fd=parent)
            if not (keep_folder and is_dir(info)):
                self._remove(path, info)
                self._last = "\0", above, parent  # the way to it may have led through that
        self._upper.add(path)
        for folder in ancestors(path):
            if folder in self._upper:
                break
            self._upper.add(folder)
        return parent, name, path

    def _open_folder(self, named: str) -> tuple[str, int]:
        if not self._last or self._last[0] != named:
            self._forget_last()
            try:
                self._last = named, named, self._open_exactly(named)
            except OSError as error:
                if error.errno not in ABSENT:
                    raise
                real = resolve(self._top, named).real[1:]
                self._make_way(real)
                self._last = named, real, self._open_exactly(real)
        return self._last[1:]

    def _open_exactly(self, path: str) -> int:
        return open_beneath(self._top.fd, os.fsencode(path), os.O_PATH | os.O_DIRECTORY)

    def _make_way(self, real: str) -> None:
        for path in reversed([real, *ancestors(real)]):
            if self._top.stat(path) is None:
                self._count_entry(path)
                with self._top.parent(path) as (parent, name):
                    _make_folder(parent, name)
                self._folders[path] = 0o755, None

    def _forget_last(self) -> None:
        if self._last:
            os.close(self._last[2])
        self._last = None


def _make_folder(parent: int, name: str) -> None:
    os.mkdir(name, dir_fd=parent)
    os.chmod(name, 0o700, dir_fd=parent)  # whatever the umask
