"""Copying, comparing and opening up whole trees that a sandbox may have shaped."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from nsbox.system.folder_handle import is_dir, join
from nsbox.workspace.live_git.side import Side, write_all

_CHUNK = 1 << 20


def entries(side: Side, top: str) -> Iterator[tuple[str, os.stat_result]]:
    """It and all below it, each by its path from `top` on."""
    if info := side.stat(top):
        yield "", info
    for path, _ in side.walk(top) if is_dir(info) else ():
        if below := side.stat(path):
            yield path[len(top) :].lstrip("/"), below


def _at(top: str, path: str) -> str:
    return join(top, path) if path else top


def copy(source: Side, top: str, target: Side, to: str) -> None:
    """Files keep their times, and lose any setuid or setgid bit."""
    for path, info in entries(source, top):
        old, new = _at(top, path), _at(to, path)
        if stat.S_ISDIR(info.st_mode):
            target.make_folder(new)
        elif stat.S_ISLNK(info.st_mode):
            target.symlink(new, source.readlink(old))
        elif stat.S_ISREG(info.st_mode):
            target.put(new, b"")
            with source.open(old) as file, target.dir(new, os.O_WRONLY | os.O_NONBLOCK) as fd:
                while chunk := file.read(_CHUNK):
                    if chunk.count(0) == len(chunk):  # a sparse file must not fill the disk
                        os.lseek(fd, len(chunk), os.SEEK_CUR)
                    else:
                        write_all(fd, chunk)
                os.ftruncate(fd, file.tell())
                os.fchmod(fd, info.st_mode & 0o777)
                os.utime(fd, ns=(info.st_atime_ns, info.st_mtime_ns))


def are_equal(one: Side, top: str, other: Side, other_top: str) -> bool:
    def listed(side: Side, path: str) -> dict[str, tuple[int, int]]:
        return {
            name: (0, 0) if is_dir(info) else (info.st_mode & ~0o7677, info.st_size)
            for name, info in entries(side, path)
        }

    def content(side: Side, path: str, mode: int) -> object:
        return side.readlink(path) if stat.S_ISLNK(mode) else side.get(path)

    return (found := listed(one, top)) == listed(other, other_top) and all(
        content(one, _at(top, name), mode) == content(other, _at(other_top, name), mode)
        for name, (mode, _) in found.items()
    )


def unlock(side: Side, path: str) -> None:
    """A command can close its files to the caller, as they have one owner."""
    info = side.stat(path)
    wanted = stat.S_IRWXU if is_dir(info) else stat.S_IRUSR
    if info and info.st_uid == os.geteuid() and ~info.st_mode & wanted:
        with side.dir(path, os.O_PATH) as fd:
            os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(info.st_mode) | wanted)


def unlock_way(side: Side, path: str) -> None:
    """It and the folders above it."""
    if os.geteuid() and os.fstat(side.fd).st_mode & stat.S_IRWXU != stat.S_IRWXU:
        info = os.fstat(side.fd)
        if info.st_uid == os.geteuid():
            os.chmod(f"/proc/self/fd/{side.fd}", stat.S_IMODE(info.st_mode) | stat.S_IRWXU)
    parts = path.split("/") if path else []
    for depth in range(len(parts)):
        unlock(side, "/".join(parts[: depth + 1]))


def unlock_all(side: Side, top: str) -> None:
    unlock_way(side, top)
    for path, _ in side.walk(top):
        unlock(side, path)
