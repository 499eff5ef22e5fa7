"""What the state folder holds about git, and what the user is told.

    git/runs/ID/record.json   what the next run has to finish if this one is killed
    git/runs/ID/...           the private copies of git folders
    git/kept/ID/              what did not go to the host, for the user to look at and delete
    git/deleted-refs          each branch and tag that a sandbox has deleted, with its last id

A run's folder is locked for as long as its caller lives.
"""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from nsbox.system import forks, state, waiting
from nsbox.system.folder_handle import remove_tree
from nsbox.workspace.live_git import trees
from nsbox.workspace.live_git.side import Side

RUNS = "git/runs"
_RECORD = "record.json"
_MOST_MESSAGES = 50
_MOST_DELETIONS = 4 << 20  # bytes, in each of two files
_SETTING_UP = 600  # seconds for which a folder may lack both a record and a lock


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


class Run:
    def __init__(self, say: Callable[[str], None], id: str | None = None) -> None:
        """With an id, it takes over that one, or raises BlockingIOError if its caller lives."""
        self.id, self._say = id or os.urandom(8).hex(), say
        self.folder = os.path.join(state.folder(RUNS), self.id)
        self.kept = state.path_of(f"git/kept/{self.id}")
        if not id:
            state.make_private(self.folder)
        self._held = forks.Descriptor(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if id:
                fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            else:
                waiting.flock(self._held, fcntl.LOCK_EX, "looking for killed runs")
        except BaseException:
            self._held.close()
            raise
        self._lock = threading.Lock()
        self._told: set[str] = set()
        self._errors: list[str] = []
        self._warnings: list[str] = []
        self._mentioned: list[str] = []

    @classmethod
    def abandoned(cls, say: Callable[[str], None]) -> Iterator[tuple[Run, dict[str, Any]]]:
        """Each with its record. Close it."""
        for id in sorted(os.listdir(state.path_of(RUNS))):
            try:
                run = cls(say, id)
            except (BlockingIOError, FileNotFoundError, NotADirectoryError):
                continue
            try:
                record = state.load(os.path.join(run.folder, _RECORD))
            except FileNotFoundError:  # its sandbox never started, or all is done
                is_old = time.time() - os.fstat(run._held.fileno()).st_mtime > _SETTING_UP
                run.close(remove=is_old)
            except BaseException:
                run.close(remove=False)
                raise
            else:
                yield run, record

    def save(self, record: dict[str, Any]) -> None:
        state.save(os.path.join(self.folder, _RECORD), record)

    def close(self, remove: bool) -> None:
        try:
            if remove:
                with suppress(FileNotFoundError):
                    os.unlink(_RECORD, dir_fd=self._held.fileno())
                remove_tree(self.folder)
        finally:
            self._held.close()

    def subfolder(self, name: str) -> str:
        state.make_private(path := os.path.join(self.folder, name))
        return path

    # Messages. One about a state is given once; with `again`, it is about an event.

    def _add(self, message: str, to: list[str], again: bool) -> bool:
        with self._lock:
            if message in (to if again else self._told):
                return False
            if len(to) < _MOST_MESSAGES:
                self._told.add(message)
                to.append(message)
            elif len(to) == _MOST_MESSAGES:
                to.append("more has happened to git's files than is listed")
            return len(to) <= _MOST_MESSAGES

    def warn(self, message: str, again: bool = False, at_once: bool = False) -> None:
        if self._add(message, self._warnings, again) and at_once:
            self._say(message)

    def mention(self, message: str) -> None:
        """What no longer matters once the sandbox has ended."""
        if self._add(message, self._mentioned, again=False):
            self._say(message)

    def fail(self, message: str, again: bool = False) -> None:
        """Something that the command did has not taken effect on the host."""
        if self._add(message, self._errors, again):  # a shell may stay open for hours
            self._say(message)

    def news(self) -> tuple[list[str], list[str]]:
        """The errors and the warnings since the last call."""
        with self._lock:
            found = self._errors[:], self._warnings[:]
            del self._errors[:], self._warnings[:]
        return found

    # What is kept for the user

    def _kept_side(self) -> Side:
        state.make_private(self.kept)
        return Side(os.path.realpath(self.kept))

    def place_for(self, name: str) -> str:
        """A free path, whose folder exists."""
        with self._kept_side() as kept:
            return os.path.join(kept.path, _free(kept, name))

    def keep_data(self, name: str, data: bytes) -> str:
        """Of one name, the latest."""
        with self._kept_side() as kept:
            kept.put(_flat(name), data)
        return os.path.join(self.kept, _flat(name))

    def take(self, side: Side, path: str, name: str) -> None:
        """Move it here, whatever it is."""
        trees.unlock_way(side, path)
        with self._kept_side() as kept, side.parent(path) as (folder, last):
            free = _free(kept, name)
            try:
                os.rename(last, free, src_dir_fd=folder, dst_dir_fd=kept.fd)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                try:
                    trees.unlock_all(side, path)
                    trees.copy(side, path, kept, free)
                finally:  # a full disk is no reason to leave it armed
                    side.remove(path)

    def note_deletion(self, git: str, ref: str, id: str) -> None:
        path = state.path_of("git/deleted-refs")
        with open(path, "ab") as file:
            when = time.strftime("%Y-%m-%dT%H:%M:%S")
            file.write(os.fsencode(f"{when} {id} {ref} {git.rstrip('/')}\n"))
            if file.tell() > _MOST_DELETIONS:
                os.replace(path, f"{path}.old")


def _flat(name: str) -> str:
    """So that no folder there is a repository, or lies behind a link."""
    return os.fsdecode(os.fsencode(name.strip("/").replace("/", "_"))[-200:]).lstrip(".") or "git"


def _free(kept: Side, name: str) -> str:
    return f"{flat}.{os.urandom(4).hex()}" if kept.stat(flat := _flat(name)) else flat
