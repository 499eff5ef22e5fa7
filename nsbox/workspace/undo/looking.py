"""Reading one folder or entry of a workspace that may be changing. No link is followed."""

from __future__ import annotations

import errno
import os
import stat
import time
from contextlib import suppress
from typing import NamedTuple

from nsbox.system import copying
from nsbox.system.folder_handle import ABSENT
from nsbox.system.linux.paths import READ_SAFELY, birth_time, open_beneath
from nsbox.workspace.undo.entries import LARGEST, Entry, identity, join
from nsbox.workspace.undo.objects import Objects, room_for

RECENT = -1  # in place of a ctime that a further change might not have moved
REPOSITORY, GIT_FOLDER, CACHE = 1, 2, 4

_LIST = os.O_RDONLY | os.O_DIRECTORY
_TICK = 20_000_000  # twice the longest of the kernel's
_COARSE, _COARSE_TICK = 10_000_000, 2_000_000_000  # of file systems that keep no nanoseconds


class Listing(NamedTuple):
    """Of one folder. Every change to an entry moves its ctime, which no program can set."""

    inode: int
    born: int
    ctime: int
    files: bytes  # the names of all but folders, between slashes
    folders: bytes
    signs: int  # of what kind of folder it is
    ctimes: list[int]  # of the files, unless only the names were wanted
    privileged: list[bytes]
    weight: int  # the room that its files take in a snapshot


def names(joined: bytes) -> list[bytes]:
    return joined.split(b"/") if joined else []


def look(top: int, path: bytes, old: Listing | None, thorough: bool) -> Listing:
    """Returns `old` itself if nothing has changed. Only a `thorough` look covers the files."""
    if old and not thorough:
        info = os.lstat(path or b".", dir_fd=top)  # should this pass a link, the inode tells
        if info.st_ctime_ns == old.ctime and info.st_ino == old.inode:
            return old
    now, fd = time.time_ns(), open_beneath(top, path, _LIST)
    try:
        info = os.fstat(fd)
        if old is None or info.st_ctime_ns != old.ctime or info.st_ino != old.inode:
            old = _list(fd, info, now)
        if not thorough:
            return old
        files, lstat = names(old.files), os.lstat
        try:
            if [lstat(name, dir_fd=fd).st_ctime_ns for name in files] == old.ctimes:
                return old
        except FileNotFoundError:
            pass
        return _with_files(fd, old, now)
    finally:
        os.close(fd)


def _settled(ctime: int, now: int) -> int:
    return ctime if ctime < now - (_TICK if ctime % _COARSE else _COARSE_TICK) else RECENT


def _list(fd: int, info: os.stat_result, now: int) -> Listing:
    files: list[bytes] = []
    folders: list[bytes] = []
    with os.scandir(fd) as found:
        for each in found:
            kind = folders if each.is_dir(follow_symlinks=False) else files
            kind.append(os.fsencode(each.name))
    joined = b"/".join(sorted(files)), b"/".join(sorted(folders))
    ctime, signs = _settled(info.st_ctime_ns, now), _signs(set(files), set(folders))
    return Listing(info.st_ino, birth_time(fd), ctime, *joined, signs, [], [], 0)


def _signs(files: set[bytes], folders: set[bytes]) -> int:
    signs = REPOSITORY if any(name.lower() in (b".git", b"head") for name in files | folders) else 0
    if b"HEAD" in files and {b"objects", b"refs"} <= folders:
        signs |= GIT_FOLDER
    if b"CACHEDIR.TAG" in files or (b"pyvenv.cfg" in files and b"bin" in folders):
        signs |= CACHE
    return signs


def _with_files(fd: int, listing: Listing, now: int) -> Listing:
    ctimes, privileged, weight = [], [], 0
    for name in names(listing.files):
        try:
            info = os.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            ctimes.append(RECENT)
            continue
        ctimes.append(_settled(info.st_ctime_ns, now))
        if stat.S_ISREG(mode := info.st_mode):
            if mode & (stat.S_ISUID | stat.S_ISGID) or (mode & 0o111 and _is_capable(fd, name)):
                privileged.append(name)
            if (size := _data_in(info)) <= LARGEST:
                weight += room_for(size) // (info.st_nlink or 1)
    return listing._replace(ctimes=ctimes, privileged=privileged, weight=weight)


def _is_capable(fd: int, name: bytes) -> bool:
    with suppress(OSError):
        path = join(b"/proc/self/fd/%d" % fd, name)
        os.getxattr(path, "security.capability", follow_symlinks=False)
        return True
    return False


def _data_in(info: os.stat_result) -> int:
    return min(info.st_size, info.st_blocks * 512)


class Saver:
    def __init__(self, top: int, objects: Objects) -> None:
        self._top, self.objects = top, objects
        self._linked: dict[tuple[int, ...], Entry] = {}  # so that many names cost one reading

    def entry(self, path: bytes, largest: int) -> Entry | None:
        """With a file's content saved. None if it is gone, or a socket."""
        try:
            fd = open_beneath(self._top, path, os.O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise
        try:
            info = os.fstat(fd)
            if stat.S_ISSOCK(info.st_mode):
                return None
            if stat.S_ISLNK(info.st_mode):
                return _plain(info)._replace(content=os.readlink(b"", dir_fd=fd))
            if stat.S_ISFIFO(info.st_mode):
                return _plain(info)
            if not copying.can_copy(info):
                return _skipped(fd, info, "device")
            if stat.S_ISREG(info.st_mode) and (size := _data_in(info)) > largest:
                return _skipped(fd, info, "large" if size > LARGEST else "room")
            key = info.st_dev, info.st_ino, info.st_ctime_ns
            entry = self._linked.get(key) or self._read(fd, info)
            if entry.inode:
                self._linked[key] = entry
            return entry
        finally:
            os.close(fd)

    def _read(self, handle: int, info: os.stat_result) -> Entry:
        fd = os.open(f"/proc/self/fd/{handle}", READ_SAFELY)
        try:
            found = sorted(copying.attributes(fd).items())
            entry = _plain(info)._replace(attributes=tuple((os.fsencode(k), v) for k, v in found))
            if stat.S_ISDIR(info.st_mode):
                return entry
            content, size = self.objects.put_file(fd, info.st_size, LARGEST)
            inode = info.st_ino if info.st_nlink > 1 else 0
            return entry._replace(content=content, size=size, inode=inode)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            return _skipped(fd, info, "large")
        finally:
            os.close(fd)

    def skip(self, path: bytes, why: str) -> Entry | None:
        try:
            fd = open_beneath(self._top, path, os.O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            return None if error.errno in ABSENT else Entry(stat.S_IFREG, skipped=why)
        try:
            return _skipped(fd, os.fstat(fd), why)
        finally:
            os.close(fd)


def _plain(info: os.stat_result) -> Entry:
    dropped = stat.S_ISUID | (0 if stat.S_ISDIR(info.st_mode) else stat.S_ISGID)
    return Entry(info.st_mode & ~dropped, info.st_uid, info.st_gid, info.st_mtime_ns)


def _skipped(fd: int, info: os.stat_result, why: str) -> Entry:
    which = identity(info.st_ino, birth_time(fd))
    return _plain(info)._replace(size=info.st_size, content=which, skipped=why)
