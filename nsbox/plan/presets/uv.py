"""uv's part of `@pip`.

A lock file records its index and how versions were chosen. So uv gets its own settings, at the
same rank as outside: variables stay variables, and files give way to a project's.
"""

from __future__ import annotations

import json
import os
import re
import tomllib
from typing import Any

from nsbox.plan.presets.additions import FOLDER
from nsbox.plan.presets.index import Survey, is_http, without_credentials
from nsbox.plan.presets.package_manager import Asker

_INDEXES = "index", "index-url", "extra-index-url"
_OTHER_SETTINGS = (
    *("index-strategy", "resolution", "prerelease", "fork-strategy"),
    *("exclude-newer", "exclude-newer-package"),
    *("allow-insecure-host", "native-tls", "system-certs"),
)
_INDEX_VARIABLES = "UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"
_OTHER_VARIABLES = (
    *("UV_INDEX_STRATEGY", "UV_RESOLUTION", "UV_PRERELEASE", "UV_FORK_STRATEGY"),
    *("UV_EXCLUDE_NEWER", "UV_INSECURE_HOST", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS"),
)

Table = dict[str, Any]


class Uv:
    """`indexes` collects the URLs of the indexes that uv is configured with."""

    def __init__(self, asker: Asker, survey: Survey) -> None:
        self._asker, self._survey = asker, survey
        self.indexes: list[str] = []

    def configure(self, from_pip: Table) -> None:
        """`from_pip` has pip's indexes. `uv pip`, which locks nothing, falls back on them."""
        self._pass_variables()
        own: Table = {}
        for path in self._files():
            own = _merged(own, self._read(path))
        if from_pip and not (self.indexes or {*_INDEXES} & {*own, *own.get("pip", ())}):
            own = _merged(own, {"pip": from_pip})
        if own:
            lines = (f"{key} = {_toml(value)}\n" for key, value in own.items())
            self._survey.file("uv/uv.toml", "".join(lines).encode())
            self._survey.found.env["XDG_CONFIG_DIRS"] = f"{FOLDER}/pip:/etc/xdg"

    def _pass_variables(self) -> None:
        given, env = self._asker.env, self._survey.found.env
        for name in filter(given.get, _INDEX_VARIABLES):
            env[name] = " ".join(map(self._source, given[name].split()))
        if links := given.get("UV_FIND_LINKS"):
            env["UV_FIND_LINKS"] = ",".join(self._source(url, False) for url in links.split(","))
        env |= {
            name: without_credentials(given[name]) for name in _OTHER_VARIABLES if name in given
        }

    def _files(self) -> list[str]:
        """The user's file, and then the system's."""
        env = self._asker.env
        if env.get("UV_CONFIG_FILE"):
            return [os.path.join("/", env["UV_CONFIG_FILE"])]
        if env.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
            return []
        user = env.get("XDG_CONFIG_HOME", "")
        user = user if os.path.isabs(user) else os.path.expanduser("~/.config")
        folders = filter(os.path.isabs, (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"))
        system = filter(os.path.isfile, [f"{each}/uv/uv.toml" for each in (*folders, "/etc")])
        return [f"{user}/uv/uv.toml", next(system, "/etc/uv/uv.toml")]

    def _read(self, path: str) -> Table:
        self._asker.rely_on(path)
        try:
            with open(path, encoding="utf-8-sig") as file:
                return self._passed(tomllib.loads(file.read()))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return {}
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise ValueError(f"{path} is not TOML ({error}); mend that") from None
        except (AttributeError, KeyError, TypeError):
            raise ValueError(f"{path} has an index that uv cannot read; mend that") from None

    def _passed(self, table: Table) -> Table:
        """The settings that the sandbox gets. Others may hold secrets or paths of the host."""
        passed = {key: table[key] for key in _OTHER_SETTINGS if key in table}
        if "index-url" in table:
            passed["index-url"] = self._source(table["index-url"])
        for key in "extra-index-url", "find-links":
            if key in table:
                passed[key] = [self._source(url, key in _INDEXES) for url in _listed(table[key])]
        if "index" in table:
            passed["index"] = [*map(self._index, _listed(table["index"]))]
        if pip := table.get("pip") and self._passed(table["pip"]):
            passed["pip"] = pip
        return passed

    def _index(self, entry: Table) -> Table:
        url = self._source(entry["url"], entry.get("format") != "flat")
        return {key: entry[key] for key in entry if key != "publish-url"} | {"url": url}

    def _source(self, text: str, is_index: bool = True) -> str:
        """`text` is a URL or a path. In a variable, it may follow `NAME=`."""
        url = re.sub(r"^[\w.-]+=", "", text)
        if not is_http(url):
            return without_credentials(text)
        if is_index:
            self.indexes.append(url)
        return text.removesuffix(url) + self._survey.source(url)


def _listed(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value


def _merged(first: Table, second: Table) -> Table:
    """As uv does it: lists are joined, and otherwise the first wins."""
    merged = second | first
    for key in first.keys() & second.keys():
        if isinstance(first[key], list) and isinstance(second[key], list):
            merged[key] = first[key] + second[key]
        elif isinstance(first[key], dict) and isinstance(second[key], dict):
            merged[key] = _merged(first[key], second[key])
    return merged


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
