"""Getting files and names onto the disk, so that a power cut cannot take them back.

A few are synced one by one, which waits for no other program's data. For many, one sync of their
file system is far quicker than a flush of the disk for each.
"""

from __future__ import annotations

import ctypes
import os
import stat
from collections.abc import Collection, Iterable, Iterator

from nsbox.system.folder_handle import ABSENT, Folder, is_dir
from nsbox.system.linux import kernelfs
from nsbox.system.linux.paths import READ_SAFELY
from nsbox.system.state import sync_file

FEW = 64
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE

# Not `linux.calls`, which keeps the GIL and so would stop the caller's other threads.
_libc = ctypes.CDLL(None, use_errno=True)


def boot() -> str:
    """Differs after a restart."""
    return kernelfs.read_optional("/proc/sys/kernel/random/boot_id") or "unknown"


def open_files(fds: Collection[int], one_by_one: bool) -> None:
    if one_by_one:
        for fd in fds:
            _start_writing(fd)
        for fd in fds:
            sync_file(fd)
    else:
        for fd in {os.fstat(fd).st_dev: fd for fd in fds}.values():
            _file_system(fd)


def entries(top: Folder, paths: Collection[str], one_by_one: bool) -> None:
    """What is at these paths, or that nothing is."""
    parents = {path.rpartition("/")[0] for path in paths}
    if one_by_one:
        try:
            for action in _start_writing, sync_file:
                for fd in _opened(top, sorted(parents.union(paths), reverse=True)):
                    action(fd)
            return
        except PermissionError:
            pass
    found = {info.st_dev: path for path in parents if (info := _folder(top, path))}
    found[os.fstat(top.fd).st_dev] = ""
    try:
        for fd in _opened(top, found.values()):
            _file_system(fd)
    except PermissionError:
        os.sync()


def folder(path: str) -> None:
    with Folder(path) as top, top.dir("") as fd:
        sync_file(fd)


def _folder(top: Folder, path: str) -> os.stat_result | None:
    try:
        return info if is_dir(info := top.stat(path)) else None
    except PermissionError:  # below a closed folder, which is taken to be no mount point
        return None


def _opened(top: Folder, paths: Iterable[str]) -> Iterator[int]:
    """A link or a FIFO has no data, and reaches the disk with its folder."""
    for path in paths:
        info = top.stat(path)
        if info and (is_dir(info) or stat.S_ISREG(info.st_mode)):
            try:
                with top.dir(path, READ_SAFELY) as fd:
                    yield fd
            except OSError as error:
                if error.errno not in ABSENT:
                    raise


def _start_writing(fd: int) -> None:
    """So that the syncs that follow share one commit of the file system's journal."""
    _libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)


def _file_system(fd: int) -> None:
    if _libc.syncfs(fd):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
