"""What makes a manager choose the same version inside: variables, and files of the user's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from nsbox.plan.toolchains import layouts
from nsbox.plan.toolchains.discovery import Survey
from nsbox.policy.environment import HOME
from nsbox.system.linux.paths import read_regular

_OWN = "/.nsbox/toolchains"
# A manager looks for these in each folder up to the root.
_VERSION_FILES = (
    *(".python-version", ".nvmrc", ".node-version", ".ruby-version", ".go-version"),
    *(".java-version", "rust-toolchain", "rust-toolchain.toml"),
)
# After `pip install` pyenv rewrites its shims, and would fail the install when it cannot.
_NO_REHASH = b"pyenv-rehash() { :; }\nexport -f pyenv-rehash\n"


class Choices:
    def __init__(self, survey: Survey, workspace: str | None) -> None:
        self.env: dict[str, str] = {}
        self.files: dict[str, bytes] = {}
        self._survey = survey
        for manager, folder in survey.in_use.items():
            self.env[manager.variable] = folder
            for pattern in manager.choices.split():
                self.env |= {n: os.environ[n] for n in os.environ if layouts.fits(n, pattern)}
        if survey.in_use:
            self._from_above(os.path.dirname(workspace) if workspace else survey.home)
        if "PYENV_ROOT" in self.env:
            self.env["PYENV_HOOK_PATH"] = f"{_OWN}/pyenv"
            self.files[f"{_OWN}/pyenv/exec/no-rehash.bash"] = _NO_REHASH
        if "UV_PYTHON_INSTALL_DIR" in self.env:
            self.env["UV_LINK_MODE"] = "copy"  # or it warns that its cache is on another mount
            if pin := self._config("uv/.python-version"):
                self.files[f"{HOME}/.config/uv/.python-version"] = pin
        if "ASDF_DATA_DIR" in self.env and (settings := self._read(f"{survey.home}/.asdfrc")):
            lines = settings.splitlines(keepends=True)
            self.files[f"{HOME}/.asdfrc"] = b"".join(
                n for n in lines if n.startswith(b"legacy_version")
            )
        if "MISE_DATA_DIR" in self.env:
            self.env["MISE_TRUSTED_CONFIG_PATHS"] = "/"  # all that they can run is confined
            self.files[f"{HOME}/.config/mise/conf.d/host.toml"] = self._mise_tools()
        for site in layouts.matches(survey.home, ".local/lib/python3*/site-packages"):
            if survey.covers(site):  # `pip install --user` still goes to the sandbox's home
                code = f"import site; site.addsitedir({site!a})\n".encode()
                self.files[f"{HOME}/{os.path.relpath(site, survey.home)}/host.pth"] = code

    def _read(self, path: str) -> bytes:
        """No link is followed: a folder above this workspace may have been another's."""
        with suppress(OSError):
            if not self._survey.is_untrusted(path):
                return read_regular(os.fsencode(path), 1 << 16)
        return b""

    def _own(self, path: str) -> bytes:
        """A file in the home, where the user's dotfiles are often links."""
        way = self._survey.trace(path)
        return self._read(way.real) if way else b""

    def _config(self, name: str) -> bytes:
        top = os.environ.get("XDG_CONFIG_HOME", "")
        return self._own(f"{top if os.path.isabs(top) else f'{self._survey.home}/.config'}/{name}")

    def _from_above(self, start: str) -> None:
        """The folders above the workspace are not there, so the root has their nearest files."""
        home, tools = self._survey.home, dict[bytes, bytes]()
        folders = list(_upwards(start))
        for folder in dict.fromkeys([*folders, home]):
            read = self._own if folder == home else self._read
            for name in _VERSION_FILES if folder in folders else ():
                if os.access(path := f"{folder}/{name}", os.R_OK) and (content := read(path)):
                    self.files.setdefault(f"/{name}", content)
            for line in filter(bytes.strip, read(f"{folder}/.tool-versions").splitlines()):
                tools.setdefault(line.split()[0], line + b"\n")
        if tools:
            self.files["/.tool-versions"] = b"".join(tools.values())

    def _mise_tools(self) -> bytes:
        """Only the versions: its [env] and a tool's options are where tokens go."""
        import json
        import tomllib

        def versions(wanted: Any) -> list[str]:
            listed = wanted if isinstance(wanted, list) else [wanted]
            return [str(v.get("version", "latest") if isinstance(v, dict) else v) for v in listed]

        try:
            config = tomllib.loads(self._config("mise/config.toml").decode())
            tools = {name: versions(wanted) for name, wanted in config.get("tools", {}).items()}
            key = "idiomatic_version_file_enable_tools"
            lines = ["[settings]", f"{key} = {json.dumps(config.get('settings', {}).get(key, []))}"]
        except (ValueError, AttributeError, TypeError):  # mise cannot read it either
            return b""
        lines += ["[tools]", *(f"{json.dumps(n)} = {json.dumps(tools[n])}" for n in tools), ""]
        return "\n".join(lines).encode()


def _upwards(folder: str) -> Iterator[str]:
    while folder := folder.rstrip("/"):
        yield folder
        folder = os.path.dirname(folder)
    yield ""
