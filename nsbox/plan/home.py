"""The sandbox's home, which `--keep-home` puts on disk.

A kept home is the folder homes/NAME-HASH in the state folder, after the workspace's real path. It
holds only what sandboxes wrote, and mount points and links, so it has no format. The host reads
nothing in it and follows no link there.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from nsbox import state
from nsbox.digest import sha256
from nsbox.errors import SetupError
from nsbox.linux.mounts import NODEV, NOEXEC, NOSUID
from nsbox.linux.paths import open_beneath, open_exact
from nsbox.plan.environment import HOME
from nsbox.plan.shares import Shares
from nsbox.plan.tree import Tree

_OFFERED = "/.nsbox/home"


def place(tree: Tree, shares: Shares, files: Mapping[str, bytes]) -> None:
    """After all other mounts. `files` are for the home, by relative path, and are never stored."""
    if any(shown.dest == tree.resolve(HOME) for shown in shares.shown):  # the user's own folder
        return
    links = {name: tree.add("file", f"{_OFFERED}/{name}", files[name]) for name in files}
    if shares.files.keep_home and shares.workspace:
        _keep(_folder_for(shares.workspace.real), tree, shares, links)
    else:
        for name, target in links.items():
            tree.add("link", f"{HOME}/{name}", os.fsencode(target))


def _folder_for(workspace: str) -> str:
    name = re.sub(r"[^\w-]", "_", os.path.basename(workspace)[:40], flags=re.ASCII)
    digest = sha256(os.fsencode(workspace)).hexdigest()[:32]
    folder = f"{os.path.realpath(state.folder('homes'))}/{name}-{digest}"
    state.make_private(folder)
    if stat.S_IMODE(os.lstat(folder).st_mode) != 0o700:  # a sandbox can change that much of it
        os.chmod(folder, 0o700)
    return folder


def _keep(folder: str, tree: Tree, shares: Shares, links: Mapping[str, str]) -> None:
    noexec = shares.files.noexec or shares.files.tmpfs[HOME].noexec
    home = tree.bind(tree.resolve(HOME), folder, NOSUID | NODEV | (NOEXEC if noexec else 0), "map")
    shares.watched.append(home)
    for path in tree.mounts_below(home):
        if tree.mount_over(os.path.dirname(path)) == home:
            source = shares.on_host(path)
            is_folder = source is None or os.path.isdir(source)
            _make_mount_point(folder, os.path.relpath(path, home), is_folder)
    for path, target in links.items():
        # Whatever a sandbox has put in the way is its own choice.
        with suppress(OSError), _parent(folder, path) as parent:
            os.symlink(target, os.path.basename(path), dir_fd=parent)


def _make_mount_point(folder: str, path: str, is_folder: bool) -> None:
    name = os.path.basename(path)
    try:
        with _parent(folder, path) as parent:
            with suppress(FileExistsError):
                (os.mkdir if is_folder else os.mknod)(name, 0o700, dir_fd=parent)
            os.close(open_beneath(parent, os.fsencode(name)))
    except OSError as error:
        remedy = f"remove what is in the way in {folder}"
        raise SetupError(f"cannot mount at {HOME}/{path}: {error.strerror}; {remedy}") from None


@contextmanager
def _parent(folder: str, path: str) -> Iterator[int]:
    """The folder that holds `path`, made if need be."""
    fd = open_exact(os.fsencode(folder))
    try:
        for name in path.split("/")[:-1]:
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=fd)
            above, fd = fd, open_beneath(fd, os.fsencode(name))
            os.close(above)
        yield fd
    finally:
        os.close(fd)
