"""The preset `@apt`. A sandbox's root is read-only, so apt can update, download and get sources."""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from nsbox.plan.presets.additions import FOLDER
from nsbox.plan.presets.index import Survey, is_http, without_credentials
from nsbox.plan.presets.package_manager import Asker

_ASKED = {
    "list": "Dir::Etc::sourcelist/f",
    "parts": "Dir::Etc::sourceparts/d",
    "keyring": "Dir::Etc::trusted/f",
    "keyrings": "Dir::Etc::trustedparts/d",
    "ca": "Acquire::https::CaInfo",
}
_SETTINGS = f"""\
Dir::Etc "{FOLDER}/apt";
Dir::State "/tmp";
Dir::State::lists "apt-lists";
Dir::State::status "{FOLDER}/apt/status";
Dir::Cache "/tmp";
Dir::Cache::archives "apt-archives";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
Acquire::GzipIndexes "true";
Acquire::Languages "none";
"""


def survey(asker: Asker, survey: Survey) -> None:
    asker.rely_on("/etc/apt/sources.list")
    words = [word for pair in _ASKED.items() for word in pair]
    answers = shlex.split(asker.output([asker.program("apt-config"), "shell", *words]))
    config = dict(answer.split("=", 1) for answer in answers)
    bundle = survey.authorities(config.get("ca"))
    settings = f'Acquire::https::CaInfo "{bundle}";\n' if bundle else ""
    argv = [asker.program("apt-get"), "indextargets", "--no-release-info", "--format"]
    for row in dict.fromkeys(asker.output([*argv, "$(REPO_URI) $(RELEASE)"]).splitlines()):
        uri, _, release = row.partition(" ")
        for url in filter(is_http, _mirrors(uri, survey)):
            survey.source(url)
            with survey.learning(url):
                survey.visit(f"{url.rstrip('/')}/dists/{release}/InRelease", read=False)
    if not survey.own_root:  # an image keeps its own sources, which may be for another release
        _copy_sources(config, survey)
        settings += _SETTINGS
    survey.found.env["APT_CONFIG"] = survey.file("settings", settings.encode())


def _mirrors(uri: str, survey: Survey) -> list[str]:
    if not uri.startswith("mirror+file:"):
        return [uri]
    path = os.path.normpath("/" + uri.removeprefix("mirror+file:").lstrip("/"))
    text = _settings_in(Path(path))
    if not survey.own_root:
        survey.found.files[path] = text.encode()
    return [line.split()[0] for line in text.splitlines() if line.strip()]


def _settings_in(path: Path) -> str:
    """Without comments, where an old source may linger with its password."""
    return without_credentials(re.sub(r"(?m)^[ \t]*#.*\n?", "", path.read_text(errors="replace")))


def _copy_sources(config: dict[str, str], survey: Survey) -> None:
    for name in "status", "apt.conf.d/empty", "preferences.d/empty":
        survey.file(name, b"")
    sources = [*_in(config["parts"], ".list", ".sources"), Path(config["list"])]
    for number, path in enumerate(each for each in sources if each.is_file()):
        text = _settings_in(path)
        kind = ".sources" if path.suffix == ".sources" else ".list"
        survey.file(f"sources.list.d/{number:03}{kind}", text.encode())
        for keyring in re.findall(r"(?i)signed-by[=:]\s*(/(?!usr/)[^\s,\]]+)", text):
            with suppress(OSError):
                survey.found.files[os.path.normpath(keyring)] = Path(keyring).read_bytes()
    for number, path in enumerate(
        [*_in(config["keyrings"], ".gpg", ".asc"), Path(config["keyring"])]
    ):
        with suppress(OSError):
            survey.file(f"trusted.gpg.d/{number:03}{path.suffix}", path.read_bytes())


def _in(folder: str, *endings: str) -> list[Path]:
    return sorted(path for path in Path(folder).glob("*") if path.suffix in endings)
