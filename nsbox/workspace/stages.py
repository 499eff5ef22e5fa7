"""The two kinds of stage: preparing each, and reading back which entries a command touched."""

from __future__ import annotations

import os
import stat
import time
from collections import defaultdict
from typing import NamedTuple

from nsbox import state
from nsbox.linux import clock
from nsbox.workspace import syncing
from nsbox.workspace.copying import MODE, Owners, TreeCopy, can_copy
from nsbox.workspace.folder import Folder, ancestors, is_dir, join, remove_tree
from nsbox.workspace.store import ChangeSet

_OPAQUE, _REDIRECT = "overlay.opaque", "trusted.overlay.redirect"


class Touched(NamedTuple):
    """What a command did in one folder."""

    present: dict[str, os.stat_result]
    deleted: list[str]
    replaced: bool  # whether every entry that is not present is deleted too


def prepare(changes: ChangeSet, left_empty: list[str]) -> tuple[int, int]:
    """Returns the bytes and the entries that the stage starts with."""
    for name in "files", "work", "lower":
        remove_tree(os.path.join(changes.folder, name))
        if changes.overlay or name == "files":
            state.make_private(os.path.join(changes.folder, name))
    if changes.sandbox_user:
        os.chown(changes.files, *changes.sandbox_user)
    changes.boot = syncing.boot()
    changes.since = changes.copied = time.time_ns()
    top = os.stat(changes.workspace)
    if changes.overlay:  # the root of an overlay is that of its upper layer
        os.chmod(changes.files, top.st_mode & (MODE | stat.S_ISGID))
        os.utime(changes.files, ns=(top.st_atime_ns, top.st_mtime_ns))
        return 0, 0
    while clock.of_files() <= changes.since:
        time.sleep(0.001)
    with Folder(changes.workspace) as host, Folder(changes.files) as stage:
        copy = TreeCopy(host, stage, owners(changes, to_host=False))
        copy.copy("", "", top, left_empty)
    state.save(os.path.join(changes.folder, "copied.json"), {"inodes": copy.inodes})
    changes.copied = time.time_ns()
    return copy.size, len(copy.inodes)


def owners(changes: ChangeSet, to_host: bool) -> Owners | None:
    if not (changes.sandbox_user and changes.owner):
        return None
    inside, outside = ((ids[0], ids[1]) for ids in (changes.sandbox_user, changes.owner))
    return Owners(inside, outside) if to_host else Owners(outside, inside)


def is_opaque(changes: ChangeSet, stage: Folder, path: str) -> bool:
    return (
        stage.attribute(path, ("trusted." if changes.sandbox_user else "user.") + _OPAQUE) == b"y"
    )


def scan_would_write(changes: ChangeSet) -> bool:
    """Whether the stage has a renamed folder, which reading it as an `Upper` fills in."""
    pending = [""] if changes.overlay and changes.sandbox_user else []
    with Folder(changes.files) as stage:
        while pending:
            if stage.attribute(path := pending.pop(), _REDIRECT):
                return True
            pending += [join(path, n) for n, info in stage.entries(path).items() if is_dir(info)]
    return False


class Upper:
    """An overlay's upper layer holds just what was touched."""

    def __init__(self, changes: ChangeSet, stage: Folder, host: Folder) -> None:
        self._stage = stage
        self._opaque = ("trusted." if changes.sandbox_user else "user.") + _OPAQUE
        if changes.sandbox_user:
            self._fill_renamed_folders(changes, host)

    def touched(self, path: str) -> Touched:
        entries = self._stage.entries(path)
        deleted = [
            n for n, info in entries.items() if stat.S_ISCHR(info.st_mode) and not info.st_rdev
        ]
        for name in deleted:
            del entries[name]
        return Touched(entries, deleted, self._stage.attribute(path, self._opaque) == b"y")

    def is_original(self, path: str, old: os.stat_result | None) -> bool:
        """Whether `old` is the entry that the run started with. An overlay does not know."""
        return True

    def was_copied_up(self, path: str) -> bool:
        return self._stage.attribute(path, self._opaque.replace("opaque", "origin")) is not None

    def _fill_renamed_folders(self, changes: ChangeSet, host: Folder) -> None:
        """A renamed folder only points at its old place. Copy that in, so the layer is whole."""
        pending: list[tuple[str, str | None, bool]] = [("", "", False)]
        renamed = []
        while pending:
            path, lower, moved = pending.pop()
            renamed += [(path, lower)] if moved and lower is not None else []
            for name in (name for name, info in self._stage.entries(path).items() if is_dir(info)):
                child = join(path, name)
                redirect = os.fsdecode(self._stage.attribute(child, _REDIRECT) or b"")
                below = None if lower is None else join(lower, redirect or name)
                below = redirect[1:] if redirect.startswith("/") else below
                opaque = self._stage.attribute(child, self._opaque) == b"y"
                pending.append((child, None if opaque else below, moved or bool(redirect)))
        # Deepest first, as a folder's own redirect says where its children come from.
        with Folder(changes.folder) as store:
            copy = TreeCopy(host, store, Owners())
            for path, lower in reversed(renamed):
                before, there = self._stage.stat(path), self._stage.entries(path)
                missing = host.entries(lower) if is_dir(host.stat(lower)) else {}
                for name in missing.keys() - there.keys():
                    if can_copy(missing[name]):
                        copy.copy_whole(
                            join(lower, name), join("files", join(path, name)), missing[name]
                        )
                with self._stage.dir(path) as fd:
                    os.setxattr(fd, self._opaque, b"y")
                    if before:
                        os.utime(fd, ns=(before.st_atime_ns, before.st_mtime_ns))


def is_as_copied(entry: list[int] | None, inode: int, ctime: int, changes: ChangeSet) -> bool:
    """`entry` is from copied.json. It has a ctime of its own if a rollback has put it back."""
    return entry is not None and entry[0] == inode and ctime <= max(changes.copied, *entry[2:], 0)


class Copy:
    """In a copy, an entry is untouched if it is still the inode that was made, and as old."""

    def __init__(self, changes: ChangeSet, stage: Folder) -> None:
        self._inodes: dict[str, list[int]] = state.load(
            os.path.join(changes.folder, "copied.json")
        )["inodes"]
        self._present: dict[str, dict[str, os.stat_result]] = defaultdict(dict)
        self._deleted: dict[str, list[str]] = defaultdict(list)
        found, pending = {}, [""]
        while pending:
            for name, info in stage.entries(folder := pending.pop()).items():
                found[path := join(folder, name)] = info
                pending += [path] if is_dir(info) else []
        changed = [
            path
            for path, info in found.items()
            if not is_as_copied(self._inodes.get(path), info.st_ino, info.st_ctime_ns, changes)
        ]
        # Renaming a folder moves one name of a file, and does not touch the file's other names.
        moved = {found[path].st_ino for path in changed if not is_dir(found[path])}
        changed += [
            path for path, info in found.items() if info.st_nlink > 1 and info.st_ino in moved
        ]
        for path in self._inodes.keys() - found.keys():
            folder, _, name = path.rpartition("/")
            self._deleted[folder].append(name)
            changed += [folder] if folder in found else []
        for path in changed:
            for each in path, *ancestors(path):
                folder, _, name = each.rpartition("/")
                if not each or name in self._present[folder]:
                    break
                self._present[folder][name] = found[each]

    def touched(self, path: str) -> Touched:
        return Touched(
            dict(sorted(self._present[path].items())), sorted(self._deleted[path]), False
        )

    def is_original(self, path: str, old: os.stat_result | None) -> bool:
        return self._inodes.get(path, [0, None])[1] == (old.st_ino if old else None)

    def was_copied_up(self, path: str) -> bool:
        return False
