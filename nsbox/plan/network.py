"""What a plan needs for the policy's network."""

from __future__ import annotations

from typing import Any

from nsbox.plan.shares import Shares
from nsbox.plan.tree import Tree
from nsbox.policy.layers import Effective


class Access:
    def __init__(self, effective: Effective) -> None:
        self.spec: Any = None  # plain data for init and the gateway, if they have anything to do
        self.own_namespace = True
        self.env: dict[str, str] = {}  # the user's own variables win
        self.enforced: dict[str, Any] = {}
        self.warnings: list[str] = []

    def furnish(self, tree: Tree, shares: Shares) -> None:
        """Add the files that clients need to the root."""


def hints(argv: list[bytes], enforced: dict[str, Any], complaint: bytes) -> list[str]:
    """Warnings for a command that has failed. `complaint` is the end of its error output."""
    return []
