"""Withheld changes as a unified diff."""

from __future__ import annotations

import difflib
import os
import stat
from collections.abc import Iterator

from nsbox.text import printable
from nsbox.workspace.folder import Folder
from nsbox.workspace.store import ChangeSet

_LARGEST = 1 << 20


def diff(changes: ChangeSet) -> list[str]:
    """Against the workspace as it is now. Control characters are escaped, apart from tabs."""
    with Folder(changes.files) as stage, Folder(changes.workspace) as host:
        steps = (step for step in changes.steps or () if step.kind)
        lines = (line for step in steps for line in _entry(stage, host, step.path, step.kind or ""))
        return ["\t".join(map(printable, line.split("\t"))) for line in lines]


def _entry(stage: Folder, host: Folder, path: str, kind: str) -> Iterator[str]:
    old, new = host.stat(path), None if kind == "deleted" else stage.stat(path)
    modes = [stat.filemode(info.st_mode) for info in (old, new) if info]
    yield f"{kind} {path or '.'} ({' -> '.join(dict.fromkeys(modes))})"
    before, after = _lines(host, path, old), _lines(stage, path, new)
    if before is None or after is None:
        yield f"binary or large: {old.st_size if old else 0} -> {new.st_size if new else 0} bytes"
        return
    names = f"a/{path}" if old else os.devnull, f"b/{path}" if new else os.devnull
    for line in difflib.unified_diff(before, after, *names):
        yield line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


def _lines(side: Folder, path: str, info: os.stat_result | None) -> list[str] | None:
    if info and stat.S_ISLNK(info.st_mode):
        return [f"link to {side.readlink(path)}\n"]
    if not info or not stat.S_ISREG(info.st_mode):
        return []
    if info.st_size > _LARGEST or b"\0" in (content := side.read(path, _LARGEST)):
        return None
    *whole, rest = os.fsdecode(content).split("\n")
    return [f"{line}\n" for line in whole] + ([rest] if rest else [])
