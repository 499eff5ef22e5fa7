"""Finding h11 and dnspython without `sys.path`, which may begin with a workspace."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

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
    for name in folders.keys() - sys.modules.keys():
        spec = PathFinder.find_spec(name, [folders[name]])
        if not (spec and spec.loader):
            raise SetupError(f"{name} is no longer in {folders[name]}")
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
