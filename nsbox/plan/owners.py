"""For root: the entries of other owners in a live bind.

An id-mapped mount turns just one owner into the sandbox user. So a folder of a second owner gets a
mount of its own. A single file does not, as it could then no longer be replaced or removed.
"""

from __future__ import annotations

import os
import stat
from collections import deque
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple

from nsbox.workspace.folder import is_roots_secret

_MOST_MOUNTS = 100


class Others(NamedTuple):
    folders: list[tuple[str, int]]  # those to mount, parents first, each with its owner
    left: list[str]  # the entries that stay another user's


def find(top: str) -> Others:
    owner = os.stat(top).st_uid
    found, secrets = _walk(top, owner, set())
    closed = {str(above) for path in secrets for above in PurePath(path).parents}
    if any(uid == 0 and path in closed for path, uid in found.folders):
        found, _ = _walk(top, owner, closed)
    return found


def _walk(top: str, owner: int, closed: set[str]) -> tuple[Others, list[str]]:
    """Returns root's secrets too. The `closed` folders hold some, so root is not mapped there."""
    found, secrets, pending = Others([], []), [], deque([(top, owner)])
    while pending:
        folder, mapped = pending.popleft()
        for path, info in _entries(folder):
            is_folder, uid = stat.S_ISDIR(info.st_mode), info.st_uid
            if owner and is_roots_secret(info):
                secrets.append(path)
                continue
            allowed = (uid or path not in closed) and len(found.folders) < _MOST_MOUNTS
            # A mount point cannot be renamed, so a folder that all can write to is better without.
            if is_folder and uid != mapped and allowed and not info.st_mode & stat.S_IWOTH:
                found.folders.append((path, uid))
                pending.append((path, uid))
                continue
            if uid != mapped and not stat.S_ISLNK(info.st_mode):
                found.left.append(path)
            if is_folder:
                pending.append((path, mapped))
    return found, secrets


def _entries(folder: str) -> list[tuple[str, os.stat_result]]:
    found = []
    with (
        suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        os.scandir(folder) as entries,
    ):
        for entry in entries:
            try:
                found.append((entry.path, entry.stat(follow_symlinks=False)))
            except FileNotFoundError:
                continue
    return found
