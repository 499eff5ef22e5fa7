"""Telling the user how long work is going."""

from __future__ import annotations


class Progress:
    """This one says nothing. The command line has its own."""

    def begin(self, task: str) -> None:
        """The task before it is done."""

    def advance(self, size: int, files: int = 0) -> None:
        """More bytes and files of the current task are done."""

    def note(self, message: str) -> None:
        """Something that the user should know."""
