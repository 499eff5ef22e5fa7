"""npm's settings, with those that it does not print.

npm leaves out or masks each value that might be a secret, such as a URL with a password or a UUID.
Those are read from where npm reads them.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nsbox.plan.presets.package_manager import Asker

_MASK = "***"
_PREFIX = "npm_config_"
_VARIABLE = re.compile(r"\$\{([^${}?]+)(\?)?\}")


def settings(asker: Asker) -> dict[str, Any]:
    asker.rely_on("~/.npmrc")
    program = asker.program("npm")
    text = asker.output([program, "config", "list", "--json"], npm_config_update_notifier="false")
    printed = {key: value for key, value in json.loads(text).items() if _MASK not in str(value)}
    found = _from_variables(asker.env) | printed
    found = _read("/.npmrc", asker) | found  # the project's, as npm runs in /
    found = _read(found.get("userconfig", "~/.npmrc"), asker) | found
    # npm is PREFIX/lib/node_modules/npm/bin/npm-cli.js, and has built-in settings beside bin.
    package = os.path.dirname(os.path.dirname(os.path.realpath(program)))
    prefix = found.get("prefix", f"{package}/../../..")
    found = _read(found.get("globalconfig", f"{prefix}/etc/npmrc"), asker) | found
    return _read(f"{package}/npmrc", asker) | found


def _from_variables(env: Mapping[str, str]) -> dict[str, Any]:
    return {
        name.lower().removeprefix(_PREFIX).replace("_", "-"): _expanded(value.strip(), env)
        for name, value in env.items()
        if name.lower().startswith(_PREFIX) and value
    }


def _read(path: str, asker: Asker) -> dict[str, Any]:
    path = os.path.join("/", os.path.expanduser(path))
    asker.rely_on(path)
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return parse(file.read(), asker.env)
    except OSError:  # npm does without it too
        return {}


def parse(text: str, env: Mapping[str, str]) -> dict[str, Any]:
    """The settings in npm's dialect of INI, which configparser reads differently."""
    found = {}
    for line in text.splitlines():
        if re.fullmatch(r"\[[^\]]*\]\s*", line):  # nothing in a section is a setting
            break
        key, equals, value = line.partition("=")
        if equals and (key := _expanded(_unquoted(key), env)):
            found[key] = _expanded(_unquoted(value), env)
    return found


def _unquoted(text: str) -> str:
    text = text.strip()
    if re.fullmatch("'.*'", text):
        return text[1:-1]
    if re.fullmatch('".*"', text):
        with suppress(ValueError):
            return str(json.loads(text))
    before_comment = re.split(r"(?<!\\)[;#]", text)[0]
    return re.sub(r"\\([\\;#])", r"\1", before_comment).strip()


def _expanded(text: str, env: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda named: env.get(named[1], "" if named[2] else named[0]), text)
