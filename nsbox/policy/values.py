"""The kinds of value that a setting can have, and every spelling that each accepts.

A parser takes the value and the folder that relative paths start from ("" leaves them relative).
It raises ValueError with a message that its caller prefixes with the setting's name.
"""

import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from nsbox import text

Parser = Callable[[Any, str], Any]

_NUMBER = re.compile(r"([-+]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))\s*([a-z]*)", re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: 1024**power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Kind(NamedTuple):
    parse: Parser
    metavar: str
    repeated: bool = False  # its flag can be repeated, and later sources add to earlier ones
    spell: Callable[[Any], Any] = msgspec.to_builtins  # back to what a file would hold


class Share(msgspec.Struct, frozen=True):
    """A host path shown in the sandbox, at its own path unless `dest` says otherwise."""

    source: str
    dest: str | None = None


class Tmpfs(msgspec.Struct, frozen=True):
    size: int | None = 64 << 20
    noexec: bool = False


def expected(what: str, value: object) -> ValueError:
    if isinstance(value, int) and abs(value) > 10**30:  # too long for repr, possibly
        return ValueError(f"expected {what}, not a number that large")
    return ValueError(f"expected {what}, not {reprlib.repr(value)}")


def _quantity(
    what: str,
    metavar: str,
    units: Mapping[str, float],
    bounds: tuple[float, float],
    spell: Callable[[Any], Any],
    whole: bool,
) -> Kind:
    """A limit: a number with an optional unit, or "none"."""

    def parse(value: Any, base: str) -> float | None:
        number = value
        if isinstance(value, str):
            spelling = value.strip().lower()
            match = _NUMBER.fullmatch(spelling)
            if spelling == "none":
                return None
            if not match or match[2] not in units:
                raise expected(what, value)
            number = (float if "." in match[1] else int)(match[1]) * units[match[2]]
        elif value is None:
            return None
        elif hasattr(value, "total_seconds") and "s" in units:
            number = value.total_seconds()
        if isinstance(number, bool) or not isinstance(number, int | float):
            raise expected(what, value)
        if not bounds[0] <= number <= bounds[1]:
            raise expected(f"from {spell(bounds[0])} to {spell(bounds[1])}, or none", value)
        if whole and len(units) == 1 and number != math.floor(number):
            raise expected("a whole number", value)
        return int(number) if whole else float(number)

    return Kind(parse, metavar, spell=lambda value: "none" if value is None else spell(value))


def size(least: int) -> Kind:
    what = "a size such as 512m or 1g, or none"
    return _quantity(what, "SIZE", _BYTES, (least, 1 << 60), text.size, True)


def count(least: int, most: int) -> Kind:
    return _quantity("a whole number, or none", "N", {"": 1}, (least, most), int, True)


TIME = _quantity(
    "a time such as 30, 500ms or 2m, or none", "TIME", _SECONDS, (0.001, 1e9), text.seconds, False
)
CPUS = _quantity("a number such as 0.5 or 2, or none", "N", {"": 1}, (0.01, 8192), float, False)


def string(value: Any, base: str = "") -> str:
    if isinstance(value, bytes | os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str):
        raise expected("text", value)
    if "\0" in value:
        raise expected("text without a NUL character", value)
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        raise expected("text that the file system's encoding can hold", value) from None
    return value


def boolean(value: Any, base: str = "") -> bool:
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    if not isinstance(value, bool):
        raise expected("true or false", value)
    return value


def _name(value: Any, base: str = "") -> str:
    if not (name := string(value)):
        raise expected("a path", value)
    return name


def host_path(value: Any, base: str) -> str:
    return os.path.join(base, os.path.expanduser(_name(value)))


def sandbox_path(value: Any) -> str:
    path = "/" + os.path.normpath(_name(value)).lstrip("/")
    if not os.path.isabs(value) or path == "/":
        raise expected("an absolute path in the sandbox, other than /", value)
    return path


def _interpreter(value: Any, base: str) -> str:
    return host_path(value, base) if "/" in _name(value) else _name(value)


def optional(parse: Parser, metavar: str) -> Kind:
    return Kind(lambda value, base: None if value is None else parse(value, base), metavar)


def choice(*names: str) -> Kind:
    def parse(value: Any, base: str) -> str:
        if (name := string(value).strip().lower()) not in names:
            raise ValueError(f"{expected(' or '.join(names), value)}{text.nearest(name, names)}")
        return name

    return Kind(parse, "|".join(names))


def _items(value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    if not isinstance(value, list | tuple):
        raise expected("a list", value)
    return list(value)


def listing(parse: Parser, metavar: str, spell: Callable[[Any], Any] = str) -> Kind:
    return Kind(
        lambda value, base: tuple(parse(item, base) for item in _items(value)),
        metavar,
        repeated=True,
        spell=lambda items: [spell(item) for item in items],
    )


def _share(value: Any, base: str) -> Share:
    if isinstance(value, str) and ":/" in value:
        source, _, dest = value.rpartition(":/")
        value = source, "/" + dest
    if isinstance(value, list | tuple) and len(value) == 2:
        return Share(host_path(value[0], base), sandbox_path(value[1]))
    return Share(host_path(value, base))


def variable_name(value: Any, base: str = "") -> str:
    if not (name := string(value)) or "=" in name:
        raise expected("the name of a variable", value)
    return name


def _env(value: Any, base: str) -> dict[str, str]:
    if isinstance(value, Mapping):
        return {variable_name(name): string(each) for name, each in value.items()}
    found = {}
    for item in _items(value):
        name, equals, content = string(item).partition("=")
        if equals:
            found[variable_name(name)] = content
        elif variable_name(name) in os.environ:
            found[name] = os.environ[name]
    return found


_TMPFS_SIZE = size(4096)


def _tmpfs(value: Any, base: str) -> dict[str, dict[str, Any]]:
    """Only the fields that are given, so that a later source can change one and keep the other."""
    if not isinstance(value, Mapping):
        value = dict(string(item).partition(":")[::2] for item in _items(value))
    return {sandbox_path(path): _tmpfs_fields(spec) for path, spec in value.items()}


def _tmpfs_fields(spec: Any) -> dict[str, Any]:
    if isinstance(spec, str):
        words = [word.strip().lower() for word in spec.split(",") if word]
        sizes = [word for word in words if word not in ("exec", "noexec")]
        if len(sizes) > 1:
            raise expected("a size, noexec or both", spec)
        spec = {"size": sizes[0]} if sizes else {}
        if len(words) > len(sizes):
            spec["noexec"] = "noexec" in words
    elif not isinstance(spec, Mapping):
        spec = {"size": spec}
    parsers: dict[str, Parser] = {"size": _TMPFS_SIZE.parse, "noexec": boolean}
    for key in spec.keys() - parsers.keys():
        raise ValueError(f"unknown key {key!r}{text.nearest(str(key), parsers)}")
    return {key: parsers[key](each, "") for key, each in spec.items()}


def _spell_tmpfs(mounts: dict[str, Tmpfs]) -> dict[str, Any]:
    return {p: {"size": _TMPFS_SIZE.spell(m.size), "noexec": m.noexec} for p, m in mounts.items()}


FOLDER = optional(host_path, "DIR")
INTERPRETER = optional(_interpreter, "INTERPRETER")
SANDBOX_FOLDER = optional(_name, "DIR")
CGROUP = optional(_name, "CGROUP")
PATHS = listing(host_path, "PATH")
SHARES = listing(_share, "SRC[:DEST]", lambda s: s.source + (f":{s.dest}" if s.dest else ""))
ENV = Kind(_env, "NAME[=VALUE]", repeated=True)
TMPFS = Kind(_tmpfs, "PATH[:SIZE][,noexec]", repeated=True, spell=_spell_tmpfs)
