"""The sandbox's root as a value: a read-only base, with nsbox's own entries laid over it.

The root itself is a tmpfs into which the base's entries are bound. Where an entry needs a place
that the base lacks, that folder is rebuilt from its children, so the base never changes.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from nsbox.system import paths
from nsbox.system.linux.mounts import NODEV, NOSUID, RDONLY
from nsbox.system.linux.paths import read_regular
from nsbox.system.properties import cached_property

if TYPE_CHECKING:
    from nsbox.protocol.messages import Op, Opener

READ_ONLY = RDONLY | NOSUID | NODEV
_MOUNTS = "bind", "tmpfs", "proc", "devpts"


class Rootfs(NamedTuple):
    path: str
    stored: bool  # it is an image's, and so never changes


class Tree:
    def __init__(self, rootfs: Rootfs | None, copies: Mapping[str, Op] | None = None) -> None:
        """`copies` are of host entries, at their own paths. They give way to any other entry."""
        self.rootfs = rootfs
        self._copies = copies or {}
        self._last_copies: tuple[list[str], dict[str, list[Op]]] | None = None
        self._base: dict[str, str] = {}  # sandbox path: host path
        self._own: dict[str, list[Op]] = {}  # sandbox path: its operation, and any that follow it
        self._original: Tree | None = None
        if rootfs:
            names = set(os.listdir(rootfs.path)) - {"dev", "sys"}
            self._base = {f"/{name}": f"{rootfs.path}/{name}" for name in names}

    def copy(self) -> Tree:
        twin = Tree(None, self._copies)
        twin.rootfs, twin._base = self.rootfs, dict(self._base)
        twin._original = self
        twin._own = {path: list(ops) for path, ops in self._own.items()}
        return twin

    def include(self, path: str, source: str) -> None:
        """Add an entry to the base."""
        self._base[path] = source

    def add(self, kind: str, path: str, *arguments: object) -> str:
        """Add or replace an entry. Returns its path, with the links above it resolved."""
        parent, _, name = path.rpartition("/")
        path = f"{self.resolve(parent or '/').rstrip('/')}/{name}"
        self._own[path] = [(kind, os.fsencode(path), *arguments)]
        return path

    def bind(self, path: str, source: str, flags: int, opener: Opener = "init") -> str:
        return self.add("bind", path, os.fsencode(source), flags, opener)

    def follow_with(self, mount: str, kind: str, path: str, *arguments: object) -> None:
        """Act on `path` right after `mount` is in place, before anything can cover it."""
        self._own[mount].append((kind, os.fsencode(path), *arguments))

    def resolve(self, path: str) -> str:
        return paths.trace(path, self._read_link).real

    def mount_over(self, path: str) -> str | None:
        """The deepest of nsbox's own mounts that is at or above `path`."""
        while path:
            if path in self._own and self._own[path][0][0] in _MOUNTS:
                return path
            path = path.rpartition("/")[0]
        return None

    def _kind(self, path: str | None) -> str | None:
        return self._own[path][0][0] if path in self._own else None

    def is_free(self, path: str) -> bool:
        """Whether `path` can be created without covering, or lying inside, anything shown."""
        if self._kind(self.mount_over(path)) not in (None, "tmpfs"):
            return False
        shown = self.in_base(path)
        taken = any(paths.within(other, path) for other in (*self._own, *self._base))
        return not taken and not (shown and os.path.lexists(shown))

    def in_base(self, path: str) -> str | None:
        """The host path that the base would show at `path`."""
        top = path
        while top and top not in self._base:
            top = top.rpartition("/")[0]
        return self._base[top] + path[len(top) :] if top and not self.mount_over(path) else None

    def base_shows(self, source: str) -> list[str]:
        """The sandbox paths at which the base would show this host path."""
        entries = self._base.items()
        bound = [path + source[len(top) :] for path, top in entries if paths.within(source, top)]
        return [*bound, source] if source in self._copies else bound

    def mounts_below(self, path: str) -> list[str]:
        return [
            own for own in self._own if own.startswith(f"{path}/") and self._kind(own) in _MOUNTS
        ]

    def _read_link(self, path: str) -> str | None:
        if path in self._own:
            kind, _, *arguments = self._own[path][0]
            return os.fsdecode(arguments[0]) if kind == "link" else None
        shown = self.in_base(path)
        return paths.host_link(shown) if shown else None

    def operations(self) -> list[Op]:
        """A copy that was left as it was, as for most short runs, shares its original's."""
        original = self._original
        same = original is not None and (original._own, original._base) == (self._own, self._base)
        return list((original if original and same else self)._operations)

    @cached_property
    def _operations(self) -> list[Op]:
        # A file or link of nsbox's gives way to a folder of the user's that is mounted above it.
        entries = {
            path: ops
            for path, ops in self._own.items()
            if ops[0][0] in _MOUNTS or self._kind(self.mount_over(path)) != "bind"
        }
        below: dict[str, list[str]] = {}
        for path in self._own:
            parent = path.rpartition("/")[0]
            if not self.mount_over(parent):
                while parent:
                    below.setdefault(parent, []).append(path)
                    parent = parent.rpartition("/")[0]
        for path, source in self._base.items():
            entries |= dict(self._place(path, source, below))
        entries |= self._unopposed_copies()
        return [op for path in sorted(entries) for op in entries[path]]  # parents first

    def _unopposed_copies(self) -> dict[str, list[Op]]:
        """Few runs put anything in /etc, and the others share their original's answer."""
        taken = [path for path in (*self._own, *self._base) if f"{path}/".startswith("/etc/")]
        original = self._original or self
        if (known := original._last_copies) and known[0] == taken:
            return known[1]
        covered = tuple(f"{path}/" for path in taken)
        kept = {p: op for p, op in self._copies.items() if not f"{p}/".startswith(covered)}
        above = set()  # these are folders, which are made for what is in them
        for path in *taken, *kept:
            while (path := path.rpartition("/")[0]) and path not in above:
                above.add(path)
        found = {path: [op] for path, op in kept.items() if path not in above}
        original._last_copies = taken, found
        return found

    def _place(
        self, path: str, source: str, below: dict[str, list[str]]
    ) -> Iterator[tuple[str, list[Op]]]:
        if path in self._own or self.mount_over(path):
            return
        if (target := paths.host_link(source)) is not None:
            yield path, [("link", os.fsencode(path), os.fsencode(target))]
        elif all(self._fits(own, source + own[len(path) :]) for own in below.get(path, ())):
            yield (
                path,
                [("bind", os.fsencode(path), os.fsencode(source), READ_ONLY, self._opener())],
            )
            yield from ((own, []) for own in below.get(path, ()) if self._kind(own) not in _MOUNTS)
        elif os.path.isdir(source):
            for name in os.listdir(source):
                yield from self._place(f"{path}/{name}", f"{source}/{name}", below)

    def _opener(self) -> Opener:
        """An image's files are the sandbox user's, whether or not the caller is root."""
        return "init" if not self.rootfs else "own" if self.rootfs.stored else "plain"

    def _fits(self, path: str, shown: str) -> bool:
        """Whether the base has a mount point for this entry, or an image the entry itself."""
        kind, _, *arguments = self._own[path][0]
        if kind not in _MOUNTS:
            return bool(self.rootfs and self.rootfs.stored) and _holds(shown, kind, arguments[0])
        if os.path.islink(shown) or not os.path.exists(shown):
            return False
        return os.path.isdir(shown) == (kind != "bind" or os.path.isdir(arguments[0]))


def _holds(shown: str, kind: str, content: bytes) -> bool:
    if kind == "link":
        return paths.host_link(shown) == os.fsdecode(content)
    try:
        public = os.lstat(shown).st_mode & stat.S_IROTH
        return bool(public) and read_regular(os.fsencode(shown), len(content) + 1) == content
    except OSError:
        return False
