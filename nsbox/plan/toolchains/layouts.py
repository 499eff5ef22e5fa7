"""Telling programs and their installations from the user's other files, by looking only."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from nsbox.system.linux.paths import read_regular

_CODE = "bin sbin lib lib64 libexec include"
# By a file that only such an installation has.
_KINDS = {
    "pyvenv.cfg": f"{_CODE} pyvenv.cfg share etc/jupyter",
    "conda-meta": f"{_CODE} share ssl etc condabin compiler_compat *-conda-linux-gnu go envs opt",
    "pkg/tool": f"{_CODE} pkg src api misc VERSION go.env",
    "lib/jvm.cfg": f"{_CODE} conf jmods release",
    "jre/lib": f"{_CODE} jre release",
    "bin/m2.conf": f"{_CODE} boot conf",
}
_LIBRARIES = "*.so", "*.so.*", "*.jar", "python*", "pypy*", "node_modules", "rustlib", "perl5"
# What may hold a token, or an index's address with its password.
_PRIVATE = frozenset(
    """
    .condarc condarc condarc.d .mambarc conda-meta pkgs .npmrc npmrc .yarnrc yarnrc .yarnrc.yml
    pip.conf .pypirc uv.toml uv-receipt.toml pipx_metadata.json .netrc netrc auth.json auth.toml
    credentials credentials.toml credentials.json .gemrc gemrc settings.xml settings-security.xml
    gradle.properties init.d .env .git .git-credentials gitconfig env_vars.d
    """.split()  # noqa: SIM905
)
_SETTINGS = "", "/etc", "/etc/conda", "/conf"


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def fits(name: str, pattern: str) -> bool:
    """Without fnmatch, whose regular expressions are slow to compile."""
    first, *rest = pattern.split("*")
    if not rest:
        return name == pattern
    return name.startswith(first) and name.endswith(rest[-1]) and all(p in name for p in rest)


def matches(folder: str, patterns: str) -> Iterator[str]:
    """The entries that exist. None lies behind a link, and a * skips names with a dot first."""
    for pattern in patterns.split():
        first, _, rest = pattern.partition("/")
        listed = (name for name in names_in(folder) if name[0] != ".") if "*" in first else [first]
        for path in (os.path.normpath(f"{folder}/{name}") for name in listed if fits(name, first)):
            if not rest:
                yield from filter(os.path.lexists, [path])
            elif not os.path.islink(path):
                yield from matches(path, rest)


def start_of_program(path: str) -> bytes | None:
    """None unless this real path is an executable ELF file or script. A mode alone says little."""
    try:
        mode = os.lstat(path).st_mode
        start = read_regular(os.fsencode(path), 256) if stat.S_ISREG(mode) and mode & 0o111 else b""
    except OSError:
        return None
    return start if start.startswith((b"\x7fELF", b"#!")) else None


def interpreter_in(start: bytes) -> str | None:
    """For a long path, pip and uv start a script with a shell's `exec` line."""
    first, _, rest = start.partition(b"\n")
    words = rest.split()[1:] if rest.startswith(b"'''exec' ") else first[2:].split()
    path = os.fsdecode(words[0].strip(b"'\"")) if words and first.startswith(b"#!") else ""
    return path if os.path.isabs(path) and "\0" not in path else None


def parts_of(prefix: str) -> list[str]:
    """What to show of the folder above a `bin`. Nothing, unless it is an installation."""
    for sign, parts in _KINDS.items():
        if os.path.exists(f"{prefix}/{sign}"):
            return list(matches(prefix, parts))
    if os.path.lexists(f"{prefix}/.git"):  # a project, or someone's dotfiles
        return []
    programs = set(names_in(f"{prefix}/bin"))
    data = [n for n in names_in(f"{prefix}/share") if n.partition("-")[0] in programs]
    libraries = (n for part in ("lib", "lib64", "libexec") for n in names_in(f"{prefix}/{part}"))
    if data or any(n in programs or any(fits(n, p) for p in _LIBRARIES) for n in libraries):
        shared = [] if os.path.islink(f"{prefix}/share") else data
        return [*matches(prefix, _CODE), *(f"{prefix}/share/{name}" for name in shared)]
    return []


def private_in(prefix: str) -> Iterator[str]:
    """Where the tools of an installation, and of its environments, keep their settings."""
    present = names_in(prefix)
    for place in _SETTINGS:
        if not place or place.split("/")[1] in present:
            names = names_in(prefix + place) if place else present
            yield from (f"{prefix}{place}/{name}" for name in _PRIVATE.intersection(names))
    yield from filter(os.path.lexists, [f"{prefix}/lib/node_modules/npm/npmrc"])
    for inner in matches(
        prefix, " ".join(f"{name}/*" for name in ("envs", "opt") if name in present)
    ):
        if not os.path.islink(inner):
            yield from private_in(inner)
