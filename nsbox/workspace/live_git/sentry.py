"""The guarded paths that no read-only mount covers.

Nothing can be mounted where nothing is, and the kernel takes a mount off when the host replaces
its file. At such a path, the sandbox's changes cannot be told from the host's. So the last version
that must have been the host's is put back, and the other is kept for the user.
"""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from nsbox.git import config
from nsbox.system import state
from nsbox.system.folder_handle import ancestors, is_dir, join
from nsbox.system.patterns import names_of
from nsbox.workspace.live_git import trees
from nsbox.workspace.live_git.disarm import identity
from nsbox.workspace.live_git.runs import Run
from nsbox.workspace.live_git.side import RefusedError, Side

_RECORD = "sentry.json"


def matches(side: Side, pattern: str) -> Iterator[tuple[str, list[str]]]:
    """The paths that match. Also each link on the way to one, with the rest of the pattern."""
    parts, pending = names_of(pattern), [("", 0)]
    seen = set()  # with several `**`, there are many ways to one folder
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        folder, index = place
        if index == len(parts):
            yield folder, []
            continue
        wanted, rest = parts[index], parts[index + 1 :]
        try:
            names = side.names(folder)
        except PermissionError:
            trees.unlock_way(side, folder)
            is_ours = os.access(os.path.join(side.path, folder), os.R_OK | os.X_OK)
            names = side.names(folder) if is_ours else {}
        if wanted == "**":
            pending.append((folder, index + 1))
            below = (name for name, is_folder in names.items() if is_folder and name != ".git")
            pending += [(join(folder, name), index) for name in below]
            continue
        for name in (name for name in names if fnmatchcase(name, wanted)):
            if names[name] or not rest:
                pending.append((join(folder, name), index + 1))
            elif (info := side.stat(path := join(folder, name))) and stat.S_ISLNK(info.st_mode):
                yield path, rest


class Sentry:
    def __init__(self, run: Run, workspace: Side) -> None:
        self._run, self._side = run, workspace
        self._record = os.path.join(run.folder, _RECORD)
        saved = state.load(self._record) if os.path.exists(self._record) else {}
        # By path: whether git obeys it, what its mount is on, and the name of its approved copy.
        self._paths: dict[str, dict[str, Any]] = saved.get("paths", {})
        self._patterns: list[str] = saved.get("patterns", [])
        self._matched: set[str] = set(saved.get("matched", []))  # from the start on

    def save(self) -> None:
        if self._paths or self._patterns:
            matched = sorted(self._matched)
            record = {"paths": self._paths, "patterns": self._patterns, "matched": matched}
            state.save(self._record, record)

    def watched(self) -> list[str]:
        """Patterns for all that it guards. Any thread may ask."""
        return [*self._patterns, *map(glob.escape, list(self._paths))]

    def guard(self, path: str, by_git: bool) -> None:
        """Before the sandbox starts. If it exists, it is made read-only there."""
        by_git |= path in self._paths and self._paths[path]["by_git"]
        self._paths[path] = {"by_git": by_git, "mounted": identity(self._side, path), "copy": None}
        if by_git and self._settings(path) is not None:
            self._copy(path)

    def _settings(self, path: str) -> bytes | None:
        """Its content, if it is a config or a `.git` file and so can be judged."""
        info = self._side.stat(path)
        if not info or not stat.S_ISREG(info.st_mode) or info.st_mode & 0o111:
            return None
        content = self._side.get(path) or b""
        is_config = all(entry.key != config.UNUSUAL for entry in config.parse(content))
        return content if is_config or os.path.basename(path) == ".git" else None

    def protect(self, pattern: str) -> tuple[list[str], list[str]]:
        """Returns the paths to make read-only, and the links that must stay as they are."""
        self._patterns.append(pattern)
        found: tuple[list[str], list[str]] = [], []
        pending, known, top = [pattern], set(self._patterns), self._side.path
        for each in pending:  # which grows
            for path, rest in matches(self._side, each):
                self._matched.add(path)
                (found[1] if rest else found[0]).append(path)
                real = os.path.realpath(os.path.join(top, path))
                if real.startswith(f"{top}/") and not rest:
                    self.guard(real[len(top) + 1 :], by_git=False)
                elif real.startswith(f"{top}/"):
                    further = "/".join([glob.escape(real[len(top) + 1 :]), *rest])
                    if further not in known:
                        known.add(further)
                        self._patterns.append(further)
                        pending.append(further)
        return found

    def adopt(self, path: str) -> None:
        """The host's git has come to obey it while the sandbox runs."""
        if not any(each in self._paths for each in (path, *ancestors(path))):
            self._paths[path] = {"by_git": True, "mounted": None, "copy": None}
            self._approve(path)

    def _copies(self) -> Side:
        return Side(os.path.realpath(self._run.subfolder("approved")))

    def _approve(self, path: str) -> None:
        entry = self._paths[path]
        if not self._side.stat(path):
            entry["copy"] = None
        elif not self._has_new_danger(path, entry["copy"]):
            self._copy(path)
        entry["mounted"] = None
        self.save()
        self._run.warn(
            f"the host has replaced or named {path}, so it is not read-only in the sandbox; check "
            "it, and do not change it again before the sandbox ends, as that would be taken back",
            at_once=True,
        )

    def _has_new_danger(self, path: str, copy: str | None) -> bool:
        """The sandbox may have been quicker than this look."""
        if not copy:
            return False
        with self._copies() as copies:
            old, new = copies.get(copy) or b"", self._side.get(path)
        return new is None or bool(config.first_danger(old, new, lambda _: False))

    def _copy(self, path: str) -> None:
        with self._copies() as copies:
            trees.copy(self._side, path, copies, name := os.urandom(8).hex())
        self._paths[path]["copy"] = name

    def watch(self, is_pause: bool) -> None:
        """What git obeys is put back at once, and what is only protected when a command ends."""
        for path, entry in list(self._paths.items()):
            try:
                if entry["mounted"] and identity(self._side, path) != entry["mounted"]:
                    self._approve(path)
                if not entry["mounted"] and (entry["by_git"] or is_pause):
                    self._put_back(path, entry)
            except PermissionError:
                trees.unlock_all(self._side, path)
                if is_pause and not entry["mounted"]:
                    self._put_back(path, entry)
        for pattern in self._patterns if is_pause else ():
            for path, _ in list(matches(self._side, pattern)):
                if not any(
                    each in self._matched or each in self._paths
                    for each in (path, *ancestors(path))
                ):
                    self._take(path, by_git=False)

    def _put_back(self, path: str, entry: dict[str, Any]) -> None:
        side = self._side
        # A new link above it would choose its content as well.
        for above in reversed([*ancestors(path)]):
            if (info := side.stat(above)) and stat.S_ISLNK(info.st_mode):
                self._take(above, entry["by_git"])
        if not entry["copy"]:
            if side.stat(path):
                self._take(path, entry["by_git"])
            return
        with self._copies() as copies:
            with suppress(RefusedError):
                if trees.are_equal(side, path, copies, entry["copy"]):
                    return
            if side.stat(path):
                self._take(path, entry["by_git"])
            if not any(info and not is_dir(info) for info in map(side.stat, ancestors(path))):
                trees.copy(copies, entry["copy"], side, path)

    def _take(self, path: str, by_git: bool) -> None:
        self._run.take(self._side, path, path)
        why = "the host's git obeys it" if by_git else "it is protected"
        kept = f"it is kept in {self._run.kept}"
        self._run.fail(f"took back a change to {path}, as {why}; {kept}", again=True)
