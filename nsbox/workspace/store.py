"""Sets of changes in the state folder, each in changes/RUN_ID.

record.json     the fields of ChangeSet, with the journal once there is one
withheld        an empty file, so that a run need not read the records of such sets
files/          the overlay's upper layer, or the copy
copied.json     for a copy: the inode of each entry as it was made, and of its original
epochs.json     for an overlay that was mounted again: see `epochs`
origins.json    for a checkpoint: see `snapshots`
listing.json    for an overlay: see `listing`
lower/, owned/  for root's overlay: see `owners`
git.json        see `gitstart`
commits/        see `gitexport`
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nsbox.errors import SetupError
from nsbox.system import state
from nsbox.system.folder_handle import Folder, ancestors, remove_tree
from nsbox.workspace import syncing

_NAME = re.compile(r"[0-9a-f]{16}")
_READ_WHEN_APPLYING = "epochs.json", "git.json"
CONFLICT = "it was changed outside the sandbox meanwhile"

# running: no journal yet. applying: the journal is to be carried out by whoever comes next.
# withheld: only `nsbox changes` touches it.
Phase = Literal["running", "applying", "withheld"]


class Step(NamedTuple):
    action: Literal["unlink", "rmdir", "mkdir", "put", "finish"]
    path: str
    kind: str | None = None  # the change that it is reported as
    expected: list[int] | None = None  # the `signature` of the host's entry, if there was one
    hold: str | None = None  # why it is not applied
    mode: int | None = None  # these two are for finishing a folder
    mtime: int | None = None

    def held(self, why: str | None) -> Step:
        """Most steps stay as they are, and making a new one for each would take long."""
        return self if why == self.hold else self._replace(hold=why)


def signature(info: os.stat_result | None) -> list[int] | None:
    """Not the ctime, which changes when a step removes another name of the same file."""
    return None if info is None else [info.st_ino, info.st_size, info.st_mtime_ns, info.st_mode]


@dataclass
class ChangeSet:
    folder: str
    id: str
    workspace: str
    workspace_identity: list[int]
    created: str
    protected: list[str]
    import_folders: list[str]  # those within it that are on the caller's sys.path
    discard: bool
    token: str  # names its temporary file in the workspace
    sandbox_user: list[int] | None = None  # for root: who owns the stage's files, and
    owner: list[int] | None = None  # whose they will be
    overlay: bool = True
    since: int = 0  # host entries with a later ctime were changed during the run
    copied: int = 0  # entries of the copy with a later ctime were changed by the command
    git_index: str | None = None  # its digest at the start, if the command touched it
    phase: Phase = "running"
    reason: str | None = None
    steps: list[Step] | None = None
    notes: list[str] = field(default_factory=list)
    sync: bool = True  # whether it and what it applies are to survive a power cut
    boot: str | None = None  # while the stage may not be on the disk: the boot that wrote it
    most_room: int | None = None  # the journal needs no more bytes than this

    @property
    def files(self) -> str:
        return os.path.join(self.folder, "files")

    def as_data(self) -> dict[str, Any]:
        steps = None if self.steps is None else [list(step) for step in self.steps]
        return {**vars(self), "steps": steps}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> ChangeSet:
        steps = None if data["steps"] is None else [Step(*step) for step in data["steps"]]
        return cls(**{**data, "steps": steps})

    def save(self) -> None:
        """A journal reaches the disk only after the files that it needs."""
        sync = self.sync and self.phase != "running" and self.steps is not None
        if sync and self.boot:
            self._sync_stage()
        record = self.as_data()
        del record["folder"]  # so that the state folder can be moved
        marker = os.path.join(self.folder, "withheld")
        with suppress(FileNotFoundError):
            os.unlink(marker)
        state.save(os.path.join(self.folder, "record.json"), record, sync)
        if self.phase == "withheld":
            state.write(marker, b"")

    def _sync_stage(self) -> None:
        paths = {step.path for step in self.steps or () if step.action in ("put", "mkdir")}
        one_by_one = len(paths) <= syncing.FEW
        if one_by_one:
            paths |= {above for path in paths for above in ancestors(path)}
        with Folder(self.files) as stage:
            syncing.entries(stage, paths, one_by_one)
        with Folder(self.folder) as own:
            syncing.entries(own, list(filter(own.stat, _READ_WHEN_APPLYING)), one_by_one=True)
        syncing.folder(os.path.dirname(self.folder))
        self.boot = None

    def drop(self) -> None:
        # The record goes first: a folder without one is rubbish, however much of it is left.
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self.folder, "record.json"))
            if self.sync and self.phase == "applying":  # or a power cut would have it done again
                syncing.folder(self.folder)
        remove_tree(self.folder)


def folders(top: str, withheld_too: bool) -> list[str]:
    found = [os.path.join(top, name) for name in os.listdir(top) if _NAME.fullmatch(name)]
    return [path for path in found if withheld_too or not os.path.exists(f"{path}/withheld")]


def id_of(folder: str) -> str:
    return folder[-16:]


def load(folder: str) -> ChangeSet | None:
    try:
        return ChangeSet.from_data(
            {**state.load(os.path.join(folder, "record.json")), "folder": folder}
        )
    except FileNotFoundError:
        return None
    except (KeyError, TypeError) as error:
        raise SetupError(f"{folder}/record.json is damaged: {error!r}") from None
