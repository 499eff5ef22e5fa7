"""Applying a repository's state whole, or withholding it whole.

HEAD, the index, refs, logs and objects refer to each other. With some of them applied, the next
commit on the host can undo the sandbox's, or a branch can lack its objects. Hooks and settings are
not part of the state. The holds made here follow from others, so they are worked out afresh each
time that a journal is carried out.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from nsbox.git import dirs
from nsbox.system.folder_handle import ancestors, join
from nsbox.workspace.staged_git import refs
from nsbox.workspace.staged_git.journal import Journal
from nsbox.workspace.store import Step

WITH_THE_STATE = "it goes with a git repository's state, which is withheld whole"


def keep_whole(journal: Journal) -> set[str]:
    """Returns the families of repositories that are withheld."""
    withheld: set[str] = set()
    while found := {*_with_a_held_part(journal), *_with_a_held_file(journal)} - withheld:
        withheld |= found
        paths = {path for path, place in journal.places.items() if place.family in found}
        for family, repository, checkout in _checkouts(journal):
            if family in found and _rewrites_files(journal, repository, checkout):
                paths.update(_tracked(journal, checkout))
        journal.steps = [
            step._replace(hold=step.hold or WITH_THE_STATE) if step.path in paths else step
            for step in journal.steps
        ]
    return withheld


def _checkouts(journal: Journal) -> list[tuple[str, str, str]]:
    places = (place for changed in journal.changed.values() for place in changed.values())
    return list(dict.fromkeys(place[:3] for place in places if place.is_state))


def _with_a_held_part(journal: Journal) -> Iterator[str]:
    for step in journal.steps:
        place = journal.places.get(step.path) if step.hold else None
        if place and place.is_state and (step.kind or step.action != "finish"):
            yield place.family


def _files(journal: Journal, top: str) -> dict[str, Step]:
    """The steps in a working tree, by their paths in it."""
    return {
        name: step
        for step in journal.steps
        if step.action != "finish" and step.path not in journal.places
        if (name := dirs.below(step.path, top))
    }


def _with_a_held_file(journal: Journal) -> Iterator[str]:
    """If a commit arrived without its file, the next `git commit -a` would undo it."""
    held = [s.path for s in journal.steps if s.hold and s.action not in ("finish", "rmdir")]
    if not (held := [path for path in held if path not in journal.places]):
        return
    for family, _, checkout in _checkouts(journal):
        if not journal.survives(checkout) or (top := journal.working_tree(checkout)) is None:
            continue
        if names := {name for path in held if (name := dirs.below(path, top))}:
            restaged = journal.restaged(checkout)
            if restaged is None or any(
                each in names for name in restaged for each in (name, *ancestors(name))
            ):
                yield family


def _rewrites_files(journal: Journal, repository: str, checkout: str) -> bool:
    """Whether git itself has written the working tree, as a checkout, merge or stash does.

    After mere commits its files are the command's own edits, which stand as uncommitted ones.
    """
    if _is_new(journal, checkout):
        return os.path.basename(checkout) != ".git"  # a worktree or submodule needs its git folder
    changed = journal.changed[repository]
    if "refs/stash" in refs.moved(journal, repository):
        return True
    if any(join(checkout, name) in changed for name in ("MERGE_MSG", "SQUASH_MSG")):
        return True
    if (log := join(checkout, "logs/HEAD")) not in changed:
        unlogged = not journal.host.stat(log)
        return unlogged and any(place.is_ref or place.name == "HEAD" for place in changed.values())
    plain = "commit:", "commit (amend):", "commit (initial):"
    entries = refs.new_log_entries(journal, log)
    return any(old != new and not message.startswith(plain) for old, new, message in entries)


def _is_new(journal: Journal, checkout: str) -> bool:
    moved = join(checkout, "gitdir") in journal.written
    return moved or not journal.host.stat(join(checkout, "HEAD"))


def _tracked(journal: Journal, checkout: str) -> list[str]:
    """The changed paths that either side's index has, or all if one cannot be read."""
    if (top := journal.working_tree(checkout)) is None:
        return []
    files = _files(journal, top)
    old, new = journal.index(journal.host, checkout), journal.index(journal.stage, checkout)
    if old is None or new is None or _is_new(journal, checkout):
        return [step.path for step in files.values()]
    names = {os.fsdecode(entry.name) for entry in (*old, *new)} & files.keys()
    folders = {above for name in names for above in ancestors(name) if above in files}
    return [files[name].path for name in names | folders]


def in_safe_order(journal: Journal) -> list[Step]:
    """New objects first and removed ones last, so that no ref ever lacks its objects.

    The rest of the state comes right after the new objects, to leave the host's git little time.
    """
    families = {place.family for place in journal.places.values()}
    # Where a file takes a folder's place, or the reverse, the steps depend on their order.
    replaced = (s.path for s in journal.steps if s.action in ("unlink", "rmdir") and not s.kind)
    families -= {journal.places[path].family for path in replaced if path in journal.places}
    families = set(filter(journal.survives, families))

    def rank(step: Step) -> int:
        place = journal.places.get(step.path)
        if not (place and place.family in families) or step.action == "finish":
            return 3
        if step.action == "mkdir" or (place.is_object and step.action == "put"):
            return 0
        return 2 if place.is_object or step.action == "rmdir" else 1

    return sorted(journal.steps, key=rank)
