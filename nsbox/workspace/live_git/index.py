"""The index crosses when its entries change, and not when `git status` refreshes it.

The host gets one that is written here from the entries, so that it holds nothing unchecked.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections import defaultdict

from nsbox.git import index
from nsbox.system.properties import cached_property
from nsbox.workspace.live_git.checkout import Changes, Checkout, digest
from nsbox.workspace.live_git.side import Side

GITLINK, _FOLDER = (0o160000).to_bytes(4), (0o40000).to_bytes(4)
_MODES = [mode.to_bytes(4) for mode in (0o100644, 0o100755, 0o120000)]
_KEPT_EXTENSIONS = b"TREE", b"REUC", b"sdir"
# `git checkout .` would write there: it checks a name only when that enters the index.
_UNSAFE = re.compile(rb"(?i)[\0/](?:\.\.?|\.git[. ]*|git~1)[\0/]|[\0/]/|\0\0")

_ANYWHERE = b".git/any"  # a name that no entry has

Entry = tuple[index.Row, bytes]  # with its times and the like


class Content:
    def __init__(self, data: bytes | None, algorithm: str, mtime: int = 0) -> None:
        self.data, self.algorithm, self.mtime = data, algorithm, mtime
        self._id_size = 32 if algorithm == "sha256" else 20
        self._stats: list[bytes] = []

    @cached_property
    def _parsed(self) -> tuple[list[index.Row], int] | None:
        return index.parse(self.data, self._id_size, self._stats) if self.data else ([], 0)

    @property
    def rows(self) -> list[index.Row] | None:
        """None if it is damaged, or split into two files."""
        found = self._parsed
        return None if not found or index.is_split(self.data or b"", found[1]) else found[0]

    def means(self, other: Content) -> bool:
        if self.data is None or other.data is None:
            return self.data is other.data
        return self.data == other.data or (self.rows is not None and self.rows == other.rows)

    def fingerprint(self) -> str | None:
        """Its own checksum, if it has one. A forged one only keeps it from crossing."""
        checksum = (self.data or b"")[-self._id_size :]
        return checksum.hex() if any(checksum) else digest(self.data)

    def gitlinks(self) -> list[index.Entry]:
        found = self._parsed if GITLINK in (self.data or b"") else None  # most have none
        return [index.Entry(*row) for row in found[0] if row[1] == GITLINK] if found else []

    def folders(self) -> set[index.Row]:
        """The entries of a sparse index that stand for whole trees."""
        rows = self.rows if _FOLDER in (self.data or b"") else None
        return {row for row in rows or () if row[1] == _FOLDER}

    def is_safe(self) -> bool:
        """A split one is judged by its own entries, of which some have no name."""
        names = [row[0] for row in self._parsed[0] if row[0]] if self._parsed else [b"."]
        if self._parsed and not {row[1] for row in self._parsed[0]} <= {*_MODES, GITLINK, _FOLDER}:
            return False  # git would take a mode such as 160001 for a gitlink
        return not (names and _UNSAFE.search(b"\0".join([b"", *names, b""])))

    def by_name(self) -> dict[bytes, list[Entry]]:
        found = defaultdict(list)
        for row, stat in zip(self.rows or (), self._stats, strict=False):
            found[row[0]].append((row, stat))
        return found

    def rewritten(self) -> Content:
        assert self.data and self._parsed
        extensions, at = [], self._parsed[1]
        while at + 8 <= (last := len(self.data) - self._id_size):
            end = at + 8 + int.from_bytes(self.data[at + 4 : at + 8])
            if self.data[at : at + 4] in _KEPT_EXTENSIONS and end <= last:
                extensions.append(self.data[at:end])
            at = end
        return self._of(list(zip(self._parsed[0], self._stats, strict=True)), extensions)

    def with_entries(self, names: set[bytes], other: Content) -> Content:
        """At those paths, it has what the other has."""
        ours, theirs = self.by_name(), other.by_name()
        chosen = {n: e for n, e in ours.items() if n not in names}
        chosen |= {name: theirs[name] for name in names & theirs.keys()}
        is_sparse = any(name.endswith(b"/") for name in chosen)
        entries = [entry for name in sorted(chosen) for entry in chosen[name]]
        made = self._of(entries, [b"sdir\0\0\0\0"] if is_sparse else [])
        # Git distrusts the times of files that are no older than the index.
        made.mtime = min(filter(None, [self.mtime, other.mtime]), default=0)
        return made

    def _of(self, entries: list[Entry], extensions: list[bytes]) -> Content:
        version = 3 if any(len(row[3]) > 2 for row, _ in entries) else 2
        parts = [b"DIRC", version.to_bytes(4), len(entries).to_bytes(4)]
        for (name, _, id, flags), stat in entries:
            entry = stat + id + flags + name
            parts.append(entry + bytes(8 - len(entry) % 8))
        return self._sealed(b"".join(parts + extensions))

    def _sealed(self, body: bytes) -> Content:
        checksum = hashlib.new(self.algorithm, body, usedforsecurity=False).digest()
        return Content(body + checksum, self.algorithm, self.mtime)

    def owned(self, old: list[int], new: list[int]) -> Content:
        """Git reads every file again whose owner differs from that in the index."""
        if old == new or not self.data:
            return self
        before, after = (b"".join(id.to_bytes(4) for id in ids) for ids in (old, new))
        body = self.data[: -self._id_size]
        for mode in _MODES:
            body = body.replace(mode + before, mode + after)
        return self._sealed(body)


def differing(one: Content, other: Content) -> set[bytes]:
    return {row[0] for row in set(one.rows or ()) ^ set(other.rows or ())}


class Index:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout, self._sides = checkout, checkout.sides
        self._path, self._name = checkout.at("index"), self.base_of(checkout.path)
        self._stamps: object = ()
        self._seen: object = None  # the stamps at which nothing was left to do
        self._read_sides: tuple[Content, Content, Content] | None = None
        self._theirs_changed = self._ours_changed = False
        self._held: set[bytes] = set()

    @staticmethod
    def base_of(checkout: str) -> str:
        """Its name in `Sides.memory`."""
        return f"index-{digest(os.fsencode(checkout))}"

    def _read(self, side: Side, path: str) -> Content:
        data, mtime = side.dated(path)
        return Content(data, self._checkout.algorithm, mtime)

    def look(self) -> Changes:
        sides = self._sides
        sides.watched.add(self._path)
        self._stamps = sides.host.stamp(self._path), sides.inside.stamp(self._path)
        self._read_sides = None
        if self._stamps == self._seen and not any(map(self._may_link, self._held)):
            return Changes(set(), set())
        theirs, ours = self._read(sides.host, self._path), self._read(sides.inside, self._path)
        base = self._read(sides.memory, self._name)
        if self._path in sides.intended and sides.intended.pop(self._path) == theirs.fingerprint():
            self._agree(base := theirs, Content(None, ""))
        self._read_sides = theirs, ours, base
        self._theirs_changed = not theirs.means(base)
        is_known = ours.data and ours.fingerprint() == sides.base.get(self._path)
        self._ours_changed = not (is_known or ours.means(base)) and ours.data is not None
        return Changes.of("index", self._theirs_changed, self._ours_changed)

    def changed_paths(self) -> set[str]:
        """Those that `look` found changed inside, on the host."""
        if not (self._read_sides and self._ours_changed and self._checkout.tree):
            return set()
        names = differing(*self._read_sides[1:])
        return {os.path.join(self._checkout.tree, os.fsdecode(name)) for name in names}

    @property
    def holds_submodules(self) -> bool:
        return bool(self._held)

    def _may_link(self, name: bytes) -> bool:
        tree = self._checkout.tree
        return self._sides.is_guarded(os.path.join(tree, os.fsdecode(name)) if tree else "")

    def _agree(self, base: Content, ours: Content) -> None:
        sides = self._sides
        if base.data is not None:
            sides.memory.put(f"{self._name}.new", base.data)
            with sides.memory.dir("") as fd:
                os.rename(f"{self._name}.new", self._name, src_dir_fd=fd, dst_dir_fd=fd)
        sides.remember(self._path, None if self._held else ours.fingerprint())

    def push(self) -> None:
        if not self._read_sides:
            return
        self._held = set()
        if not self._ours_changed:
            return
        (theirs, ours, base), checkout, sides = self._read_sides, self._checkout, self._sides
        if ours.rows is None or not ours.data or not ours.is_safe():
            checkout.refuse("index")
            self._ours_changed = False
            return
        ids = sides.layout.ids
        new = ours.rewritten().owned(ids[2:], ids[:2])
        known = {(e.name, e.is_skipped) for e in (*theirs.gitlinks(), *base.gitlinks())}
        added = {e.name for e in ours.gitlinks() if (e.name, e.is_skipped) not in known}
        # A sparse index names trees, which may hold gitlinks.
        if ours.folders() - base.folders() and not self._may_link(_ANYWHERE):
            self._held, self._theirs_changed = {_ANYWHERE}, False
            sides.run.mention("the host gets a sparse index only when the sandbox ends")
            return
        if held := {name for name in added if not self._may_link(name)}:
            new, self._held = new.with_entries(held, base), held
            sides.run.mention(
                f"the host's index gets the submodule {os.fsdecode(min(held))} only when the "
                "sandbox ends, as git there would obey its settings"
            )
        merged = new
        if self._theirs_changed and theirs.means(new):
            merged = theirs
        elif self._theirs_changed:
            is_sparse = any(each.folders() != base.folders() for each in (theirs, new))
            if theirs.rows is None or base.rows is None or is_sparse:
                sides.run.fail(f"both sides changed {checkout.shown('index')}; the host's stands")
                merged = theirs
            else:
                merged = theirs.with_entries(differing(new, base) - differing(theirs, base), new)
        if held and merged.means(theirs):
            merged = theirs
        if merged is new:
            sides.intend(self._path, new.fingerprint())
        sides.host.swap(self._path, theirs.data, merged.data, merged.mtime)
        self._agree(new, ours)
        self._read_sides = merged, ours, new
        self._theirs_changed = not merged.means(new)

    def pull(self) -> None:
        if not self._read_sides:
            return
        (theirs, ours, _), sides = self._read_sides, self._sides
        if theirs.data is not None and (self._theirs_changed or ours.data is None):
            ids = sides.layout.ids
            new = theirs.owned(ids[:2], ids[2:])
            if self._held and new.rows is not None:
                new = new.with_entries(self._held, ours)
            if ours.data is None and not (self._theirs_changed or sides.inside.is_unseen):
                self._read_sides = None  # `rm .git/index; git reset` is about to make one
                return
            sides.inside.swap(self._path, ours.data, new.data, new.mtime)
            self._agree(theirs, new)
        self._seen, self._read_sides = self._stamps, None
