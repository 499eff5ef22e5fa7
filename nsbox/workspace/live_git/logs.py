"""Reflogs. The host's only ever gain lines, apart from the one that is the list of stashes."""

from __future__ import annotations

import re
from collections import Counter
from itertools import islice

from nsbox.git import dirs
from nsbox.workspace.live_git.checkout import Changes, Checkout, digest
from nsbox.workspace.live_git.refs import STASH, Refs
from nsbox.workspace.live_git.side import BusyError
from nsbox.workspace.staged_git import refs

_LINE = re.compile(rf"(?m)^{refs.ID} {refs.ID} [^\n\0]*\n".encode())
_MOST_AT_FIRST = 24  # each costs a file. Any other is copied once its ref moves.


class Logs:
    def __init__(self, checkout: Checkout, refs: Refs) -> None:
        self._checkout, self._sides, self._refs = checkout, checkout.sides, refs
        self._stamps: dict[str, object] = {}
        self._due: dict[str, object] = {}
        self._grown: dict[str, tuple[int, str | None]] = {}  # inside, with the size and digest

    def _path(self, name: str) -> str:
        return self._checkout.at(f"logs/{name}")

    def _stamp(self, name: str) -> object:
        return self._sides.host.stamp(self._path(name)), self._sides.inside.stamp(self._path(name))

    def look(self) -> Changes:
        sides, top = self._sides, self._checkout.at("logs")
        names = {path[len(top) + 1 :] for path in sides.inside.files(top)} | {"HEAD", STASH}
        names -= set() if self._checkout.is_own else {"HEAD"}
        self._due = {n: s for n in names if (s := self._stamp(n)) != self._stamps.get(n)}
        sides.watched.update(map(self._path, ("HEAD", STASH)))
        self._grown = {}
        for name in self._due:
            ours = sides.inside.get(self._path(name))
            if ours is not None and (now := digest(ours)) != self._base(name)[1]:
                self._grown[name] = len(ours), now
        theirs = sides.host.get(self._path(STASH))
        is_stashed = theirs is not None and digest(theirs) != self._base(STASH)[0]
        ours_changed = {name if name == STASH else f"logs/{name}" for name in self._grown}
        return Changes({STASH} if is_stashed else set(), ours_changed)

    def _base(self, name: str) -> list[str | None]:
        base: list[str | None] = self._sides.base.get(self._path(name), [None, None])
        return base

    def _has_ref(self, name: str) -> bool:
        return name == "HEAD" or (name in self._refs.on_host and refs.is_valid(name))

    def push(self) -> None:
        sides = self._sides
        for name in filter(self._has_ref, self._grown):
            # No later line: its objects have not been copied, and `git gc` would fail on that.
            size, seen = self._grown[name]
            ours = (sides.inside.get(path := self._path(name)) or b"")[:size]
            if digest(ours) != seen:
                raise BusyError(path)
            theirs = sides.host.get(path)
            if name == STASH and digest(theirs) == self._base(name)[0]:
                self._replace(name, theirs, b"".join(_LINE.findall(ours)))
            elif added := self._new_lines(ours, theirs or b""):
                sides.host.append(path, added)
            sides.remember(path, [None, digest(ours)])

    def _new_lines(self, ours: bytes, theirs: bytes) -> bytes:
        theirs = self._checkout.without_credentials(theirs)
        ours = self._checkout.without_credentials(ours)
        if ours.startswith(theirs):
            return b"".join(_LINE.findall(ours[len(theirs) :]))
        known, added = Counter(_LINE.findall(theirs)), []
        for line in _LINE.findall(ours):
            known[line] -= 1
            added += [line] if known[line] < 0 else []
        return b"".join(added)

    def _replace(self, name: str, old: bytes | None, new: bytes, inside: bool = False) -> None:
        """Git writes a reflog under the lock of its ref."""
        side = self._sides.inside if inside else self._sides.host
        if side.is_unseen:
            side.put(self._path(name), new)
            return
        with side.locked(self._checkout.at(name)):
            side.swap(self._path(name), old, new)

    def _first(self) -> list[str]:
        """Those that `git pull --rebase` and `git reflog BRANCH` are most likely to read."""
        refs = self._refs.on_host
        head = dirs.line(self._sides.host.get(self._checkout.at("HEAD"))).removeprefix("ref: ")
        upstream = head.replace("refs/heads/", "refs/remotes/origin/")
        branches = (name for name in refs if name.startswith("refs/heads/"))
        return [head, upstream, *islice(branches, _MOST_AT_FIRST)]

    def pull(self) -> None:
        sides, refs = self._sides, self._refs
        more = self._first() if sides.inside.is_unseen else islice(refs.pulled, _MOST_AT_FIRST)
        due = {name: self._stamp(name) for name in more} | self._due
        refs.pulled.clear()
        for name in filter(self._has_ref, due):
            theirs, ours = sides.host.get(path := self._path(name)), sides.inside.get(path)
            if ours is not None and digest(ours) != self._base(name)[1]:
                raise BusyError(path)
            if theirs is not None:
                if (new := self._checkout.without_credentials(theirs)) != ours:
                    self._replace(name, ours, new, inside=True)
                sides.remember(path, [digest(theirs), digest(new)])
        self._stamps |= due
