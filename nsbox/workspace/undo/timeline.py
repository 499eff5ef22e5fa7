"""The snapshots of one sandbox on a live workspace."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from nsbox.errors import PolicyError
from nsbox.plan import setid
from nsbox.policy.model import Policy
from nsbox.result import Change


class Found(NamedTuple):
    """What the walk for the first snapshot has seen, so that nobody else has to walk."""

    privileged: list[str]  # as `plan.setid.privileged_files` gives them
    repositories: list[str]  # the folders with an entry `.git` or `HEAD`, from the workspace on


class Timeline:
    def __init__(self, workspace: str, policy: Policy, say: Callable[[str], None]) -> None:
        self._workspace = workspace
        self.found = Found(list(setid.privileged_files(workspace)), self.repositories_now())
        self.warnings = ["a live workspace has no snapshots"]

    def repositories_now(self) -> list[str]:
        return [
            top[len(self._workspace) + 1 :]
            for top, folders, files in os.walk(self._workspace)
            if {".git", "head"} & {name.lower() for name in (*folders, *files)}
            and "/.git/" not in f"{top[len(self._workspace) :]}/"
        ]

    def start(self, run_id: str, about: dict[str, Any]) -> None:
        pass

    def finish(self) -> tuple[list[Change], str | None]:
        """The run's changes, and a sentence on how to undo them."""
        return [], None

    def close(self) -> None:
        pass

    def checkpoint(self) -> int:
        raise PolicyError(self.warnings[0])

    def rollback(self, mark: int | None) -> None:
        raise PolicyError(self.warnings[0])

    def diff(self, lines: bool) -> tuple[list[Change], list[str]]:
        raise PolicyError(self.warnings[0])

    def commit(self) -> list[Change]:
        """Make the present state the one that `diff` and a plain `rollback` start from."""
        return []
