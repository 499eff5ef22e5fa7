"""Holding back the changes that would later run on the host, or harm a git repository there."""

from __future__ import annotations

import os
import re
import stat
import sys
from functools import cache
from itertools import takewhile
from pathlib import Path

from nsbox.git import config, dirs
from nsbox.git import paths as git_paths
from nsbox.system.folder_handle import Folder, ancestors, join
from nsbox.system.patterns import Patterns
from nsbox.workspace.epochs import Epochs
from nsbox.workspace.staged_git import conflicts, export, hidden, state, unseen
from nsbox.workspace.staged_git import start as git_start
from nsbox.workspace.staged_git.journal import Journal
from nsbox.workspace.store import ChangeSet, Step

# Besides the standard library: what nsbox imports, or what that and Python try to.
_IMPORTED = "nsbox", "click", "msgspec", "pyseccomp", "org", "sitecustomize", "usercustomize"
_RUNS_A_COMMAND = re.compile(rb"(?m)^[^\S\n]*(exec|x)\s")
_MODULE = re.compile(r"(\w+)((?:/__init__)?\.(?:pyc?|(?:[^/]*\.)?so))?", re.DOTALL)
_MOST_NOTES = 10
_FILES = "put", "unlink"
_MARKERS = "head", "objects", "refs", "commondir"
# Below a repository, these hold names that people choose, such as a branch called "hooks/fix".
_FREE_NAMES = "refs", "logs"


def hold_back(steps: list[Step], stage: Folder, host: Folder, changes: ChangeSet) -> list[Step]:
    """Judge a new journal."""
    journal = Journal(_hold_dangers(steps, stage, host, changes), stage, host)
    if journal.changed:
        start = git_start.load(changes)
        conflicts.drop_refreshes(journal, start.indexes, changes.since)
        conflicts.forgive_refreshes(journal, start.indexes)
        changes.notes += list(unseen.keep(journal, start.hidden))[:_MOST_NOTES]
        conflicts.hold_clashes(journal, Epochs(changes), start.indexes, fresh=True)
        hidden.hold_records(journal, start.hidden)
    return journal.steps


def before_applying(
    steps: list[Step], stage: Folder, host: Folder, changes: ChangeSet, force: bool
) -> list[Step]:
    """The journal as it is to be carried out now. The host may have changed since it was made."""
    journal = Journal(steps, stage, host)
    if not journal.places:
        return steps
    if force:  # what the host has done meanwhile may need those objects
        for repository in filter(journal.survives, list(journal.changed)):
            journal.drop(journal.object_removals(repository))
    else:
        indexes = git_start.load(changes).indexes
        conflicts.hold_locked(journal)
        conflicts.forgive_refreshes(journal, indexes)
        conflicts.hold_clashes(journal, Epochs(changes), indexes, fresh=False)
    _keep_repositories_whole(journal, changes)
    return state.in_safe_order(journal)


def after_failure(
    failed: Step, steps: list[Step], stage: Folder, host: Folder, changes: ChangeSet
) -> dict[str, str]:
    """The further paths to hold, with the reason, once a step has failed unforeseen."""
    place = Journal([failed], stage, host).places.get(failed.path)
    if not (place and place.is_state and failed.kind):
        return {}
    journal = Journal([failed if step[:2] == failed[:2] else step for step in steps], stage, host)
    _keep_repositories_whole(journal, changes)
    following = (step for step in journal.steps if step.hold == state.WITH_THE_STATE)
    return {step.path: state.WITH_THE_STATE for step in following if step.action in _FILES}


def _keep_repositories_whole(journal: Journal, changes: ChangeSet) -> None:
    if families := state.keep_whole(journal):
        journal.steps = _keep_sources_of_moves(journal.steps, journal.stage)
        families = state.keep_whole(journal)
    export.export(journal, families, changes)


def _hold_dangers(steps: list[Step], stage: Folder, host: Folder, changes: ChangeSet) -> list[Step]:
    git = _Git(stage, host)
    guarded = [
        (Patterns(paths, is_literal), why)
        for paths, is_literal, why in [
            (changes.protected, False, "it is protected"),
            (list(_run_by_git(steps, host)), True, "git runs or includes it"),
        ]
        if paths
    ]

    def reason(step: Step) -> str | None:
        if not step.path or (step.action == "finish" and not step.kind):
            return None
        for patterns, why in guarded:
            if patterns.covers(step.path):
                return why
            # A link above a protected path would choose its content as well.
            if step.action == "put" and patterns.leads_on(step.path) and _is_link(stage, step.path):
                return why
        if step.action == "put" and _shadows_a_module(step.path, changes.import_folders, stage):
            return "nsbox or its caller could import it"
        return git.danger(step) if step.action in ("put", "mkdir") else None

    def judged(step: Step) -> Step:
        if not (why := reason(step)):
            return step
        return step.held(f"{why}, and {step.hold}" if step.hold else why)

    return _keep_sources_of_moves(list(map(judged, steps)), stage)


def _run_by_git(steps: list[Step], host: Folder) -> set[str]:
    """For every working tree that holds a change, or holds the workspace."""
    folders: set[str] = set()
    for step in (step for step in steps if step.kind):
        folders.update(takewhile(lambda above: above not in folders, ancestors(step.path)))
    tops = [os.path.join(host.path, folder) for folder in folders]
    tops += map(str, Path(host.path).parents if folders else ())
    named = (path for top in tops for path in git_paths.run_by_git(top))
    paths = {each for path in named for each in (os.path.normpath(path), os.path.realpath(path))}
    return {path[len(host.path) + 1 :] for path in paths if path.startswith(f"{host.path}/")}


def _keep_sources_of_moves(steps: list[Step], stage: Folder) -> list[Step]:
    """If a moved file is withheld at its new place, it must not vanish from its old one."""
    held = (stage.stat(step.path) for step in steps if step.action == "put" and step.hold)
    moved = {(info.st_size, info.st_mtime_ns) for info in held if info}  # a move keeps both
    if not moved:
        return steps

    def is_source(step: Step) -> bool:
        return (
            step.action == "unlink" and not step.hold and tuple((step.expected or [])[1:3]) in moved
        )

    why = "it was moved to a place that is withheld"
    return [step._replace(hold=why) if is_source(step) else step for step in steps]


def _shadows_a_module(path: str, import_folders: list[str], stage: Folder) -> bool:
    for folder in import_folders:
        if not folder or path.startswith(f"{folder}/"):
            match = _MODULE.fullmatch(path[len(folder) :].lstrip("/"))
            known = match and (match[1] in sys.stdlib_module_names or match[1] in _IMPORTED)
            if match and known and (match[2] or _is_link(stage, path)):
                return True
    return False


def _is_link(folder: Folder, path: str) -> bool:
    info = folder.stat(path)
    return info is not None and stat.S_ISLNK(info.st_mode)


class _Git:
    def __init__(self, stage: Folder, host: Folder) -> None:
        self._stage, self._host = stage, host
        self._is_repository = cache(lambda folder: dirs.is_repository(folder, stage, host))
        self._outside: set[str] = set()  # the folders that are known to be in no git folder

    def danger(self, step: Step) -> str | None:
        path = step.path
        folder, _, name = path.rpartition("/")
        if folder in self._outside and name.lower() != ".git":
            return None
        parts = path.lower().split("/")
        if parts[-1] == ".git" and step.action == "put":
            return None if self._points_inside(path, "gitdir: ") else "it redirects git"
        if ".git" in parts[:-1]:
            inside = parts[parts.index(".git") + 1 :]
        else:
            bare = next(
                (each for each in [*ancestors(path)][::-1] if self._is_repository(each)), None
            )
            if bare is None:
                self._outside.add(folder)
                return None
            inside = parts[len(bare.split("/")) if bare else 0 :]
            if step.kind == "added" and len(inside) == 1 and inside[0] in _MARKERS:
                # Its config may have come in earlier, when the folder was no repository yet.
                planted = any(self._host.stat(join(bare, name)) for name in ("config", "hooks"))
                if planted and not dirs.is_repository(bare, self._host):
                    return "it would make a git repository of a folder with a config or hooks"
        return self._danger_inside(step, inside) if step.action == "put" else None

    def _danger_inside(self, step: Step, parts: list[str]) -> str | None:
        path, name = step.path, parts[-1]
        if _is_link(self._stage, path):
            return "it is a link inside a git repository"
        # A submodule's repository lies within its parent's, under a name that people choose.
        above = [*ancestors(path)][: len(parts) - 1]
        depth = next((n for n, folder in enumerate(above, 1) if self._is_repository(folder)), 0)
        if depth and parts[0] == "modules" and not self._is_hooks_folder(above[depth - 1 :]):
            parts = parts[-depth:]
        elif depth:
            parts = ["", *parts]
        if parts[0] in _FREE_NAMES:
            return None
        if ("hooks" in parts or self._poses_as_a_hook(path)) and not name.endswith(".sample"):
            return "it is a git hook"
        if name == "commondir" and not self._points_inside(path, ""):
            return "it redirects git"
        if name not in ("config", "config.worktree", "git-rebase-todo"):
            return None
        if (content := dirs.content(self._stage, path)) is None:
            return "it is not a plain git file"
        if name == "git-rebase-todo":
            return "it makes git run a command" if _RUNS_A_COMMAND.search(content) else None
        folder = path.rpartition("/")[0]
        old = dirs.content(self._host, path) or b""
        key = config.first_danger(old, content, lambda to: self._resolve(folder, to) is not None)
        return f"the git setting {key[:80]} could run a command" if key else None

    def _is_hooks_folder(self, folders: list[str]) -> bool:
        """Whether one of these is where a repository keeps its hooks, whatever else it poses as."""
        pairs = (folder.rpartition("/") for folder in folders)
        return any(
            name.lower() == "hooks" and self._is_repository(above) for above, _, name in pairs
        )

    def _poses_as_a_hook(self, path: str) -> bool:
        """A repository that is itself called "hooks" has no program at its top."""
        info = self._stage.stat(path)
        return path.lower().split("/")[-2:-1] == ["hooks"] and bool(info and info.st_mode & 0o111)

    def _points_inside(self, path: str, lead: str) -> bool:
        """A worktree's or submodule's pointer is fine if it leads to a place that is checked."""
        text = os.fsdecode(dirs.content(self._stage, path) or b"").removesuffix("\n")
        if not text.startswith(lead) or not text.isprintable():
            return False
        target = self._resolve(path.rpartition("/")[0], text.removeprefix(lead))
        _, in_git, below = f"/{target or ''}/".lower().partition("/.git/")
        return bool(in_git) and below.partition("/")[0] in ("", "modules", "worktrees")

    def _resolve(self, folder: str, target: str) -> str | None:
        """The path in the workspace that `target` names, unless it leaves or passes a link."""
        if target.startswith("/"):
            tops = (f"{top}/" for top in ("/workspace", self._host.path))
            if not (top := next(filter(f"{target}/".startswith, tops), None)):
                return None
            folder, target = "", target[len(top) :]
        for name in target.split("/"):
            if name == ".." and not folder:
                return None
            if name not in ("", "."):
                folder = folder.rpartition("/")[0] if name == ".." else join(folder, name)
                if len(name) > 200 or any(
                    _is_link(side, folder) for side in (self._stage, self._host)
                ):
                    return None
        return folder
