"""Saving a stage as it is, and returning it to that. It must not be mounted for a return.

A snapshot is a whole stage, so it can be withheld and applied like any other. It shares the files
that have not changed with the snapshot before it, by hard links, but none with the live stage.
Its origins.json has the inode and ctime of each live entry that it is equal to.
"""

from __future__ import annotations

import dataclasses
import os
import stat
import time
from contextlib import suppress

from nsbox.system import copying, state
from nsbox.system.folder_handle import Folder, is_dir, join, remove_tree
from nsbox.system.linux import clock
from nsbox.workspace import epochs, listing, scan, stages, unified_diff
from nsbox.workspace.store import ChangeSet

Entries = dict[str, os.stat_result]
_COPIED = "copied.json"
_MOST_LINKS = 32000  # as on ext3, which allows the fewest


def take(live: ChangeSet, folder: str, previous: str | None) -> None:
    remove_tree(files := os.path.join(folder, "files"))
    state.make_private(files)
    known = _origins(previous) if previous else {}
    with (
        Folder(live.files) as source,
        Folder(files) as target,
        Folder(os.path.join(previous or folder, "files")) as earlier,
    ):
        entries, mirror = _walk(source), _Mirror(source, target, live)
        for path, info in entries.items():
            mirror.make(path, info, earlier if known.get(path) == _origin(info) else None)
        for path in reversed(entries):
            mirror.finish(path, entries[path])
    _share(live, live.folder, folder)
    _save_origins(folder, entries)


def restore(live: ChangeSet, folder: str) -> None:
    known = _origins(folder)
    with Folder(os.path.join(folder, "files")) as source, Folder(live.files) as target:
        saved, present, mirror = _walk(source), _walk(target), _Mirror(source, target, live)
        stale = {path for path, info in present.items() if known.get(path) != _origin(info)}
        for path, info in reversed(list(present.items())):
            if path in stale and not (is_dir(info) and is_dir(saved.get(path))):
                with target.parent(path) as (parent, name):
                    (os.rmdir if is_dir(info) else os.unlink)(name, dir_fd=parent)
                del present[path]
        mirror.first_names = {saved[path].st_ino: path for path in present}
        for path in (path for path in saved if path not in present):
            mirror.make(path, saved[path], None)
            stale.add(path)
        for path in sorted(stale | {path.rpartition("/")[0] for path in stale}, reverse=True):
            if path in saved:
                mirror.finish(path, saved[path])
        restored = _walk(target)
    if not live.overlay:
        _note_originals(live, folder, known, restored)
    _share(live, folder, live.folder)
    _save_origins(folder, restored)


def _share(live: ChangeSet, source: str, target: str) -> None:
    """These files are only ever replaced, never written to."""
    for name in (epochs.FILE, listing.FILE) if live.overlay else (_COPIED,):
        with suppress(FileNotFoundError):
            os.unlink(f"{target}/{name}")
        with suppress(FileNotFoundError):
            os.link(f"{source}/{name}", f"{target}/{name}")


def _note_originals(
    live: ChangeSet, folder: str, known: dict[str, list[int]], restored: Entries
) -> None:
    """What was untouched at the checkpoint is so again, although it may be another inode."""
    inodes = (copied := state.load(f"{folder}/{_COPIED}"))["inodes"]
    for path, (inode, ctime) in known.items():
        if path in restored and stages.is_as_copied(inodes.get(path), inode, ctime, live):
            inodes[path] = [restored[path].st_ino, inodes[path][1], restored[path].st_ctime_ns]
    state.save(f"{folder}/{_COPIED}", copied)


def preview(
    live: ChangeSet, previous: str | None, lines: bool
) -> tuple[list[list[str]], list[str]]:
    """The path and kind of each change in a mounted stage, and maybe a unified diff."""
    copy, scratch = dataclasses.replace(live, notes=[]), os.path.join(live.folder, "preview")
    try:
        if stages.scan_would_write(live):
            state.make_private(scratch)
            take(live, scratch, previous)
            copy.folder = scratch
        scan.journal(copy)
        found = [[step.path or ".", step.kind] for step in copy.steps or () if step.kind]
        return found, unified_diff.diff(copy) if lines else []
    finally:
        remove_tree(scratch)


def _walk(top: Folder) -> Entries:
    """Parents first."""
    found, pending = {"": os.fstat(top.fd)}, [""]
    while pending:
        for name, info in top.entries(folder := pending.pop()).items():
            found[path := join(folder, name)] = info
            pending += [path] if is_dir(info) else []
    return found


def _origin(info: os.stat_result) -> list[int]:
    return [info.st_ino, info.st_ctime_ns]


def _origins(folder: str) -> dict[str, list[int]]:
    origins: dict[str, list[int]] = state.load(f"{folder}/origins.json")["entries"]
    return origins


def _save_origins(folder: str, entries: Entries) -> None:
    # A socket is not saved, so it never counts as unchanged.
    kept = {p: _origin(info) for p, info in entries.items() if not stat.S_ISSOCK(info.st_mode)}
    state.save(f"{folder}/origins.json", {"entries": kept})
    clock.await_passing(time.time_ns())


class _Mirror:
    """Exact copies, with an overlay's whiteouts and attributes."""

    def __init__(self, source: Folder, target: Folder, live: ChangeSet) -> None:
        self._source, self._target = source, target
        self._owners = copying.Owners() if live.sandbox_user else None
        self.first_names: dict[int, str] = {}
        self._written = 0

    def make(self, path: str, info: os.stat_result, equal: Folder | None) -> None:
        """`equal` has the same entry at that path."""
        if not path:
            return
        with self._target.parent(path) as (folder, name):
            if stat.S_ISCHR(info.st_mode) and not info.st_rdev:
                os.mknod(name, stat.S_IFCHR, dir_fd=folder)
            elif is_dir(info):
                os.mkdir(name, 0o700, dir_fd=folder)
            elif (first := self.first_names.setdefault(info.st_ino, path)) != path:
                self._target.link(first, folder, name)
            elif equal and _has_room_for_links(equal, path, info):
                equal.link(path, folder, name)
            elif copying.can_copy(info):
                needed = copying.room_for(self._source, path, info)
                copying.check_room(folder, needed, self._written)
                self._written += needed
                copying.create((folder, name), self._source, path, info, self._owners)
                if stat.S_ISREG(info.st_mode):
                    with self._source.open(path) as old, self._target.open(path) as new:
                        _copy_attributes(old.fileno(), new.fileno())

    def finish(self, path: str, info: os.stat_result) -> None:
        if is_dir(info):
            with self._source.dir(path) as old, self._target.dir(path) as new:
                _copy_attributes(old, new)
                if self._owners or os.fstat(new).st_gid != info.st_gid:
                    os.fchown(new, info.st_uid, info.st_gid)
                os.fchmod(new, stat.S_IMODE(info.st_mode))
                os.utime(new, ns=(info.st_atime_ns, info.st_mtime_ns))


def _has_room_for_links(earlier: Folder, path: str, info: os.stat_result) -> bool:
    """Each snapshot adds all of a file's names to the inode that it shares."""
    shared = earlier.stat(path)
    return shared is not None and shared.st_nlink + info.st_nlink <= _MOST_LINKS


def _attributes(fd: int) -> dict[str, bytes]:
    try:
        names = os.listxattr(fd)
    except OSError:  # the file system has none
        return {}
    kept = ("user.", "trusted.overlay.", "system.posix_acl_")
    return {name: os.getxattr(fd, name) for name in names if name.startswith(kept)}


def _copy_attributes(source: int, target: int) -> None:
    wanted, present = _attributes(source), _attributes(target)
    for name in present.keys() - wanted.keys():
        os.removexattr(target, name)
    for name, value in wanted.items() - present.items():
        os.setxattr(target, name, value)
