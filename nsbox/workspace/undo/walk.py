"""The one walk over a live workspace: for its snapshot, its privileged programs and repositories.

A folder is listed again only if its ctime has moved.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Mapping

from nsbox.plan import setid
from nsbox.system import folders
from nsbox.system.folder_handle import ABSENT
from nsbox.system.linux import kernelfs
from nsbox.system.properties import cached_property
from nsbox.workspace.undo.entries import Entry, identity, join, split
from nsbox.workspace.undo.looking import CACHE, GIT_FOLDER, REPOSITORY, Listing, names
from nsbox.workspace.undo.reader import Reader

_PATH_MAX, _NAME_MAX = 4096, 255
_WITHIN = "within a skipped folder"


def _own_folders(workspace: str) -> frozenset[bytes]:
    """nsbox's own, if they lie in the workspace. No sandbox sees them."""
    own = map(os.path.realpath, (*folders.state(), *folders.user_config(), folders.SYSTEM_CONFIG))
    inside = (path[len(workspace) + 1 :] for path in own if path.startswith(f"{workspace}/"))
    return frozenset(map(os.fsencode, inside))


class Walk:
    """`known` and `saved` are the listings and the folders' entries of the last snapshot."""

    def __init__(
        self,
        reader: Reader,
        workspace: str,
        known: Mapping[bytes, Listing],
        saved: Mapping[bytes, Entry],
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self._reader, self._workspace, self._tick = reader, workspace, tick
        self.own = _own_folders(workspace)
        self._known, self._saved = known, saved
        self.listings: dict[bytes, Listing] = {}  # each folder comes before those in it
        self.covered: list[bytes] = []  # the folders whose files belong in a snapshot, likewise
        self.skipped: dict[bytes, Entry] = {}  # the other folders directly in those
        self._unlisted: set[bytes] = set()

    def go(self, files: bool, all_files: bool) -> None:
        """Look at every folder, at the `files` of covered ones, or even at `all_files`."""
        pending, look, known = [(b"", True)], self._reader.look, self._known
        while pending:
            path, in_covered = pending.pop()
            self._tick()
            try:
                listing = look(path, known.get(path), all_files or (files and in_covered))
            except OSError as error:
                if error.errno in kernelfs.SHORTAGES or not path:
                    raise
                if error.errno not in ABSENT:
                    self._unlisted.add(path)
                    if in_covered:
                        self.skipped[path] = Entry(stat.S_IFDIR, skipped="closed")
                continue
            self.listings[path] = listing
            why = self._why_skipped(path, listing) if in_covered and files else _WITHIN
            if not why:
                self.covered.append(path)
            elif why != _WITHIN:
                which = identity(listing.inode, listing.born)
                self.skipped[path] = Entry(stat.S_IFDIR, content=which, skipped=why)
            if listing.folders and (files or all_files or not _is_dot_git(path)):
                below = (join(path, name) for name in names(listing.folders))
                pending += [(each, not why) for each in below if each not in self.own]

    def _why_skipped(self, path: bytes, listing: Listing) -> str:
        if _is_dot_git(path):
            return "git"
        if listing.signs & GIT_FOLDER:
            why = "git"
        elif path and (listing.signs & CACHE or split(path)[1] == b"node_modules"):
            why = "cache"
        else:
            return ""
        # Any command can plant these signs, so they do not count where files have been saved.
        if path in self._saved and self._saved[path].skipped:
            if (old := self._known.get(path)) and old[:2] == listing[:2]:
                return why
        elif self._had_files(path):
            return ""
        was_renamed = listing.born and listing[:2] in self._folders_with_files
        return "" if was_renamed or path in self._tracked else why

    @cached_property
    def _tracked(self) -> set[bytes]:
        from nsbox.workspace.undo import tracked

        return tracked.folders(self._workspace)

    def _had_files(self, path: bytes) -> bool:
        entry, listing = self._saved.get(path), self._known.get(path)
        return bool(entry and not entry.skipped and listing and (listing.files or listing.folders))

    @cached_property
    def _folders_with_files(self) -> set[tuple[int, int]]:
        """By what a rename keeps."""
        return {self._known[path][:2] for path in self._saved if self._had_files(path)}

    def repositories(self) -> list[str]:
        """With the folders that cannot be listed, since they might hold one."""
        found = {path for path, listing in self.listings.items() if listing.signs & REPOSITORY}
        found |= self._unlisted | self._reader.refused
        return sorted(os.fsdecode(path) for path in found if b"/.git/" not in b"/%s/" % path)

    def privileged(self) -> list[str]:
        """After a walk over all files."""
        workspace = self._workspace
        longest = len(os.fsencode(workspace)) + max(map(len, self.listings)) + _NAME_MAX + 2
        if self._reader.refused or self._unlisted or longest >= _PATH_MAX:
            return list(setid.privileged_files(workspace))  # it has its own rules for these
        return [
            os.path.join(workspace, os.fsdecode(join(path, name)))
            for path, listing in self.listings.items()
            for name in listing.privileged
        ]


def _is_dot_git(path: bytes) -> bool:
    return path[-5:].lower() in (b".git", b"/.git")
