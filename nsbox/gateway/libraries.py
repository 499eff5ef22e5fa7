"""Finding h11 and dnspython without `sys.path`, which may begin with a workspace."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from nsbox.errors import SetupError

_PACKAGES = {"h11": "h11", "dns": "dnspython"}


def locate(beside: str) -> dict[str, str]:
    """The folder that holds each package. `beside` is one that holds another dependency."""
    sites = [p for p in sys.path if isinstance(p, str) and p.endswith("-packages") and p[0] == "/"]
    found = {}
    for name, project in _PACKAGES.items():
        homes = [top for top in (beside, *sites) if os.path.isfile(f"{top}/{name}/__init__.py")]
        if not homes:
            raise SetupError(f"a network needs {project}; install it where nsbox is installed")
        found[name] = homes[0]
    return found


def load(folders: Mapping[str, str]) -> None:
    """Import those packages, and make nothing else in their folders importable."""

    class Finder:
        @staticmethod
        def find_spec(name: str, *_: object) -> ModuleSpec | None:
            return PathFinder.find_spec(name, [folders[name]]) if name in folders else None

    finder: Any = Finder
    sys.meta_path.insert(0, finder)  # an ordinary import, as the caller's other threads may race
    try:
        for name in folders:
            import_module(name)
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]
