"""Whether git ignores a file, by the usual patterns. It only decides about a warning."""

from __future__ import annotations

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase

_LONGEST = 4096  # a line that is longer than any path is passed over


def ignores(lists: Iterable[tuple[int, bytes]], parts: list[str]) -> bool:
    """`lists` are the pattern files, weakest first, each with the depth of its folder."""
    ignored: dict[int, bool] = {}  # by a number of names: what the last pattern for those says
    for depth, content in lists:
        for line in os.fsdecode(content).split("\n"):
            if line.strip() and not line.startswith("#") and len(line) <= _LONGEST:
                for end in _matches(line.rstrip(), parts[depth:]):
                    ignored[depth + end] = not line.startswith("!")
    return any(ignored.values())  # nothing in an ignored folder can be taken back


def _matches(pattern: str, parts: list[str]) -> set[int]:
    """The lengths of the beginnings of a file's path that match."""
    longest = len(parts) - 1 if pattern.endswith("/") else len(parts)
    pattern = pattern.removeprefix("!").rstrip("/")
    if "/" not in pattern:
        return {n + 1 for n in range(longest) if _fits(parts[n], pattern)}
    reached = {0}
    for wanted in pattern.removeprefix("/").split("/"):
        if wanted == "**":
            reached = set(range(min(reached, default=longest + 1), longest + 1))
        else:
            reached = {n + 1 for n in reached if n < longest and _fits(parts[n], wanted)}
    return reached - {0}


def _fits(name: str, wanted: str) -> bool:
    """For git an unclosed bracket matches nothing, and for `fnmatch` many take quadratic time."""
    return wanted.rfind("[") <= wanted.rfind("]") and fnmatchcase(name, wanted)
