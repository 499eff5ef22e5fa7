"""A checkout's small files. Those that `vetting` knows cross both ways, others only go in."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator

from nsbox.git import dirs, objects
from nsbox.system.paths import within
from nsbox.workspace.live_git import vetting
from nsbox.workspace.live_git.checkout import Changes, Checkout, digest
from nsbox.workspace.live_git.refs import Refs
from nsbox.workspace.live_git.side import BusyError, Side

MARKER = "nsbox"  # in each private repository, until `rm -rf .git` takes it
_FOLDERS = "hooks", "info", *vetting.IN_PROGRESS
_KNOWN_FOLDERS = *_FOLDERS, "objects", "refs", "reftable", "logs", "modules", "worktrees", "lfs"
# Other parts have these, or git makes them again.
_NOT_FILES = re.compile(
    rf"{MARKER}|index(?:\..*)?|packed-refs(?:\.new)?|config(?:\.worktree)?|gc\.(?:pid|log)|MERGE_RR"
    r"|info/refs|hooks/.*\.sample|.*\.lock|[A-Z_]*EDITMSG(?<!COMMIT_EDITMSG)|BISECT_RUN|shallow_.*"
    r"|rr-cache|branches",
    re.DOTALL,
)
_OF_A_FOREIGN_CHECKOUT = "HEAD", "commondir", "gitdir", "locked"
_SHARED = "shallow", "info/exclude", "info/attributes"
_LOCKED = b"it is outside the sandbox\n"
_LARGEST_EXTRA = 1 << 20
_FOLDER = "folder"


class Files:
    def __init__(self, checkout: Checkout, refs: Refs | None) -> None:
        self._checkout, self._sides, self._refs = checkout, checkout.sides, refs
        self._key = f"files:{checkout.path}"
        self._stamps: tuple[dict[str, tuple[object, str]], ...] = {}, {}
        self._now: list[dict[str, str]] = [{}, {}]

    @property
    def _base(self) -> dict[str, list[str | None]]:
        base: dict[str, list[str | None]] = self._sides.base.setdefault(self._key, {})
        return base

    def _agree(self, name: str, theirs: str | None, ours: str | None) -> None:
        self._sides.is_dirty = True
        if theirs or ours:
            self._base[name] = [theirs, ours]
        else:
            self._base.pop(name, None)

    def _names(self, side: Side) -> Iterator[str]:
        checkout = self._checkout
        self._sides.watched.add(checkout.path)
        mount_point = (self._sides.layout.mount_point or "").partition("/")[0]
        for name, is_folder in side.names(checkout.path).items():
            if checkout.at(name) == mount_point:
                continue
            if not (is_folder and name in _KNOWN_FOLDERS):
                yield name
            elif name in _FOLDERS:
                self._sides.watched.add(top := checkout.at(name))
                yield from (name + path[len(top) :] for path in side.files(top))

    def _is_shown(self, name: str) -> bool:
        checkout = self._checkout
        if not checkout.is_own:
            is_main = checkout.path == checkout.repository
            return name in _OF_A_FOREIGN_CHECKOUT or (is_main and name in _SHARED)
        needed = vetting.is_state(name) or name.startswith(("sharedindex.", "commondir"))
        return needed or not self._sides.layout.is_outside

    def _digests(self, side: Side, known: dict[str, tuple[object, str]]) -> dict[str, str]:
        found, is_host = {}, side is self._sides.host
        for name in self._names(side):
            if _NOT_FILES.fullmatch(name) or (is_host and not self._is_shown(name)):
                continue
            self._sides.watched.add(path := self._checkout.at(name))
            if (stamp := side.stamp(path)) != known.get(name, [()])[0]:
                known[name] = stamp, self._digest(side, name)
            if known[name][1]:
                found[name] = known[name][1]
        return found

    def _digest(self, side: Side, name: str) -> str:
        if not (info := side.stat(path := self._checkout.at(name))):
            return ""
        if stat.S_ISDIR(info.st_mode):  # of some other program, such as git-crypt
            return _FOLDER
        if stat.S_ISLNK(info.st_mode):
            return _link(side.readlink(path))
        is_needed = vetting.is_state(name) or name.startswith(("sharedindex.", "hooks/"))
        if info.st_size > _LARGEST_EXTRA and not is_needed:
            return "" if side is self._sides.host else "large"
        is_program = name.startswith("hooks/") and info.st_mode & stat.S_IXUSR
        return (digest(side.get(path)) or "") + ("x" if is_program else "")

    def look(self) -> Changes:
        sides = self._sides.host, self._sides.inside
        self._now = [self._digests(*pair) for pair in zip(sides, self._stamps, strict=True)]
        for name, value in self._sides.intended.pop(self._key, {}).items():
            if self._now[0].get(name) == value:
                self._agree(name, value, value)
        return Changes(self._changed(0), set(filter(self._crosses, self._changed(1))))

    def _changed(self, side: int) -> set[str]:
        now, base = self._now[side], self._base
        return {n for n in {*now, *base} if now.get(n) != base.get(n, [None, None])[side]}

    def _crosses(self, name: str) -> bool:
        checkout = self._checkout
        if checkout.is_own:
            return vetting.is_state(name)
        return name in _SHARED and checkout.path == checkout.repository

    def left_inside(self) -> list[str]:
        """What the sandbox has written that is not for the host."""
        changed = self._changed(1) & self._now[1].keys()
        ours = (name for name in changed if not (self._crosses(name) or self._host_has(name)))
        is_linked = self._checkout.path != self._checkout.repository
        return sorted(n for n in ours if not (is_linked and n in _OF_A_FOREIGN_CHECKOUT))

    def _host_has(self, name: str) -> bool:
        """git-lfs installs its hooks wherever it misses them."""
        return self._digest(self._sides.host, name) == self._now[1][name] != _FOLDER

    def push(self) -> None:
        theirs, ours = self._now
        if not (names := sorted(filter(self._crosses, self._changed(1)))):
            return
        clashing = self._changed(0)
        self._sides.intend(self._key, {name: ours.get(name) for name in names})
        for name in names:
            data = self._sides.inside.get(self._checkout.at(name))
            if digest(data) != ours.get(name) and name in ours:
                continue  # it is a link, or has changed again
            if name not in clashing:
                self._push(name, data)
            elif name == "HEAD" and theirs.get(name) != ours.get(name):
                self._rescue(dirs.line(data))
            was = self._base.get(name, [None])[0]
            self._agree(name, was if name in clashing else theirs.get(name), ours.get(name))

    def _rescue(self, head: str) -> None:
        checkout = self._checkout
        if self._refs and checkout.has_object()(head):
            self._refs.rescue("HEAD", head)
        else:
            self._sides.run.fail(f"both sides changed {checkout.shown('HEAD')}; the host's stands")

    def _push(self, name: str, data: bytes | None) -> None:
        checkout, host = self._checkout, self._sides.host
        old = host.get(path := checkout.at(name))
        if digest(old) != self._now[0].get(name):
            raise BusyError(path)
        new = self._for_host(name, data, old)
        host.swap(path, old, new)
        if new is None:
            self._now[0].pop(name, None)
            if name.startswith(vetting.IN_PROGRESS):  # git goes by the folder
                host.prune(path.rpartition("/")[0], checkout.path)
        else:
            self._now[0][name] = digest(new) or ""

    def _for_host(self, name: str, data: bytes | None, old: bytes | None) -> bytes | None:
        checkout = self._checkout
        if name == "shallow":
            return self._shallow(data or b"", old or b"") or None
        if name == "gitdir":
            tree = working_tree(checkout, data)
            is_movable = checkout.is_new and checkout.path != checkout.repository
            return os.fsencode(f"{tree}/.git\n") if tree and is_movable else old
        if name == "HEAD":
            head = dirs.line(data)
            if vetting.is_head(head) and (head.startswith("ref: ") or checkout.has_object()(head)):
                return os.fsencode(f"{head}\n")
            checkout.refuse(name)
            return old
        if data is None:
            return None
        new = vetting.disarmed(name, data, old or b"")
        if new != data and not name.endswith(("done", ".backup")):
            self._sides.run.warn(
                f"the host's {checkout.shown(name)} lacks the part that makes git run a command"
            )
        return new

    def _shallow(self, data: bytes, old: bytes) -> bytes:
        """`git gc` deletes the history behind these commits, so none may cut off the host's."""
        store, known = self._checkout.store(), set(old.split())

        def is_edge(id: bytes) -> bool:
            try:
                found = store.read(bytes.fromhex(id.decode()))
            except objects.UnreadableError:
                return False
            head = found.content.partition(b"\n\n")[0] if found else b""
            parents = re.findall(rb"(?m)^parent ((?:[0-9a-f]{2})+)$", head)
            return any(bytes.fromhex(parent.decode()) not in store for parent in parents)

        ids = {id for id in data.split() if self._checkout.is_id(id.decode("latin-1"))}
        kept = {id for id in ids | known if id in ids & known or is_edge(id)}
        return b"".join(id + b"\n" for id in sorted(kept))

    def pull(self) -> None:
        checkout, (theirs, ours) = self._checkout, self._now
        host, inside = self._sides.host, self._sides.inside
        waiting = set(filter(self._crosses, self._changed(1)))
        for name in sorted(self._changed(0) - waiting):
            path, value = checkout.at(name), theirs.get(name)
            written = value
            if name in ours and ours[name] == _FOLDER:
                written = None
            elif value == _FOLDER:
                inside.symlink(path, target := f"{self._sides.layout.lent['']}/{path}")
                written = _link(target)
            elif value and value.startswith("link "):
                inside.symlink(path, host.readlink(path))
            elif value and name.startswith("hooks/"):
                inside.put(path, host.get(path) or b"", executable=value.endswith("x"))
            else:
                old, data = inside.get(path), host.get(path) if value else None
                is_stale = self._crosses(name) and digest(old) != ours.get(name)
                if is_stale or digest(data) != value:
                    raise BusyError(path)
                inside.swap(path, old, new := self._for_sandbox(name, data))
                written = digest(new)
                if not value and name.startswith(vetting.IN_PROGRESS):
                    inside.prune(path.rpartition("/")[0], checkout.path)
                if name == "locked" and not value:
                    self.lock_if_foreign()
            self._agree(name, value, written)
            ours.pop(name, None)
            ours |= {name: written} if written else {}

    def lock_if_foreign(self) -> None:
        """Or git would prune a worktree that it cannot find, and then free its branch."""
        checkout = self._checkout
        if not checkout.is_own and checkout.path != checkout.repository:
            self._sides.inside.put(checkout.at("locked"), _LOCKED)

    def _for_sandbox(self, name: str, data: bytes | None) -> bytes | None:
        checkout = self._checkout
        if name == "gitdir" and checkout.tree:
            return os.fsencode(f"{self._sides.layout.in_sandbox(checkout.tree)}/.git\n")
        if name == "commondir" and checkout.path != checkout.repository:
            return b"../..\n"
        return checkout.without_credentials(data) if data and name == "FETCH_HEAD" else data


def _link(target: str) -> str:
    return f"link {digest(os.fsencode(target))}"


def working_tree(checkout: Checkout, gitdir: bytes | None) -> str | None:
    """The host path that the sandbox's file `gitdir` names, if it is in the workspace."""
    layout, text = checkout.sides.layout, dirs.line(gitdir)
    if os.path.basename(text) != ".git" or not text.isprintable():
        return None
    tree = layout.on_host(os.path.join(layout.git_dest, checkout.path, os.path.dirname(text)))
    is_sound = tree and within(tree, layout.workspace) and tree == os.path.realpath(tree)
    return tree if is_sound and tree != layout.workspace else None
