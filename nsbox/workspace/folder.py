"""Access to everything below one folder, by relative path, without following any link."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Self

from nsbox.linux.paths import READ_SAFELY, birth_time, open_beneath, open_exact, open_regular

_LIST = os.O_RDONLY | os.O_DIRECTORY
ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ELOOP


def join(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def ancestors(path: str) -> Iterator[str]:
    """From the parent up to "", the top."""
    while path:
        yield (path := path.rpartition("/")[0])


def is_dir(info: os.stat_result | None) -> bool:
    return info is not None and stat.S_ISDIR(info.st_mode)


def is_roots_secret(info: os.stat_result) -> bool:
    """Whether an entry of root's would give its owner more than a way to change it."""
    if stat.S_ISDIR(info.st_mode):
        public = stat.S_IROTH | stat.S_IXOTH
    elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
        public = stat.S_IROTH
    else:
        public = stat.S_IROTH | stat.S_IWOTH
    return info.st_uid == 0 and info.st_mode & public != public


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = open_exact(os.fsencode(path), os.O_PATH | os.O_DIRECTORY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.fd)

    @contextmanager
    def dir(self, path: str, flags: int = _LIST) -> Iterator[int]:
        fd = open_beneath(self.fd, os.fsencode(path), flags)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextmanager
    def parent(self, path: str) -> Iterator[tuple[int, str]]:
        above, _, name = path.rpartition("/")
        with self.dir(above, os.O_PATH | os.O_DIRECTORY) as fd:
            yield fd, name

    def stat(self, path: str) -> os.stat_result | None:
        """None if it is not there, or can only be reached through a link."""
        try:
            fd = open_beneath(self.fd, os.fsencode(path), os.O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise
        try:
            return os.fstat(fd)
        finally:
            os.close(fd)

    def entries(self, path: str) -> dict[str, os.stat_result]:
        found = {}
        with self.dir(path) as fd:
            for name in sorted(os.listdir(fd)):
                with suppress(FileNotFoundError):
                    found[name] = os.lstat(name, dir_fd=fd)
        return found

    def born(self, path: str) -> int:
        with self.dir(path, os.O_PATH) as fd:
            return birth_time(fd)

    def open(self, path: str) -> BinaryIO:
        """A regular file."""
        return open(open_regular(self.fd, os.fsencode(path)), "rb", buffering=0)

    def read(self, path: str, limit: int) -> bytes:
        with self.open(path) as file:
            return file.read(limit)

    def readlink(self, path: str) -> str:
        with self.parent(path) as (fd, name):
            return os.readlink(name, dir_fd=fd)

    def link(self, path: str, folder: int, name: str) -> None:
        """Give an entry one more name, in any folder."""
        with self.parent(path) as (fd, old_name):
            os.link(old_name, name, src_dir_fd=fd, dst_dir_fd=folder, follow_symlinks=False)

    def attribute(self, path: str, name: str) -> bytes | None:
        """An extended attribute of a folder or a regular file."""
        with self.dir(path, READ_SAFELY) as fd:
            try:
                return os.getxattr(fd, name)
            except OSError as error:
                if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
                    return None
                raise


def identity(path: str) -> list[int]:
    """Tells a folder from a later one of the same name, which may get the same inode."""
    with Folder(path) as folder:
        return [os.fstat(folder.fd).st_ino, folder.born("")]


def remove_tree(path: str) -> None:
    """However deep or closed: each folder is moved up to the top before it is emptied."""
    try:
        top = open_exact(os.fsencode(path), _LIST)
    except FileNotFoundError:
        return
    try:
        while names := os.listdir(top):
            for name in names:
                _remove_entry(top, name)
    finally:
        os.close(top)
    os.rmdir(path)


def _remove_entry(top: int, name: str) -> None:
    if _unlink_or_unlock(top, name):
        return
    inner = open_beneath(top, os.fsencode(name), _LIST)
    try:
        for child in os.listdir(inner):
            if not _unlink_or_unlock(inner, child):
                os.rename(child, os.urandom(8).hex(), src_dir_fd=inner, dst_dir_fd=top)
    finally:
        os.close(inner)
    os.rmdir(name, dir_fd=top)


def _unlink_or_unlock(folder: int, name: str) -> bool:
    try:
        os.unlink(name, dir_fd=folder)
    except IsADirectoryError:
        os.chmod(name, 0o700, dir_fd=folder)
        return False
    return True
