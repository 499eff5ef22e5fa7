"""One folder with a HEAD, on both sides, and what its parts have in common.

A part is a kind of state that crosses: files, refs, reflogs, the index, a config. Each remembers
its base, which is what the sides last agreed on, and so can tell which of them has changed what.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from nsbox.git import objects
from nsbox.system import state
from nsbox.system.folder_handle import join
from nsbox.workspace.live_git.layout import Layout
from nsbox.workspace.live_git.runs import Run
from nsbox.workspace.live_git.side import Side
from nsbox.workspace.staged_git import refs

_BASE, _INTENTS = "base.json", "intents.json"
_CREDENTIALS = re.compile(rb"(?i)\b(?:(https?|ftps?)://[^/\s]*@|([a-z+]+)://[^/\s:@]*:[^/\s]*@)")


class Changes(NamedTuple):
    """By their paths below the checkout."""

    host: set[str]
    inside: set[str]
    removes: bool = False  # the sandbox has removed something that cannot be made again

    @classmethod
    def of(cls, name: str, on_host: bool, inside: bool) -> Changes:
        return cls({name} if on_host else set(), {name} if inside else set())


class Part(Protocol):
    def look(self) -> Changes:
        """Read both sides."""

    def push(self) -> None:
        """Give the host what `look` found changed inside."""

    def pull(self) -> None:
        """Then the other way."""


class Sides:
    def __init__(self, layout: Layout, host: Side, inside: Side, memory: Side, run: Run) -> None:
        """`memory` is where the base is saved, with what is too large for `base`."""
        self.layout, self.host, self.inside = layout, host, inside
        self.memory, self.run = memory, run
        self.base = self._load(_BASE)
        self.is_dirty = False  # `base` is not saved
        self.intended = self._load(_INTENTS)  # by a caller that was killed
        self._intents = dict(self.intended)
        self.watched: set[str] = set()  # any change shows in the times of one of these
        # Whether the host's git may descend into a folder, given by its host path.
        self.is_guarded: Callable[[str], bool] = lambda path: False

    def _load(self, name: str) -> dict[str, Any]:
        return state.load(os.path.join(self.memory.path, name)) if self.memory.stat(name) else {}

    def intend(self, key: str, value: Any) -> None:
        """Before writing to the host: after a kill, that must not pass for the host's change."""
        self._intents[key] = value
        state.save(os.path.join(self.memory.path, _INTENTS), self._intents)

    def save(self) -> None:
        if self.is_dirty:
            state.save(os.path.join(self.memory.path, _BASE), self.base)
            self.is_dirty = False
        if self._intents:
            self.memory.unlink(_INTENTS)
            self._intents = {}

    def remember(self, key: str, value: Any) -> None:
        if self.base.get(key) != value:
            self.is_dirty = True
            if value is None:
                del self.base[key]
            else:
                self.base[key] = value


class Checkout:
    def __init__(self, sides: Sides, path: str, repository: str, algorithm: str) -> None:
        self.sides, self.path, self.repository, self.algorithm = sides, path, repository, algorithm
        self.tree: str | None = None  # the host path of its working tree, if in the workspace
        self.is_own = True  # if not, it belongs to a working tree that the sandbox does not have
        self.is_new = False  # the sandbox made it

    def at(self, name: str) -> str:
        return join(self.path, name)

    def shown(self, name: str) -> str:
        """For a message."""
        layout = self.sides.layout
        path = os.path.join(layout.git, self.at(name)).rstrip("/")
        return path.removeprefix(f"{layout.workspace}/")

    def refuse(self, name: str) -> None:
        self.sides.run.fail(f"{self.shown(name)} is not valid, so the host keeps its own")

    def is_id(self, text: str) -> bool:
        length = 64 if self.algorithm == "sha256" else 40
        return len(text) == length and bool(re.fullmatch(refs.ID, text))

    def store(self) -> objects.Store:
        return objects.Store(self.sides.host, self.repository, budget=math.inf)

    def has_object(self) -> Callable[[str], bool]:
        """A test for the host. One that borrows objects may have any."""
        borrows = self.sides.host.get(join(self.repository, "objects/info/alternates"))
        store = self.store()

        def has(id: bytes) -> bool:
            return id in store or id in self.store()  # `git gc` may have packed it meanwhile

        return lambda id: self.is_id(id) and (bool(borrows) or has(bytes.fromhex(id)))

    def without_credentials(self, data: bytes) -> bytes:
        """A repository outside the workspace may have some in a URL."""
        if not self.sides.layout.is_outside or b"@" not in data:
            return data
        return _CREDENTIALS.sub(rb"\1\2://", data)


def digest(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()[:32]
