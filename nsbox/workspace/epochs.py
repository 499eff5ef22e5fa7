"""What the sandbox saw of the host, for a stage whose overlay may have been mounted many times.

Each mount shows the host's edits so far. So an entry is judged by the start of the mount during
which the sandbox first touched it, and by that mount's `listing`. epochs.json has both for each
entry that had been touched before the last mount.
"""

from __future__ import annotations

import os
import time

from nsbox.system import state
from nsbox.system.folder_handle import Folder, ancestors, is_dir, join
from nsbox.system.properties import cached_property
from nsbox.workspace import listing
from nsbox.workspace.listing import Listed, Listing
from nsbox.workspace.store import ChangeSet

FILE = "epochs.json"
ABSENT = 0  # in place of an inode


class Epochs:
    def __init__(self, changes: ChangeSet) -> None:
        try:
            stored = state.load(os.path.join(changes.folder, FILE))
        except FileNotFoundError:
            stored = {"latest": changes.since, "covering": {}, "merged": {}}
        self._changes = changes
        self.latest: int = stored["latest"]
        self.covering: dict[str, int] = stored["covering"]  # those that hide all below them
        self.merged: dict[str, int] = stored["merged"]  # folders that also show the host's entries
        # What earlier listings said about those: see `holder` and `folder`.
        self._holders: dict[str, int | None] = stored.get("holders", {})
        self._folders: dict[str, list[int] | None] = stored.get("folders", {})
        self.covered = listing.from_data(stored.get("covered", [[]]))
        self._names: dict[str, set[str]] = {}

    def of_entry(self, path: str) -> int:
        covers = (path, *ancestors(path)) if self.covering else ()
        return min(
            (self.covering[each] for each in covers if each in self.covering), default=self.latest
        )

    def of_folder(self, path: str) -> int:
        return min(self.of_entry(path), self.merged.get(path, self.latest))

    @cached_property
    def listing(self) -> Listing | None:
        """None for a stage of nsbox 0.1.0, or one that was meant to be discarded."""
        return listing.load(self._changes)

    def listed(self, folder: str) -> Listed | None:
        if self.covering and any(each in self.covering for each in (folder, *ancestors(folder))):
            return self.covered.get(folder)
        return (self.listing or {}).get(folder)

    def holder(self, path: str) -> int | None:
        """The inode of the folder that held this entry, or ABSENT. None if that is not known."""
        if path in self._holders or self.listing is None:
            return self._holders.get(path)
        parent, _, name = path.rpartition("/")
        if (listed := self.listed(parent)) is None:
            nearest = next(filter(None, map(self.listed, ancestors(parent))), None)
            return ABSENT if nearest and nearest.names is not None else None
        if listed.names is None:
            return None
        if parent not in self._names:
            self._names[parent] = set(listing.split(listed.names))
        return listed.inode if name in self._names[parent] else ABSENT

    def folder(self, path: str) -> list[int] | None:
        """The inode and the mode of the folder that was there, if one is known."""
        if path in self._folders:
            return self._folders[path]
        listed = self.listed(path)
        return [listed.inode, listed.mode] if listed and listed.inode else None


def advance(changes: ChangeSet) -> int:
    """Between two mounts, before the next listing is taken. Returns the new one's start."""
    before, covering, merged, pending = Epochs(changes), {}, {}, [""]
    with Folder(changes.files) as stage:
        while pending:
            folder = pending.pop()
            merged[folder] = before.of_folder(folder)
            for name, info in stage.entries(folder).items():
                path = join(folder, name)
                if is_dir(info) and not is_opaque(changes, stage, path):
                    pending.append(path)
                else:
                    covering[path] = before.of_entry(path)
    # A folder that has been removed since no longer shows which of its entries were touched first.
    covering |= {
        path: since
        for path, since in before.covering.items()
        if any(above in covering for above in ancestors(path))
    }
    covered, pending = {}, list(covering)
    while pending:
        if (path := pending.pop()) not in covered and (listed := before.listed(path)):
            covered[path] = listed
            pending += [join(path, name) for name in listing.split(listed.folders)]
    record = {
        "latest": (now := time.time_ns()),
        "covering": covering,
        "merged": merged,
        "holders": {path: before.holder(path) for path in (*covering, *merged) if path},
        "folders": {path: before.folder(path) for path in merged},
        "covered": listing.as_data(covered),
    }
    state.save(os.path.join(changes.folder, FILE), record)
    return now


def is_opaque(changes: ChangeSet, stage: Folder, path: str) -> bool:
    namespace = "trusted" if changes.sandbox_user else "user"
    return stage.attribute(path, f"{namespace}.overlay.opaque") == b"y"
