"""The files that the host's own git settings would run or include, wherever they lie."""

from __future__ import annotations

import os
from collections.abc import Iterator

from nsbox.linux.paths import read_regular
from nsbox.workspace import gitconfig

_LARGEST = 1 << 20
_MOST_CONFIGS = 32


def _read(path: str) -> bytes:
    """What is read here only ever adds protection, so it may follow links."""
    try:
        return read_regular(os.fsencode(os.path.realpath(path)), _LARGEST)
    except (OSError, ValueError):
        return b""


def _pointer(path: str, lead: bytes) -> str | None:
    line = _read(path).partition(b"\n")[0]
    if not line or not line.startswith(lead) or b"\0" in line:
        return None
    return os.path.join(os.path.dirname(path), os.fsdecode(line[len(lead) :].strip()))


def run_by_git(top: str) -> Iterator[str]:
    """For the working tree at `top`, if it is one: its hooks folders, linked hooks and includes."""
    if not os.path.lexists(git := os.path.join(top, ".git")):
        return
    git = _pointer(git, b"gitdir:") or git
    common = _pointer(f"{git}/commondir", b"") or git
    xdg = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    configs = ["/etc/gitconfig", os.path.expanduser("~/.gitconfig"), f"{xdg}/git/config"]
    configs += [f"{common}/config", f"{git}/config.worktree"]
    hooks = [f"{common}/hooks"] if os.path.islink(f"{common}/hooks") else []
    for config in configs:  # which grows
        for entry in gitconfig.parse(_read(config)):
            value = os.path.expanduser(entry.path.partition("\0")[0])
            if entry.name == "core.hookspath":
                hooks.append(os.path.normpath(os.path.join(top, value)))
            elif entry.key == "path" and entry.section in ("include", "includeif"):
                yield (included := os.path.join(os.path.dirname(config), value))
                configs += [included] if len(configs) < _MOST_CONFIGS else []
    # Husky's hooks, in .husky/_, run the scripts in the folder above.
    yield from (folder.removesuffix("/_") for folder in hooks)
    for folder in *hooks, f"{common}/hooks":
        names = os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
        yield from filter(os.path.islink, (os.path.join(folder, name) for name in names))
