"""The two kinds of stage: preparing each, and reading back which entries a command touched."""

from __future__ import annotations

import os
import stat
import time
from collections import defaultdict
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from nsbox.system import state
from nsbox.system.copying import FOLDER_MODE, Owners, TreeCopy, can_copy
from nsbox.system.folder_handle import Folder, ancestors, is_dir, join, remove_tree
from nsbox.system.linux import clock
from nsbox.workspace import epochs, listing, owners, syncing
from nsbox.workspace.epochs import Epochs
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
        os.chmod(changes.files, top.st_mode & FOLDER_MODE)
        os.utime(changes.files, ns=(top.st_atime_ns, top.st_mtime_ns))
        _survey(changes, left_empty)
        return 0, 0
    while clock.of_files() <= changes.since:
        time.sleep(0.001)
    with Folder(changes.workspace) as host, Folder(changes.files) as stage:
        copy = TreeCopy(host, stage, owners.to_stage(changes))
        copy.is_interruptible = True
        copy.copy("", "", top, left_empty)
    copied = {"inodes": copy.inodes, "folders": copy.folders}
    state.save(os.path.join(changes.folder, "copied.json"), copied)
    changes.copied = time.time_ns()
    return copy.size, len(copy.inodes)


def resume(changes: ChangeSet) -> int:
    """Between two mounts of an overlay. Returns the new one's start."""
    since = epochs.advance(changes)
    _survey(changes, None)
    return since


def _survey(changes: ChangeSet, left_empty: list[str] | None) -> None:
    if changes.sandbox_user:
        owners.lay_out(changes, listing.take(changes, left_empty))
    elif not changes.discard:
        listing.take(changes, left_empty)


def scan_would_write(changes: ChangeSet) -> bool:
    """Whether the stage has a renamed folder, which reading it as an `Upper` fills in."""
    pending = [""] if changes.overlay and changes.sandbox_user else []
    with Folder(changes.files) as stage:
        while pending:
            if stage.attribute(path := pending.pop(), _REDIRECT):
                return True
            pending += [join(path, name) for name in stage.subfolders(path)]
    return False


class Upper:
    """An overlay's upper layer holds just what was touched."""

    def __init__(self, changes: ChangeSet, stage: Folder, host: Folder, seen: Epochs) -> None:
        self._stage, self._host, self._epochs = stage, host, seen
        self._host_entry = cache(host.stat)
        self._last_changes: dict[str, int] = {}
        self.incomplete: set[str] = set()  # renamed folders from which the host has taken entries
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
        """Whether `old` is in the folder where the run found it, or was absent then too.

        Its own ctime tells whether it has been replaced within that folder.
        """
        parent, since = path.rpartition("/")[0], self._epochs.of_folder(path)
        if self._last_change(parent) <= since:  # so most runs never load the listing
            return True
        if (holder := self._epochs.holder(path)) is None:
            return self._seems_original(path, old, since)
        folder = self._host_entry(parent)
        return holder == (folder.st_ino if old and folder else epochs.ABSENT)

    def _last_change(self, folder: str) -> int:
        """The latest ctime of the host's folders, from the top down to this one."""
        if folder not in self._last_changes:
            found = filter(None, map(self._host_entry, (folder, *ancestors(folder))))
            self._last_changes[folder] = max(info.st_ctime_ns for info in found)
        return self._last_changes[folder]

    def _seems_original(self, path: str, old: os.stat_result | None, since: int) -> bool:
        """In a folder that was not listed, only the times of the host's folders can tell."""
        above = [info for info in map(self._host_entry, ancestors(path)) if info]
        if old:  # a rename or a chmod, but no new entry, gives a folder a ctime unlike its mtime
            return not any(
                since < min(each.st_ctime_ns, parent.st_ctime_ns)
                and each.st_ctime_ns != each.st_mtime_ns
                for each, parent in pairwise(above)
            )
        if above[0].st_ctime_ns <= since:
            return True
        return self._epochs.listing is None and not self._was_copied_up(path)

    def _was_copied_up(self, path: str) -> bool:
        new = self._stage.stat(path)
        if not (new and stat.S_ISREG(new.st_mode)):
            return False
        return self._stage.attribute(path, self._opaque.replace("opaque", "origin")) is not None

    def original_folder(self, path: str) -> list[int] | None:
        """Its inode and mode."""
        return self._epochs.folder(path)

    def hid(self, path: str) -> bool:
        """Whether a replaced folder took the place of this entry of the host's."""
        parent, since = path.rpartition("/")[0], self._epochs.of_entry(path)
        if self._last_change(parent) <= since:
            return True
        if (holder := self._epochs.holder(path)) is None:
            return self._host.born(parent) <= since  # or two new folders of one name merge
        return holder != epochs.ABSENT

    def _renamed_folders(self) -> list[tuple[str, str]]:
        """Each with its old place, parents first."""
        pending: list[tuple[str, str | None, bool]] = [("", "", False)]
        renamed = []
        while pending:
            path, lower, moved = pending.pop()
            renamed += [(path, lower)] if moved and lower is not None else []
            for name in self._stage.subfolders(path):
                child = join(path, name)
                redirect = os.fsdecode(self._stage.attribute(child, _REDIRECT) or b"")
                below = None if lower is None else join(lower, redirect or name)
                below = redirect[1:] if redirect.startswith("/") else below
                opaque = self._stage.attribute(child, self._opaque) == b"y"
                pending.append((child, None if opaque else below, moved or bool(redirect)))
        return renamed

    def _fill_renamed_folders(self, changes: ChangeSet, host: Folder) -> None:
        """A renamed folder only points at its old place. Copy that in, so the layer is whole."""
        with self._stage.reusing():
            renamed = self._renamed_folders()
        # Deepest first, as a folder's own redirect says where its children come from.
        with Folder(changes.folder) as store:
            copy = TreeCopy(host, store, Owners())
            for path, lower in reversed(renamed):
                before, there = self._stage.stat(path), self._stage.entries(path)
                missing = host.entries(lower) if is_dir(host.stat(lower)) else {}
                if self._last_change(lower) > self._epochs.of_entry(lower):
                    listed = self._epochs.listed(lower)
                    if (
                        set(listing.split(listed.names if listed else None))
                        - missing.keys()
                        - there.keys()
                    ):
                        self.incomplete.add(path)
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
        copied = state.load(os.path.join(changes.folder, "copied.json"))
        self._inodes: dict[str, list[int]] = copied["inodes"]
        self._folders: dict[str, list[int]] = copied.get("folders", {})
        self.incomplete: set[str] = set()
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

    def original_folder(self, path: str) -> list[int] | None:
        return self._folders.get(path)

    def hid(self, path: str) -> bool:
        return path in self._inodes
