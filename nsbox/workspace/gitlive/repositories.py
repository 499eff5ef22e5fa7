"""The git repositories of one sandbox on a live workspace."""

from __future__ import annotations

import os
from collections.abc import Callable

from nsbox.errors import PolicyError
from nsbox.plan.paths import trace
from nsbox.plan.shares import Shares
from nsbox.plan.tree import Tree
from nsbox.policy.model import Policy


class Repositories:
    def __init__(
        self, workspace: str, found: list[str], policy: Policy, say: Callable[[str], None]
    ) -> None:
        if policy.filesystem.protected:
            raise PolicyError("a live workspace cannot protect paths")
        self._folders = [os.path.join(workspace, folder, ".git") for folder in found]

    def place(self, tree: Tree, shares: Shares, env: dict[str, str]) -> None:
        for folder in self._folders:
            shares.freeze(trace(folder))

    def start(self) -> None:
        pass

    def catch_up(self, found: Callable[[], list[str]]) -> list[str]:
        """Returns warnings."""
        return []

    def finish(
        self, found: Callable[[], list[str]], violation: bool
    ) -> tuple[str | None, list[str]]:
        """Returns why something did not take effect on the host, if so, and warnings."""
        return None, []

    def close(self) -> None:
        pass
