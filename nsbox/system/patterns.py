"""Matching paths with patterns in which `**` is any number of folders.

All the ways through the patterns are followed at once, name by name, so nothing is tried twice. A
path takes at most as many steps as its names times those of the patterns. Within one name,
`fnmatch` never goes back to an earlier `*` either.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_WILDCARD = re.compile(r"[*?\[]")


def names_of(pattern: str) -> list[str]:
    """Repeated `**` become one, and a last one becomes `*`, as a match covers all below it."""
    names: list[str] = []
    for name in pattern.split("/"):
        if name not in ("", ".") and not (name == "**" and names[-1:] == ["**"]):
            names.append(name)
    return [*names[:-1], "*"] if names[-1:] == ["**"] else names


@dataclass(eq=False)
class _Place:
    """A place between two names of a pattern. Patterns that start alike share their places."""

    literal: dict[str, _Place] = field(default_factory=dict)
    wild: dict[re.Pattern[str], _Place] = field(default_factory=dict)
    any_folders: _Place | None = None
    is_end: bool = False

    def after(self, name: str, is_literal: bool) -> _Place:
        if is_literal or not _WILDCARD.search(name):
            return self.literal.setdefault(name, _Place())
        if name != "**":
            return self.wild.setdefault(re.compile(fnmatch.translate(name)), _Place())
        if self.any_folders is None:
            self.any_folders = _Place()
            self.any_folders.any_folders = self.any_folders  # so it stays open for any name
        return self.any_folders


class Patterns:
    def __init__(self, patterns: Iterable[str], is_literal: bool = False) -> None:
        """With `is_literal` they are plain paths."""
        start = _Place()
        for pattern in patterns:
            place = start
            for name in pattern.split("/") if is_literal else names_of(pattern):
                place = place.after(name, is_literal)
            place.is_end = True
        # By folder, the places that it reaches, or None if it is covered.
        self._reached: dict[str, set[_Place] | None] = {"": _entered({start}, set())}

    def covers(self, path: str) -> bool:
        """Whether the path is at or below one that matches."""
        folder, _, name = path.rpartition("/")
        if (places := self._in_folder(folder)) is None:
            return True
        return bool(places) and any(place.is_end for place in _following(places, name))

    def leads_on(self, path: str) -> bool:
        """Whether a pattern names the path, other than by `**`, on the way to what it matches."""
        folder, _, name = path.rpartition("/")
        places = self._in_folder(folder)
        return bool(places and _following(places, name))

    def _in_folder(self, folder: str) -> set[_Place] | None:
        unknown = []
        while folder not in self._reached:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        places = self._reached[folder]
        for folder in reversed(unknown):
            if places:
                places = _entered(_following(places, folder.rpartition("/")[2]), places)
            self._reached[folder] = places
        return places


def _following(places: set[_Place], name: str) -> set[_Place]:
    found = set()
    for place in places:
        if name in place.literal:
            found.add(place.literal[name])
        for wanted, after in place.wild.items():
            if wanted.match(name):
                found.add(after)
    return found


def _entered(named: set[_Place], before: set[_Place]) -> set[_Place] | None:
    """The places within a folder: those that its name leads to, and every `**` so far."""
    if any(place.is_end for place in named):
        return None
    return named | {place.any_folders for place in named | before if place.any_folders}
