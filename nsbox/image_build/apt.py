"""What a build takes from the host's apt: the distribution's own sources, and the way to them."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from nsbox.errors import PolicyError, SetupError
from nsbox.images import programs
from nsbox.policy import documents

# Proxies, certificates and leniency about dates. Not the hooks, which are for the host's own dpkg.
_PASSED = re.compile(r"Acquire::(https?::|Check-|Force|Retries)", re.IGNORECASE)


def _ask(program: str, *arguments: str) -> str:
    done = subprocess.run([programs.find(program), *arguments], capture_output=True, check=False)
    if done.returncode:
        raise SetupError(f"{program} failed: {programs.complaint(done.stderr, 2)}")
    return os.fsdecode(done.stdout)


def _path(setting: str) -> str:
    return _ask("apt-config", "shell", "v", setting).strip().removeprefix("v='").removesuffix("'")


def settings() -> str:
    lines = [line for line in _ask("apt-config", "dump").splitlines() if _PASSED.match(line)]
    lines += [f'Dir::Etc::netrc "{_path("Dir::Etc::netrc/f")}";']
    lines += [f'Dir::Etc::netrcparts "{_path("Dir::Etc::netrcparts/d")}";']
    return "".join(f"{line}\n" for line in lines)


def _entries(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each source of a file by itself, with the ending for its format."""
    content = re.sub(rb"(?m)^#.*\n?", b"", documents.read(str(path)).replace(b"\r\n", b"\n"))
    if re.search(rb"(?mi)^Types:", content):
        yield from ((".sources", part) for part in re.split(rb"\n\s*\n", content) if part.strip())
    else:
        yield from ((".list", line) for line in re.findall(rb"(?m)^[ \t]*deb\s.*", content))


def _of_the_host() -> list[Path]:
    main, parts = Path(_path("Dir::Etc::sourcelist/f")), Path(_path("Dir::Etc::sourceparts/d"))
    found = [main, *sorted([*parts.glob("*.list"), *parts.glob("*.sources")])]
    return [path for path in found if path.is_file()]


def sources(named: Sequence[str], folder: str) -> list[str]:
    """Write one file for each source: all those of `named`, or else the distribution's."""
    os.mkdir(folder, 0o700)
    entries = [entry for path in [*map(Path, named)] or _of_the_host() for entry in _entries(path)]
    paths = [f"{folder}/{number:04}{ending}" for number, (ending, _) in enumerate(entries)]
    for path, (_, content) in zip(paths, entries, strict=True):
        Path(path).write_bytes(content.strip() + b"\n")
    chosen = paths if named else _distribution(folder)
    if not chosen:  # and mmdebstrap would fall back to a mirror of its own
        where = ", ".join(named) or "the host's apt settings for its own release"
        raise PolicyError(f"there is no package source in {where}; name a file with --sources")
    return chosen


def _distribution(folder: str) -> list[str]:
    """A third party's `nodejs` must not stand in for Debian's, nor one of another release."""
    release = platform.freedesktop_os_release()
    codename = release.get("UBUNTU_CODENAME") or release.get("VERSION_CODENAME")
    vendors = [release["ID"], *release.get("ID_LIKE", "").split()]
    options = [f"-oDir::Etc::sourceparts={folder}", "-oDir::Etc::sourcelist=/dev/null"]
    options += ["-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache="]

    def targets(*more: str) -> list[dict[str, str]]:
        stanzas = _ask("apt-get", "indextargets", *options, *more).split("\n\n")
        found = [dict(re.findall(r"(?m)^([\w-]+): (.*)", stanza)) for stanza in stanzas]
        return [target for target in found if target.get("Created-By") == "Packages"]

    def current(among: list[dict[str, str]]) -> list[dict[str, str]]:
        return [t for t in among if t.get("Codename", t["Release"]).partition("-")[0] == codename]

    # The origin is known once apt has its lists, unless a mirror has rewritten it.
    own = [target for target in targets() if target.get("Origin", "").lower() in vendors]
    chosen = current(own) or own or current(targets("--no-release-info"))
    return sorted({target["Sourcesentry"].rpartition(":")[0] for target in chosen})
