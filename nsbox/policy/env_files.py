"""`--env-file`: variables as Docker and dotenv users write them.

Such a file usually lies in a workspace, where a sandbox can write it. So it never reads the
caller's environment, and no message shows a part of a value.
"""

from __future__ import annotations

import io
import os
import re
from collections import ChainMap
from collections.abc import Mapping

from dotenv.parser import Binding, parse_stream

from nsbox.errors import PolicyError
from nsbox.linux.paths import read_regular
from nsbox.plan import environment, shares
from nsbox.policy import documents, values
from nsbox.policy.model import Policy

_LARGEST = 256 << 10
_LONGEST_VARIABLE = 128 << 10  # the kernel's limit
_REFERENCE = re.compile(
    r"\\\$|\$\{(?P<braced>\w+)(?:(?P<colon>:?)-(?P<default>[^${}]*))?\}|\$\{|\$(?P<plain>\w+)"
)
_LITERAL = "single quotes keep a $ as it is"


def read(policy: Policy) -> dict[str, str]:
    """The variables of all its files. The last one to set a name wins."""
    found: dict[str, str] = {}
    own = {name: value for name, value in environment.base(policy, None).items() if name != "PATH"}
    known = ChainMap(policy.process.env, found, environment.passed(policy), own)
    by_name = any("/" not in name for name in policy.process.executables or ())
    room = 4 * _LARGEST
    for path in policy.process.env_file:
        for binding in parse_stream(io.StringIO(_text(path, policy))):
            try:
                if (value := _value(binding, known)) is None or not binding.key:
                    continue
                if binding.key == "PATH" and by_name:
                    raise ValueError("PATH would choose what the executables are; give it with -e")
                size = len(os.fsencode(f"{binding.key}={value}"))
                if size >= _LONGEST_VARIABLE or (room := room - size) < 0:
                    raise ValueError("that is more than an environment can hold")
            except ValueError as error:
                raise PolicyError(f"{path}, line {_line(binding)}: {error}") from None
            found[binding.key] = value
    return found


def _text(path: str, policy: Policy) -> str:
    # Any planted link is refused, as one within the workspace could lead to a hidden file.
    way = shares.resolve("env file", path, shares.untrusted_folders(policy.filesystem), True)
    try:
        if re.fullmatch(r"/(dev|proc/self)/fd/\d+", path):  # the caller's own pipe, as from <(...)
            with open(path, "rb") as file:
                content = file.read(_LARGEST + 1)
        else:
            content = read_regular(os.fsencode(way.real), _LARGEST + 1)
    except OSError as error:
        raise PolicyError(f"env file {path}: {error.strerror}") from None
    if len(content) > _LARGEST:
        raise PolicyError(f"env file {path}: the file is larger than 256 KiB")
    text = documents.decode(path, content)
    if gap := re.search(r"[^\S\n]{256}", text):  # for which the parser takes quadratic time
        line = text.count("\n", 0, gap.start()) + 1
        raise PolicyError(f"{path}, line {line}: too many spaces in a row")
    return text


def _line(binding: Binding) -> int:
    """The parser counts the blank lines before an entry as its start."""
    text = binding.original.string
    return binding.original.line + text.count("\n", 0, len(text) - len(text.lstrip()))


def _value(binding: Binding, known: Mapping[str, str]) -> str | None:
    name, value = binding.key, binding.value
    if binding.error:
        raise ValueError("expected NAME=VALUE, with any quote closed and nothing after it")
    if name is None:
        return None
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
        raise ValueError("expected NAME=VALUE, with letters, digits and _ in the name")
    if value is None:
        if name not in known:
            _refuse_the_callers(name)
            if not name.isupper():  # more likely the rest of a value than a name
                raise ValueError("expected NAME=VALUE; a value of several lines needs quotes")
        return None
    if not binding.original.string.partition("=")[2].lstrip().startswith("'"):
        value = _expand(value, known)
    try:
        return values.string(value)
    except ValueError:
        raise ValueError("the value has a character that no variable can hold") from None


def _expand(value: str, known: Mapping[str, str]) -> str:
    added = 0

    def replace(match: re.Match[str]) -> str:
        nonlocal added
        if (added := added + len(text := _meaning(match, known))) > _LONGEST_VARIABLE:
            raise ValueError("that is more than an environment can hold")
        return text

    return _REFERENCE.sub(replace, value)


def _meaning(match: re.Match[str], known: Mapping[str, str]) -> str:
    if match[0] == "\\$":
        return "$"
    if not (name := match["braced"] or match["plain"]):
        raise ValueError(f"expected ${{NAME}} or ${{NAME:-DEFAULT}}; {_LITERAL}")
    if match["default"] is not None and (name not in known or (match["colon"] and not known[name])):
        return match["default"]
    if name in known:
        return known[name]
    if name != "_":  # which shells set, and passwords hold
        _refuse_the_callers(name)
    if match["braced"]:
        raise ValueError(f"it refers to a variable that no earlier line sets; {_LITERAL}")
    return match[0]


def _refuse_the_callers(name: str) -> None:
    if name in os.environ:
        raise ValueError(f"a file cannot read your variables; -e {name} passes that one on")
