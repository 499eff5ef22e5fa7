"""Whether git ignores a file, by the usual patterns. It only decides about a warning."""

from __future__ import annotations

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase


def ignores(lists: Iterable[tuple[int, bytes]], parts: list[str]) -> bool:
    """`lists` are the pattern files, weakest first, each with the depth of its folder."""
    patterns = [
        (depth, line.rstrip())
        for depth, content in lists
        for line in os.fsdecode(content).split("\n")
        if line.strip() and not line.startswith("#")
    ]
    for end in range(1, len(parts) + 1):  # nothing in an ignored folder can be taken back
        for depth, pattern in reversed(patterns):
            if depth < end and _matches(pattern, parts[depth:end], is_folder=end < len(parts)):
                if not pattern.startswith("!"):
                    return True
                break
    return False


def _matches(pattern: str, parts: list[str], is_folder: bool) -> bool:
    if pattern.endswith("/") and not is_folder:
        return False
    pattern = pattern.removeprefix("!").rstrip("/")
    if "/" not in pattern:
        return fnmatchcase(parts[-1], pattern)
    reached = {0}
    for wanted in pattern.removeprefix("/").split("/"):
        if wanted == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(parts) and fnmatchcase(parts[n], wanted)}
    return len(parts) in reached
