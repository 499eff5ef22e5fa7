"""For root: every owner's entries are the sandbox user's in the stage, and their owner's outside.

An id-mapped mount turns just one owner into the sandbox user. So the entries of other owners get
stand-ins, in a layer between the workspace and the overlay's upper one:

lower/      the mount point of the workspace. Its owner is the one to map.
owned/      if there are stand-ins: files/ has them, and work/ is for the kernel
"""

from __future__ import annotations

import errno
import os
import stat
from collections import Counter
from contextlib import suppress
from functools import partial

from nsbox.system import copying, state
from nsbox.system.copying import Owners
from nsbox.system.digest import sha256
from nsbox.system.folder_handle import (
    ABSENT,
    Folder,
    ancestors,
    is_dir,
    is_roots_secret,
    join,
    remove_tree,
)
from nsbox.workspace.listing import Listing, owners_in
from nsbox.workspace.store import ChangeSet, Step

LAYER = "owned"
_DIGEST = "trusted.nsbox.digest"
_WORTH_SWITCHING = 1000
# Small files are copied, since a file without data keeps its size when the host edits the original.
_SMALL, _MOST_COPIED = 64 << 10, 32 << 20

Owner = tuple[int, int]


def to_stage(changes: ChangeSet, mapped: Owner | None = None) -> Owners | None:
    if not (changes.sandbox_user and changes.owner):
        return None
    top = _pair(changes.owner)
    return Owners(mapped or top, _pair(changes.sandbox_user), partial(_is_shared, top[0]))


def _is_shared(top: int, info: os.stat_result) -> bool:
    """Root's private files stay closed in another owner's workspace."""
    return top == 0 or not is_roots_secret(info)


def _pair(ids: list[int]) -> Owner:
    return ids[0], ids[1]


def lay_out(changes: ChangeSet, listing: Listing) -> None:
    """While the overlay is not mounted."""
    assert changes.owner
    mapped, top = _owner_to_map(listing, _pair(changes.owner)), os.path.join(changes.folder, LAYER)
    os.chown(os.path.join(changes.folder, "lower"), *mapped)
    owners = to_stage(changes, mapped)
    assert owners
    with Folder(changes.workspace) as host:
        wanted = _of_other_owners(host, listing, mapped[0], changes.owner[0])
        state_of = [(path, info.st_ino, info.st_ctime_ns) for path, info in wanted.items()]
        digest = sha256(ascii([mapped, state_of]).encode()).digest()
        with suppress(OSError):  # there is no layer yet
            if os.getxattr(top, _DIGEST) == digest:
                return
        remove_tree(top)
        if wanted:
            for name in "files", "work":
                state.make_private(os.path.join(top, name))
            with Folder(os.path.join(top, "files")) as layer:
                _stand_in(host, layer, wanted, owners)
            os.setxattr(top, _DIGEST, digest)


def _owner_to_map(listing: Listing, top: Owner) -> Owner:
    """The one that saves the most stand-ins. Not root, whose private files would open."""
    counts: Counter[Owner] = Counter()
    for owners, folders in Counter(listed.owners for listed in listing.values()).items():
        for uid, gid, count in owners_in(owners):
            counts[uid, gid] += count * folders
    usual = sum(count for (uid, _), count in counts.items() if uid == top[0])
    best = max((owner for owner in counts if owner[0]), key=counts.__getitem__, default=top)
    return best if counts[best] > usual + _WORTH_SWITCHING else top


def _of_other_owners(
    host: Folder, listing: Listing, mapped: int, top: int
) -> dict[str, os.stat_result]:
    """With the folders above them, parents first."""
    found: dict[str, os.stat_result] = {}
    may_open = partial(_is_shared, top)
    kinds = {listed.owners for listed in listing.values()}
    mixed = {owners for owners in kinds if any(uid != mapped for uid, _, _ in owners_in(owners))}
    for folder in (folder for folder, listed in listing.items() if listed.owners in mixed):
        way = [path for path in (folder, *ancestors(folder)) if path and path not in found]
        above = {path: info for path in reversed(way) if (info := host.stat(path))}
        if len(above) < len(way) or not all(is_dir(i) and may_open(i) for i in above.values()):
            continue
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            others = {
                join(folder, name): info
                for name, info in host.entries(folder).items()
                if info.st_uid != mapped and copying.can_copy(info) and may_open(info)
            }
            found |= above | others if others else {}
    return found


def _stand_in(
    host: Folder, layer: Folder, wanted: dict[str, os.stat_result], owners: Owners
) -> None:
    first_names: dict[int, str] = {}
    copied = 0
    for path, info in wanted.items():
        with layer.parent(path) as (folder, name):
            try:
                if first := first_names.get(info.st_ino):
                    layer.link(first, folder, name)
                elif info.st_size <= min(_SMALL, _MOST_COPIED - copied) or not stat.S_ISREG(
                    info.st_mode
                ):
                    copying.create((folder, name), host, path, info, owners)
                    copied += info.st_size
                else:
                    _without_data((folder, name), host, path, info, owners)
                if info.st_nlink > 1 and not is_dir(info):
                    first_names.setdefault(info.st_ino, path)
            except OSError as error:
                if error.errno not in (*ABSENT, errno.EACCES, errno.EAGAIN):
                    raise
                with suppress(FileNotFoundError):  # it has just gone, or not even root can read it
                    os.unlink(name, dir_fd=folder)
    for path, info in reversed(wanted.items()):
        if is_dir(info):
            with suppress(FileNotFoundError, PermissionError), layer.dir(path) as fd:
                copying.finish_folder(fd, host, path, info)


def _without_data(
    at: tuple[int, str], host: Folder, path: str, info: os.stat_result, owners: Owners
) -> None:
    """An overlay reads the data of such a file from the next layer."""
    fd = os.open(at[1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at[0])
    try:
        os.setxattr(fd, "trusted.overlay.metacopy", b"")
        with host.open(path) as file:
            copying.finish_file(fd, file.fileno(), info, owners)
    finally:
        os.close(fd)


class HostOwners:
    """An entry keeps the owner that it had, also when it is moved. A new one gets the folder's."""

    def __init__(self, changes: ChangeSet, steps: list[Step], stage: Folder, host: Folder) -> None:
        self._changes, self._stage, self._host = changes, stage, host
        self._owners: dict[str, Owner] = {}
        self._usual: Owners | None = None
        if changes.sandbox_user and changes.owner:
            self._usual = Owners(_pair(changes.sandbox_user), _pair(changes.owner))
            with stage.reusing(), host.reusing():
                self._find(steps)

    def of(self, path: str) -> Owners | None:
        if self._usual and path in self._owners:
            return Owners(self._usual.old, self._owners[path])
        return self._usual

    def _find(self, steps: list[Step]) -> None:
        before: dict[str, Owner] = {}  # those that are replaced or removed, if another owner's
        sources: dict[tuple[int, int], str] = {}
        for step in (step for step in steps if step.expected or step.action == "rmdir"):
            if (old := self._host.stat(step.path)) and self._is_anothers(old):
                before[step.path] = old.st_uid, old.st_gid
                sources[_kept_by_a_move(old)] = step.path
        if not before:
            return
        added = dict.fromkeys(step.path for step in steps if step.kind == "added")
        origins: dict[str, str] = {}
        for path in added:
            if (new := self._stage.stat(path)) and _kept_by_a_move(new) in sources:
                source = origins[path] = sources[_kept_by_a_move(new)]
                # A folder that was moved and then changed is known by what it brings along,
                for target, origin in zip(ancestors(path), ancestors(source), strict=False):
                    if target in added and origin in before:
                        origins.setdefault(target, origin)
        for path in added:  # and a changed file by its name in such a folder.
            folder, _, name = path.rpartition("/")
            if folder in origins and (source := join(origins[folder], name)) in before:
                origins[path] = source
        self._owners = before | {path: before[source] for path, source in origins.items()}

    def _is_anothers(self, old: os.stat_result) -> bool:
        """Root's secret cannot have been edited, only replaced by a new file."""
        top = self._changes.owner or [0, 0]
        return [old.st_uid, old.st_gid] != top and _is_shared(top[0], old)


def _kept_by_a_move(info: os.stat_result) -> tuple[int, int]:
    return -1 if is_dir(info) else info.st_size, info.st_mtime_ns
