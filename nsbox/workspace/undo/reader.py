"""`looking`, with a helper process for what the caller cannot do itself.

An owner can close its files to itself, but passes every check on them in a user namespace of its
own. And a caller would lose its POSIX locks on a file, as on an open database, by reading it.
"""

from __future__ import annotations

import os
from typing import Any, Self

from nsbox.errors import SetupError
from nsbox.protocol.helper import Helper
from nsbox.workspace.undo import looking
from nsbox.workspace.undo.entries import Entry
from nsbox.workspace.undo.looking import RECENT, Listing, Saver
from nsbox.workspace.undo.objects import NoRoom, Objects


class Reader:
    def __init__(self, top: int, objects: Objects | None = None) -> None:
        self._top, self._objects = top, objects
        self._saver = Saver(top, objects) if objects else None
        self._helpers: dict[bool, Helper] = {}  # by whether it overrides permissions
        self._holds_locks: bool | None = None
        self.refused: set[bytes] = set()  # the folders that are closed to the caller

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._helpers:
            (helper := self._helpers.popitem()[1]).stop()
            helper.close()

    def look(self, path: bytes, old: Listing | None, thorough: bool) -> Listing:
        try:
            return looking.look(self._top, path, old, thorough)
        except PermissionError:
            self.refused.add(path)
            if not self._may_override(path):
                raise
        new = Listing(*self._ask(True, "look", path, thorough))
        return old if old and new == old and RECENT not in (new.ctime, *new.ctimes) else new

    def entry(self, path: bytes, largest: int) -> Entry | None:
        assert self._saver
        if self._holds_locks is None:
            from nsbox.workspace.writers import caller_has_a_lock_in

            self._holds_locks = caller_has_a_lock_in(os.readlink(f"/proc/self/fd/{self._top}"))
        try:
            if not self._holds_locks:
                return self._saver.entry(path, largest)
            found = self._ask(False, "entry", path, largest)
        except PermissionError:
            if not self._may_override(path):
                raise
            found = self._ask(True, "entry", path, largest)
        return Entry(*found) if found else None

    def skip(self, path: bytes, why: str) -> Entry | None:
        assert self._saver
        return self._saver.skip(path, why)

    def _may_override(self, path: bytes) -> bool:
        if not os.geteuid():
            return False
        try:
            return os.lstat(path or b".", dir_fd=self._top).st_uid == os.geteuid()
        except PermissionError:  # it is below a closed folder
            return True

    def _ask(self, overriding: bool, *request: object) -> Any:
        objects = self._objects
        counts = (objects.added, objects.allowance) if objects else (0, None)
        is_new = overriding not in self._helpers
        if is_new:
            self._helpers[overriding] = Helper("workspace.undo", {})
        helper = self._helpers[overriding]
        try:
            if is_new:
                helper.channel.send(overriding, [self._top, *([objects.fd] if objects else [])])
            helper.channel.send((counts, *request))
            (answer, added, error), _ = helper.channel.receive()
        except (EOFError, ConnectionError):
            raise SetupError(f"the helper for the snapshot died: {helper.stderr_tail()}") from None
        if objects:
            objects.added = added
        if error:
            no_room, *facts = error
            raise NoRoom(*facts) if no_room else OSError(*facts)
        return answer
