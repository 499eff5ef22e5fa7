"""What `@pip` and the like stand for. This runs in the caller, when a sandbox is planned."""

from __future__ import annotations

import os
import time
import tomllib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nsbox.errors import PolicyError
from nsbox.gateway import libraries
from nsbox.plan.presets.additions import Found
from nsbox.system import folders

_FRESH_FOR = 300.0  # asking takes a second, and a program may start many sandboxes
_recent: dict[str, tuple[float, Found]] = {}


def expand(
    names: list[str], spec: Mapping[str, Any], untrusted: list[str], own_root: bool
) -> list[Found]:
    """`untrusted` are the folders that sandboxes can write to. `own_root`: an image or rootfs."""
    with open(folders.shipped("profiles", "hosts.toml"), "rb") as file:
        lists = tomllib.load(file)
    found = [Found(hosts=lists[name]) for name in names if name in lists]
    if asked := [name for name in names if name not in lists]:
        libraries.load(spec["libraries"])
        # Threads also leave alone any event loop of the caller's.
        with ThreadPoolExecutor(len(asked)) as pool:
            found += pool.map(lambda name: _ask(name, spec, untrusted, own_root), asked)
    return found


def _ask(name: str, spec: Mapping[str, Any], untrusted: list[str], own_root: bool) -> Found:
    from nsbox.plan.presets import apt, managers
    from nsbox.plan.presets.index import Survey
    from nsbox.plan.presets.package_manager import Asker

    key, now = repr((name, spec, untrusted, own_root, os.environ.copy())), time.monotonic()
    for old, (when, _) in list(_recent.items()):
        if now - when > _FRESH_FOR:
            _recent.pop(old, None)
    if known := _recent.get(key):
        return known[1]
    survey = Survey(name, spec, own_root)
    try:
        {**managers.BY_NAME, "apt": apt.survey}[name](Asker(untrusted), survey)
        if not (survey.found.hosts or survey.found.forward):
            raise ValueError("the package manager has no HTTP source")
    except (ValueError, OSError) as error:
        raise PolicyError(f"@{name}: {error}; or name the hosts with --allow-host") from None
    if not survey.incomplete:
        _recent[key] = now, survey.found
    return survey.found
