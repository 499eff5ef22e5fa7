"""Putting the private copy of a git folder, and the host's objects, into a sandbox's plan."""

from __future__ import annotations

import os
from itertools import islice

from nsbox.git import dirs
from nsbox.plan.binds import Bind, Binds
from nsbox.plan.tree import READ_ONLY, Tree
from nsbox.policy.model import Policy
from nsbox.system.folder_handle import is_dir, join
from nsbox.system.linux.mounts import RDONLY
from nsbox.system.paths import rebase, trace, within
from nsbox.workspace.live_git import layout
from nsbox.workspace.live_git.checkout import digest
from nsbox.workspace.live_git.layout import OWN, Layout
from nsbox.workspace.live_git.mirror import is_plain
from nsbox.workspace.live_git.side import Side

_MOST_LENT = 24  # each takes up to two mounts. The objects of further submodules are copied.


def may_mirror(git: str, workspace: str) -> bool:
    """Not another user's: root would write there for the owner of the workspace."""
    try:
        with Side(git) as side:
            is_foreign = not os.geteuid() and os.fstat(side.fd).st_uid != os.stat(workspace).st_uid
            is_readable = os.access(git, os.R_OK | os.X_OK)
            is_whole = is_readable and dirs.is_repository("", side) and is_plain(side, "")
            return is_whole and not is_foreign
    except OSError:
        return False


def _ids(policy: Policy, workspace: str) -> list[int]:
    info = os.stat(workspace)
    return [info.st_uid, info.st_gid, policy.process.uid, policy.process.gid]


def _lent(git: str) -> str:
    """The same in each sandbox, as one may come upon a clone that another has made."""
    return f"{OWN}/{digest(os.fsencode(os.path.normpath(git)))}"


def within_workspace(git: str, shares: Binds, policy: Policy) -> Layout:
    assert shares.workspace
    top, dest = shares.workspace.real, shares.workspace_dest
    lent = {"": _lent(git)}
    return Layout(git, rebase(git, top, dest), top, dest, lent, _ids(policy, top))


def outside(folder: str, tree: Tree, shares: Binds, policy: Policy) -> Layout | None:
    """For the `.git` file in that folder of the workspace, if it is to be followed."""
    assert shares.workspace
    top, dest = shares.workspace.real, shares.workspace_dest
    if not (named := layout.target_of(layout.read(f"{folder}/.git"))):
        return None
    checkout = os.path.realpath(os.path.join(folder, named))
    git = layout.pointing_back(checkout, folder)
    if not git or within(git, top) or not may_mirror(git, top):
        return None
    hidden = [os.path.realpath(path) for path in shares.files.hidden]
    if any(within(git, path) or within(path, git) for path in hidden):
        return None
    sought = tree.resolve(os.path.join(rebase(folder, top, dest), named))
    if not sought.endswith(tail := checkout[len(git) :]):
        return None
    git_dest = sought.removesuffix(tail)
    # What the user has put there stays, such as `--ro` of the repository. An image's gives way.
    binds = (shown for shown in shares.shown if shown.way is not shares.workspace)
    if not git_dest or shares.on_host(git_dest) or any(within(s.dest, git_dest) for s in binds):
        return None
    if os.path.dirname(git_dest) == "/" and not tree.is_free(git_dest):
        return None
    with Side(git) as side:
        modules = islice(dirs.with_submodules(side, join(tail[1:], "modules")), _MOST_LENT)
        lent = {path: _lent(f"{git}/{path}") for path in ("", *modules)}
    return Layout(git, git_dest, top, dest, lent, _ids(policy, top))


def mount(tree: Tree, shares: Binds, layout: Layout, private: str, writable: bool = True) -> None:
    stand_in(tree, shares, layout.git, layout.git_dest, private, writable)
    if not layout.is_outside:
        tree.bind(layout.lent[""], layout.git, READ_ONLY, "own")
        return
    with Side(layout.git) as side:
        for repository, lent in layout.lent.items():
            for name in "objects", "lfs/objects":  # git-lfs looks beside an alternate
                if is_dir(side.stat(path := join(repository, name))):
                    tree.bind(f"{lent}/{name}", f"{layout.git}/{path}", READ_ONLY, "own")


def stand_in(
    tree: Tree, shares: Binds, host: str, dest: str, private: str, writable: bool = True
) -> None:
    """Show a folder of the sandbox's own in the place of one of the host's."""
    tree.bind(dest, private, READ_ONLY & ~RDONLY if writable else READ_ONLY, "plain")
    shares.watched.append(dest)
    staged = shares.files.workspace_mode != "live"
    shares.stand_ins.append(Bind(way := trace(host), dest, writable, staged))
    if not staged:  # or it could be changed through another mount
        shares.freeze(way)
