"""The interpreters of a project's own virtualenvs.

A sandbox can write their links and pyvenv.cfg. So these only choose among the caller's toolchains,
and nothing is shown because they name it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress

from nsbox.plan import python
from nsbox.plan.toolchains.discovery import Survey
from nsbox.system.linux.paths import read_regular
from nsbox.system.paths import host_link, within

_USUAL = ".venv", "venv", "env", ".env"


def add(survey: Survey, workspace: str, path: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each virtualenv whose interpreter is not shown, and the folder that it names."""
    active = [os.path.dirname(entry) for entry in path if within(entry, workspace)]
    for venv in dict.fromkeys([*active, *(f"{workspace}/{name}" for name in _USUAL)]):
        try:
            home = python.home_of(venv)
        except (OSError, ValueError):
            continue
        targets = (host_link(f"{venv}/bin/{name}") or "" for name in ("python", "python3"))
        named = [*filter(os.path.isabs, targets), home]
        allowed = [_allow(survey, each) for each in named]
        if not all(allowed):
            yield venv, home


def _allow(survey: Survey, path: str) -> bool:
    # With "..", the links of any folder could be brought in on the way.
    if "\0" in path or ".." in path.split("/") or not (way := survey.trace(path)):
        return False
    survey.use_manager_of(way.real)
    for prefix in () if survey.covers(way.real) else _conda_environments(survey):
        if within(way.real, f"{prefix}/bin"):
            survey.add_installation(f"{prefix}/bin")
    # A folder such as ~/.local/bin is there for its links, without being shown as a whole.
    on_the_way = any(os.path.dirname(link) == way.real for link in survey.links)
    if allowed := survey.covers(way.real) or survey.is_untrusted(way.real) or on_the_way:
        survey.links |= way.links
    return allowed


def _conda_environments(survey: Survey) -> list[str]:
    with suppress(OSError):
        if not survey.is_untrusted(listing := f"{survey.home}/.conda/environments.txt"):
            return os.fsdecode(read_regular(os.fsencode(listing), 1 << 16)).splitlines()
    return []
