"""The host paths that a sandbox is given, and the parts of them that it must not see or change."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from nsbox import folders
from nsbox.errors import PolicyError
from nsbox.linux.mounts import RDONLY
from nsbox.plan import setid
from nsbox.plan.paths import Trace, rebase, trace, within
from nsbox.plan.tree import READ_ONLY, Tree
from nsbox.policy.model import Filesystem

if TYPE_CHECKING:
    from nsbox.wire import Opener

WORKSPACE = "/workspace"


class Shown(NamedTuple):
    way: Trace
    dest: str
    writable: bool

    @property
    def source(self) -> str:
        return self.way.real


def untrusted_folders(files: Filesystem) -> list[str]:
    """The host folders in which an earlier sandbox may have planted links."""
    named = [files.workspace, *(share.source for share in files.read_write)]
    return [os.path.realpath(path) for path in named if path]


def resolve(role: str, path: str, untrusted: list[str]) -> Trace:
    """Resolve a host path that the user named, refusing a planted link that leads elsewhere."""
    try:
        way = trace(path)
    except OSError as error:
        raise PolicyError(f"{role} {path}: {error.strerror}") from None
    for link in way.links:
        if any(within(link, top) and not within(way.real, top) for top in untrusted):
            raise PolicyError(
                f"{role} {path}: the link {link} leads out of a folder that sandboxes can write "
                f"to; if you trust it, name {way.real} itself"
            )
    return way


class Shares:
    def __init__(self, files: Filesystem) -> None:
        self._files = files
        self._shown: list[Shown] = []
        self._frozen: list[Trace] = []
        self.warnings: list[str] = []
        try:
            self.untrusted = untrusted_folders(files)
        except FileNotFoundError:
            raise PolicyError("a path is relative, and the current folder is gone") from None
        self.workspace = self._folder("workspace", files.workspace)
        rootfs = self._folder("rootfs", files.rootfs)
        self.rootfs = rootfs.real if rootfs else None
        self._frozen += [rootfs] if rootfs else []

    def _existing(self, role: str, path: str) -> Trace:
        way = resolve(role, path, self.untrusted)
        try:
            os.stat(way.real)
        except OSError as error:
            hint = " (a destination after the colon must be absolute)" if ":" in path else ""
            raise PolicyError(f"{role} {path}: {error.strerror}{hint}") from None
        if way.real == "/":
            raise PolicyError(f"{role} {path}: that is the whole host; name the folders needed")
        return way

    def _folder(self, role: str, path: str | None) -> Trace | None:
        way = None if path is None else self._existing(role, path)
        if way and not os.path.isdir(way.real):
            raise PolicyError(f"{role} {path}: Not a folder")
        return way

    def place(self, tree: Tree) -> None:
        wanted = []
        if self.workspace:
            wanted.append(Shown(self.workspace, WORKSPACE, self._files.workspace_mode == "rw"))
        for role, writable, listed in (
            ("read-only path", False, self._files.read_only),
            ("writable path", True, self._files.read_write),
        ):
            for share in listed:
                way = self._existing(role, share.source)
                wanted.append(Shown(way, share.dest or os.path.abspath(share.source), writable))
        for shown in sorted(wanted, key=lambda shown: shown.dest):
            self.show(tree, shown)

    def show(self, tree: Tree, shown: Shown) -> None:
        shown = shown._replace(dest=tree.resolve(shown.dest))
        for other in self._shown:
            if other.dest == shown.dest:
                if (other.source, other.writable) == (shown.source, shown.writable):
                    return
                raise PolicyError(f"{shown.dest} is the destination of two different mounts")
        if shown.dest == "/" or within(shown.dest, "/proc"):
            raise PolicyError(f"nothing can be mounted at {shown.dest}")
        flags = READ_ONLY & ~RDONLY if shown.writable else READ_ONLY
        tree.bind(shown.dest, shown.source, flags, _opener(shown))
        self._shown.append(shown)
        if not shown.writable:  # or the same files could be changed through another mount
            self.freeze(shown.way)

    def freeze(self, way: Trace) -> None:
        self._frozen.append(way)

    def _on_host(self, path: str) -> str | None:
        """The host path that a share shows at this sandbox path."""
        over = [shown for shown in self._shown if within(path, shown.dest)]
        shown = max(over, key=lambda shown: len(shown.dest), default=None)
        return rebase(path, shown.dest, shown.source) if shown else None

    def guard(self, tree: Tree, protected: Sequence[str]) -> list[str]:
        """Hide, freeze and pin within each share. Returns the sandbox paths to hide at the end."""
        masks: list[str] = []
        hidden = [way for path in self._files.hidden for way in self._hide(tree, path, masks)]
        own = [trace(p) for p in (*folders.state(), *folders.user_config(), folders.SYSTEM_CONFIG)]
        for way in own + hidden:
            base = self.rootfs or "/usr"
            if within(way.real, base):
                masks.append(rebase(way.real, base, "/" if self.rootfs else base))
        if any(shown.writable for shown in self._shown):
            self._frozen += map(trace, [*protected, *_own_code()])
        for shown in self._shown:
            for way in own + hidden:
                if within(shown.source, way.real):
                    whose = "one of nsbox's own folders" if way in own else "hidden"
                    raise PolicyError(f"cannot show {shown.source}: {way.real} is {whose}")
            if shown.writable:
                _make_own_folders(shown.source, own)
            for path, kind in sorted(self._guards(shown, own + hidden).items()):
                tree.follow_with(shown.dest, kind, rebase(path, shown.source, shown.dest))
        return list(dict.fromkeys(masks))

    def _hide(self, tree: Tree, path: str, masks: list[str]) -> Iterator[Trace]:
        """Hide every reading of `path`, as the host's and as the sandbox's. Yields the former."""
        inside = [os.path.abspath(path)]
        if self.workspace and not os.path.isabs(path):
            inside.append(os.path.normpath(os.path.join(WORKSPACE, path)))
        masks += inside
        candidates = [path, *(self._on_host(tree.resolve(each)) for each in inside)]
        found = [each for each in candidates if each and os.path.lexists(each)]
        in_base = tree.in_base(tree.resolve(inside[0]))
        if (
            not found
            and not (in_base and os.path.lexists(in_base))
            and inside[0] not in self._files.tmpfs
        ):
            self.warnings.append(f"there is nothing to hide at {path}")
        yield from map(trace, found)

    def _guards(self, shown: Shown, hidden: list[Trace]) -> dict[str, str]:
        """What to do to which host path within one share."""

        def inside(path: str) -> bool:
            return path != shown.source and within(path, shown.source)

        guards: dict[str, str] = {}
        if shown.writable:
            privileged = list(setid.privileged_files(shown.source))
            if shown.source in privileged:
                raise PolicyError(
                    f"cannot make {shown.source} writable: it is a setuid, setgid or capable "
                    "program, or a folder that cannot be searched for them"
                )
            frozen = self._frozen + [trace(path) for path in privileged]
            # Renaming a folder above a guarded path would free that path for the next run.
            ways = [way for way in frozen + hidden if way.real != shown.source]
            guards |= {path: "pin" for way in ways for path in way.visited if inside(path)}
            guards |= {way.real: "freeze" for way in frozen if inside(way.real)}
        masked = [way.real for way in hidden if inside(way.real)]
        guards |= dict.fromkeys(masked, "mask")
        return {
            path: kind
            for path, kind in guards.items()
            if os.path.lexists(path) and not any(path != m and within(path, m) for m in masked)
        }


def _opener(shown: Shown) -> Opener:
    """Root's secrets in a public folder stay secret: `--ro /etc` does not open /etc/shadow."""
    info = os.stat(shown.source)
    public = info.st_uid == 0 and info.st_mode & stat.S_IROTH
    return "plain" if public and not shown.writable and shown.dest != WORKSPACE else "map"


def _own_code() -> list[str]:
    """What the next call of nsbox will load, outside any sandbox."""
    libraries = os.path.dirname(os.path.dirname(msgspec.__file__))
    shipped = folders.shipped("profiles"), folders.shipped("rootfs")
    return [folders.PACKAGE, *shipped, libraries, sys.prefix, sys.base_prefix]


def _make_own_folders(source: str, own: list[Trace]) -> None:
    """Only what exists can be hidden, and the command must not be the one to create these."""
    for way in own:
        if within(way.real, source) and not os.path.lexists(way.real):
            missing = [path for path in way.visited if not os.path.lexists(path)]
            for path in missing:
                owner = os.stat(os.path.dirname(path))
                if os.geteuid() not in (0, owner.st_uid) and not os.access(
                    os.path.dirname(path), os.W_OK
                ):
                    break  # nor could the command
                os.makedirs(path, 0o755 if path == folders.SYSTEM_CONFIG else 0o700, exist_ok=True)
                if os.geteuid() == 0:
                    os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
