"""Since when an edit on the host is a conflict, for a stage whose overlay was mounted many times.

Each mount shows the host's edits so far. So an entry is judged by the start of the mount during
which the sandbox first touched it. epochs.json has that time for each entry, as of the last mount.
"""

from __future__ import annotations

import os
import time

from nsbox import state
from nsbox.workspace import stages
from nsbox.workspace.folder import Folder, ancestors, is_dir, join
from nsbox.workspace.store import ChangeSet

FILE = "epochs.json"


class Epochs:
    def __init__(self, changes: ChangeSet) -> None:
        try:
            stored = state.load(os.path.join(changes.folder, FILE))
        except FileNotFoundError:
            stored = {"latest": changes.since, "covering": {}, "merged": {}}
        self.latest: int = stored["latest"]
        self.covering: dict[str, int] = stored["covering"]  # those that hide all below them
        self.merged: dict[str, int] = stored["merged"]  # folders that also show the host's entries

    def of_entry(self, path: str) -> int:
        covers = (path, *ancestors(path)) if self.covering else ()
        return min(
            (self.covering[each] for each in covers if each in self.covering), default=self.latest
        )

    def of_folder(self, path: str) -> int:
        return min(self.of_entry(path), self.merged.get(path, self.latest))


def advance(changes: ChangeSet) -> int:
    """Between two mounts. Returns the new one's start."""
    before, covering, merged, pending = Epochs(changes), {}, {}, [""]
    with Folder(changes.files) as stage:
        while pending:
            folder = pending.pop()
            merged[folder] = before.of_folder(folder)
            for name, info in stage.entries(folder).items():
                path = join(folder, name)
                if is_dir(info) and not stages.is_opaque(changes, stage, path):
                    pending.append(path)
                else:
                    covering[path] = before.of_entry(path)
    # A folder that has been removed since no longer shows which of its entries were touched first.
    covering |= {
        path: since
        for path, since in before.covering.items()
        if any(above in covering for above in ancestors(path))
    }
    record = {"latest": (now := time.time_ns()), "covering": covering, "merged": merged}
    state.save(os.path.join(changes.folder, FILE), record)
    return now
