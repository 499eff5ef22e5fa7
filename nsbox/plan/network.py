"""What a plan needs for the policy's network."""

from __future__ import annotations

import os
from typing import Any

from nsbox.plan.shares import Shares
from nsbox.plan.tree import Tree
from nsbox.policy.layers import Effective

_FETCHERS = (
    rb"\b(curl|wget|ssh|scp|npx|uvx|(pip[\d.]*|uv|poetry|npm|pnpm|yarn|cargo|gem|bundle|go|apt"
    rb"|apt-get|git) +(-\S+ +)*(install|download|add|sync|ci|fetch|get|update|clone|pull|push))\b"
)
_COMPLAINTS = (
    *(b"Temporary failure in name resolution", b"Temporary failure resolving", b"EAI_AGAIN"),
    *(b"Could not resolve host", b"Network is unreachable", b"UnknownHostException"),
)
_PRESETS = {
    b"pip": "@pip",
    b"uv": "@pip",
    b"poetry": "@pip",
    b"np": "@npm",
    b"pnpm": "@npm",
    b"yarn": "@npm",
    b"cargo": "@cargo",
    b"gem": "@gem",
    b"bundle": "@gem",
    b"apt": "@apt",
    b"git": "@git",
}


class Access:
    def __init__(self, effective: Effective) -> None:
        policy = effective.policy
        network = policy.network
        self.spec: Any = None  # plain data for init and the gateway, if they have anything to do
        self.own_namespace = network.mode != "host"
        self.env: dict[str, str] = {}  # the user's own variables win
        self.enforced: dict[str, Any] = {"network": network.mode if policy.level else "host"}
        self.warnings: list[str] = []
        self._files: dict[str, bytes] = {}
        if network.mode != "none" or network.forward or network.publish:
            from nsbox.network.provision import Provision

            given = Provision(policy)
            self.spec, self.env, self.warnings = given.spec, given.env, given.warnings
            self.enforced |= given.enforced
            self._files = given.files

    def furnish(self, tree: Tree, shares: Shares) -> None:
        """Add the files that clients need to the root."""
        for path, content in self._files.items():
            tree.add("file", path, content)


def hints(argv: list[bytes], enforced: dict[str, Any], complaint: bytes) -> list[str]:
    """Warnings for a command that has failed. `complaint` is the end of its error output."""
    if enforced["network"] != "none":
        return []
    import re

    fetcher = re.search(_FETCHERS, b" ".join([os.path.basename(argv[0]), *argv[1:]])[:4096])
    if not (fetcher or any(sign in complaint for sign in _COMPLAINTS)):
        return []
    named = [_PRESETS[start] for start in _PRESETS if fetcher and fetcher[0].startswith(start)]
    flag = f"--allow-host {named[0] if named else 'HOST'}"
    return [f"the sandbox has no network; if the command needs one, {flag} gives it"]
