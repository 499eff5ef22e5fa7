"""`--env-file`: variables as Docker and dotenv users write them.

Such a file usually lies in a workspace, where a sandbox can write it. So it never reads the
caller's environment, and no message shows a part of a value.
"""

from __future__ import annotations

import io
import os
import re
import stat
from collections import ChainMap
from collections.abc import Mapping

from dotenv.parser import Binding, parse_stream

from nsbox.errors import PolicyError
from nsbox.policy import documents, environment, host_paths
from nsbox.policy.model import Policy
from nsbox.system.linux.paths import read_regular

_LARGEST = 256 << 10
_LONGEST_VARIABLE = 128 << 10  # the kernel's limit
_REFERENCE = re.compile(
    r"\\\$|\$\{(?P<braced>\w+)(?:(?P<colon>:?)-(?P<default>[^${}]*))?\}|\$\{|\$(?P<plain>\w+)"
)
_LITERAL = "single quotes keep a $ as it is"
_drained: dict[tuple[int, int], bytes] = {}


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
    way = host_paths.resolve(
        "env_file", path, host_paths.untrusted_folders(policy.filesystem), True
    )
    try:
        if re.fullmatch(r"/(dev|proc/self)/fd/\d+", path):  # the caller's own pipe, as from <(...)
            content = _from_descriptor(path)
        else:
            content = read_regular(os.fsencode(way.real), _LARGEST + 1)
    except OSError as error:
        raise PolicyError(f"env_file {path}: {error.strerror}") from None
    if len(content) > _LARGEST:
        raise PolicyError(f"env_file {path}: the file is larger than 256 KiB")
    text = documents.decode(path, content)
    if gap := re.search(r"[^\S\n]{256}", text):  # for which the parser takes quadratic time
        line = text.count("\n", 0, gap.start()) + 1
        raise PolicyError(f"{path}, line {line}: too many spaces in a row")
    return text


def _from_descriptor(path: str) -> bytes:
    """A pipe can be read only once, and `batch` and `learn` may resolve their policy twice."""
    info = os.stat(path)
    key = info.st_dev, info.st_ino
    if not (stat.S_ISFIFO(info.st_mode) and key in _drained):
        with open(path, "rb") as file:
            _drained[key] = file.read(_LARGEST + 1)
    return _drained[key]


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
    if "\0" in value:
        raise ValueError("a value cannot hold a NUL character")
    value = os.fsdecode(value.encode())  # the command gets UTF-8, whatever the caller's locale
    is_literal = binding.original.string.partition("=")[2].lstrip().startswith("'")
    return value if is_literal else _expand(value, known)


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
