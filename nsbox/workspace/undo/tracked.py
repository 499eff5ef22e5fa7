"""The folders in which git tracks files. Those hold sources, whatever else is in them."""

from __future__ import annotations

import os
from contextlib import suppress

from nsbox.git import dirs
from nsbox.git import index as git_index
from nsbox.system.folder_handle import Folder, is_dir
from nsbox.workspace.undo.entries import ancestors, split

_PLACEHOLDERS = b"CACHEDIR.TAG", b".gitignore", b".gitkeep", b".keep"


def folders(workspace: str) -> set[bytes]:
    """Of the repository at its top. A forged answer can only add to a snapshot."""
    found: set[bytes] = set()
    with suppress(OSError), Folder("/") as root:
        if not is_dir(root.stat(git := f"{workspace}/.git")):
            target = dirs.line(dirs.content(root, git)).removeprefix("gitdir: ")
            git = dirs.named_path(root, workspace, target)
        index = dirs.content(root, os.path.join(git, "index"), git_index.LARGEST)
        for entry in git_index.entries(index or b"") or ():
            if split(entry.name)[1] not in _PLACEHOLDERS:
                for folder in ancestors(entry.name):
                    if folder in found:
                        break
                    found.add(folder)
    return found
