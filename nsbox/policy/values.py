"""The kinds of value that a setting can have, and every spelling that each accepts.

A parser takes the value and the folder that relative paths start from ("" leaves them relative).
It raises ValueError with a message that its caller prefixes with the setting's name.
"""

import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from nsbox import text

Parser = Callable[[Any, str], Any]

_NUMBER = re.compile(r"([-+]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))\s*([a-z]*)", re.ASCII)
_PERCENTAGE = re.compile(r"\s*([0-9]{1,3}(?:\.[0-9]{1,9})?)\s*%\s*")
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: 1024**power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Kind(NamedTuple):
    parse: Parser
    metavar: str
    schema: dict[str, Any]  # JSON Schema
    repeated: bool = False  # its flag can be repeated, and later sources add to earlier ones
    spell: Callable[[Any], Any] = msgspec.to_builtins  # back to what a file would hold

    @property
    def is_switch(self) -> bool:
        """Whether its flag takes no value, and has a form with --no-."""
        return not self.metavar


class Share(msgspec.Struct, frozen=True):
    """A host path shown in the sandbox, at its own path unless `dest` says otherwise."""

    source: str
    dest: str | None = None


class Tmpfs(msgspec.Struct, frozen=True):
    size: int | None = 64 << 20
    noexec: bool = False


class ResponseRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """What to do about violations of a type: terminate from a severity, or log up to one."""

    action: str
    type: str | None = None
    severity: str | None = None
    threshold: int | None = None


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

    schema = {
        "type": ["number", "string"],
        "minimum": bounds[0],
        "maximum": bounds[1],
        "pattern": r"^\s*([Nn][Oo][Nn][Ee]|[0-9.]+\s*[A-Za-z]*)\s*$",
    }
    return Kind(parse, metavar, schema, spell=lambda v: "none" if v is None else spell(v))


def size(least: int) -> Kind:
    what = "a size such as 512m or 1g, or none"
    return _quantity(what, "SIZE", _BYTES, (least, 1 << 60), text.size, True)


def count(least: int, most: int) -> Kind:
    return _quantity("a whole number, or none", "N", {"": 1}, (least, most), int, True)


TIME = _quantity(
    "a time such as 30, 500ms or 2m, or none", "TIME", _SECONDS, (0.001, 1e9), text.seconds, False
)


def _or_share(kind: Kind, of_host: Callable[[float], float]) -> Kind:
    """The same kind, but a percentage of what the host has is taken too."""

    def parse(value: Any, base: str) -> Any:
        if isinstance(value, str) and (match := _PERCENTAGE.fullmatch(value)):
            if not 0 < float(match[1]) <= 100:
                raise expected("a percentage above 0 and up to 100", value)
            value = of_host(float(match[1]) / 100)
        return kind.parse(value, base)

    pattern = f"{kind.schema['pattern']}|^{_PERCENTAGE.pattern}$"
    return kind._replace(parse=parse, schema={**kind.schema, "pattern": pattern})


def _of_memory(share: float) -> int:
    mebibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") >> 20
    return max(1, int(share * mebibytes)) << 20


def _of_cpus(share: float) -> float:
    return max(0.01, round(share * len(os.sched_getaffinity(0)), 2))


MEMORY = _or_share(size(1 << 20), _of_memory)
CPUS = _or_share(
    _quantity("a number such as 0.5 or 2, or none", "N", {"": 1}, (0.01, 8192), float, False),
    _of_cpus,
)


_STACK_SIZE = size(64 << 10)


def _stack(value: Any, base: str) -> Any:
    follows_memory = isinstance(value, str) and value.strip().lower() == "memory"
    return "memory" if follows_memory else _STACK_SIZE.parse(value, base)


STACK = Kind(
    _stack,
    "SIZE",
    {**_STACK_SIZE.schema, "pattern": _STACK_SIZE.schema["pattern"] + "|^(memory|Memory|MEMORY)$"},
    spell=lambda value: value if value == "memory" else _STACK_SIZE.spell(value),
)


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


def _image(value: Any, base: str) -> str | None:
    return None if string(value).strip().lower() == "none" else _name(value).strip()


def optional(parse: Parser, metavar: str) -> Kind:
    schema = {"type": ["string", "null"]}
    return Kind(lambda value, base: None if value is None else parse(value, base), metavar, schema)


def choice(*names: str) -> Kind:
    def parse(value: Any, base: str) -> str:
        if (name := string(value).strip().lower()) not in names:
            raise ValueError(f"{expected(' or '.join(names), value)}{text.nearest(name, names)}")
        return name

    spellings = [*names, *map(str.upper, names), *map(str.capitalize, names)]
    return Kind(parse, "|".join(names), {"enum": spellings})


def _items(value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    if not isinstance(value, list | tuple):
        raise expected("a list", value)
    return list(value)


def listing(
    parse: Parser, metavar: str, spell: Callable[[Any], Any] = str, schema: object = None
) -> Kind:
    return Kind(
        lambda value, base: tuple(parse(item, base) for item in _items(value)),
        metavar,
        {"type": "array", "items": schema or {"type": "string"}},
        repeated=True,
        spell=lambda items: [spell(item) for item in items],
    )


def _share(value: Any, base: str) -> Share:
    if isinstance(value, str) and value.endswith((":ro", ":rw")):
        raise expected("no :ro or :rw at the end, as the flag decides that", value)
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
    if base:
        raise expected("a table of names and values (pass_env passes on the caller's)", value)
    found = {}
    for item in _items(value):
        name, equals, content = string(item).partition("=")
        if equals:
            found[variable_name(name)] = content
        elif variable_name(name) in os.environ:
            found[name] = os.environ[name]
    return found


_TMPFS_SIZE = _or_share(size(4096), _of_memory)


def _tmpfs(value: Any, base: str) -> dict[str, dict[str, Any]]:
    """Only the fields that are given, so that a later source can change one and keep the other."""
    found: dict[str, dict[str, Any]] = {}
    pairs = value.items() if isinstance(value, Mapping) else map(_tmpfs_flag, _items(value))
    for path, spec in pairs:
        if f"{(path := sandbox_path(path))}/".startswith(("/proc/", "/dev/pts/")):
            raise ValueError(f"no tmpfs can be at {path}")
        found.setdefault(path, {}).update(_tmpfs_fields(spec))
    return found


def _tmpfs_flag(item: Any) -> tuple[str, str]:
    spelt = re.sub(r"(?i)^([^:]*),((?:no)?exec)$", r"\1:\2", string(item))
    return spelt.partition(":")[::2]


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
    return _fields(spec, {"size": _TMPFS_SIZE.parse, "noexec": boolean})


def _fields(spec: Mapping[Any, Any], parsers: dict[str, Parser]) -> dict[str, Any]:
    for key in spec.keys() - parsers.keys():
        raise ValueError(f"unknown key {key!r}{text.nearest(str(key), parsers)}")
    return {key: parsers[key](each, "") for key, each in spec.items()}


def _spell_tmpfs(mounts: dict[str, Tmpfs]) -> dict[str, Any]:
    return {p: {"size": _TMPFS_SIZE.spell(m.size), "noexec": m.noexec} for p, m in mounts.items()}


def _hostname(value: Any, base: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", string(value)):
        raise expected("a host name of up to 64 letters, digits, dots and dashes", value)
    return string(value)


def _label(pattern: str, what: str) -> Parser:
    def parse(value: Any, base: str) -> str | None:
        if (name := string(value).strip()).lower() == "none":
            return None
        if not re.fullmatch(pattern, name, re.ASCII):
            raise expected(f"{what}, or none", value)
        return name

    return parse


def integer(least: int, most: int, metavar: str = "N") -> Kind:
    """A number that is not a limit, and so cannot be none."""

    def parse(value: Any, base: str) -> int:
        number = value
        if isinstance(value, str) and re.fullmatch(r"[0-9]{1,12}", value.strip()):
            number = int(value)
        if type(number) not in (int, float) or not least <= number <= most or number % 1:
            raise expected(f"a whole number from {least} to {most}", value)
        return int(number)

    return Kind(parse, metavar, {"type": "integer", "minimum": least, "maximum": most})


def cpu_list(value: Any, base: str = "") -> tuple[int, ...] | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    cpus: set[int] = set()
    for item in value if isinstance(value, list | tuple) else [value]:
        for part in (str(item) if type(item) is int and abs(item) < 10**9 else string(item)).split(
            ","
        ):
            match = re.fullmatch(r"\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?\s*", part)
            if not match or int(match[2] or match[1]) < int(match[1]):
                raise expected("a list of CPUs such as 0-3,8", value)
            cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not cpus:
        raise expected("at least one CPU", value)
    return tuple(sorted(cpus))


def _spell_cpus(cpus: tuple[int, ...] | None) -> str:
    return "none" if cpus is None else ",".join(map(str, cpus))


def syscall_name(value: Any, base: str = "") -> str:
    from nsbox.seccomp import names

    if names.number_of(name := string(value).strip().lower()) is None:
        raise ValueError(
            f"unknown system call {reprlib.repr(value)}{text.nearest(name, names.known())}"
        )
    return name


def _allowed_syscall(value: Any, base: str) -> str:
    from nsbox.seccomp import rules

    if (name := syscall_name(value)) in rules.DEBUGGING:
        raise ValueError(f"{name} is always blocked, unless --allow-debug allows it")
    if name in rules.always_blocked():
        raise ValueError(f"{name} is always blocked, and no policy can allow it")
    return name


def _syscall_profile(value: Any, base: str) -> str:
    return name_or_file(value, base, ("default", "strict", "none"), (".json",))


def name_or_file(value: Any, base: str, names: Sequence[str], endings: tuple[str, ...]) -> str:
    """A shipped name, or else an absolute path. A stray file cannot pose as a shipped name."""
    name = _name(value)
    if isinstance(value, os.PathLike) or "/" in name or name.lower().endswith(endings):
        return os.path.join(base or os.getcwd(), host_path(name, ""))
    if name.strip().lower() not in names:
        hint = text.nearest(name, names) or f"; for a file, write ./{name[:80]}"
        raise ValueError(f"{expected(', '.join(names) + ' or a file', value)}{hint}")
    return name.strip().lower()


def _executables(value: Any, base: str) -> tuple[str, ...] | None:
    if value is not None and not _items(value):
        raise ValueError("an empty list would let nothing start; see allow_exec")
    return None if value is None else tuple(map(_name, _items(value)))


def _protected(value: Any, base: str) -> str:
    pattern = os.path.normpath(_name(value))
    if pattern == "." or ".." in pattern.split("/"):
        raise expected("a path or pattern within the workspace", value)
    return pattern


_RULE_FIELDS = {
    "type": choice("filesystem", "process", "network", "syscall"),
    "severity": choice("low", "medium", "high", "critical"),
    "action": choice("log", "terminate"),
    "threshold": integer(1, 10**6),
}


def _rule(value: Any, base: str) -> ResponseRule:
    if isinstance(value, str):  # as a flag: type=process,action=log
        value = dict(part.strip().partition("=")[::2] for part in value.split(","))
    if not isinstance(value, Mapping) or "action" not in value:
        raise expected(
            "a rule with an action, and optionally a type, severity and threshold", value
        )
    rule = ResponseRule(**_fields(value, {key: kind.parse for key, kind in _RULE_FIELDS.items()}))
    if rule.action == "terminate" and rule.severity == "low":
        raise ValueError("low violations are harmless probing, and cannot end a run")
    if rule.action == "log" and rule.threshold:
        raise ValueError("a threshold does nothing in a rule that only logs")
    return rule


_TEXT = {"type": "string"}
_RULE_SCHEMA = {
    "type": "object",
    "properties": {key: kind.schema for key, kind in _RULE_FIELDS.items()},
    "required": ["action"],
    "additionalProperties": False,
}
_TMPFS_SCHEMA = {
    "type": ["object", "string", "integer", "null"],
    "properties": {"size": _TMPFS_SIZE.schema, "noexec": {"type": "boolean"}},
    "additionalProperties": False,
}

BOOLEAN = Kind(boolean, "", {"type": "boolean"})
OPTIONAL_BOOLEAN = optional(boolean, "")._replace(schema={"type": ["boolean", "null"]})
FOLDER = optional(host_path, "DIR")
FILE = optional(host_path, "FILE")
IMAGE = optional(_image, "NAME")
SOCKET = optional(host_path, "SOCKET")
INTERPRETER = optional(_interpreter, "INTERPRETER")
SANDBOX_FOLDER = optional(_name, "DIR")
CGROUP = optional(_name, "CGROUP")
APPARMOR = optional(_label(r"[\w/][\w./+@-]{0,254}", "the name of a profile"), "PROFILE")
SELINUX = optional(
    _label(r"(?:[\w.-]{1,255}:){2}[\w.:,-]{1,2000}", "a label such as user:role:type:s0"), "LABEL"
)
HOSTNAME = Kind(_hostname, "NAME", _TEXT)
ID = integer(0, 2**31 - 1, "ID")
CPUSET = Kind(cpu_list, "CPUS", {"type": ["string", "integer", "array", "null"]}, spell=_spell_cpus)
PATHS = listing(host_path, "PATH")
FILES = listing(host_path, "FILE")
PROTECTED = listing(_protected, "PATTERN")
NAMES = listing(variable_name, "NAME")
SHARES = listing(_share, "SRC[:DEST]", lambda s: s.source + (f":{s.dest}" if s.dest else ""))
SYSCALLS = listing(syscall_name, "NAME")
ALLOWED_SYSCALLS = listing(_allowed_syscall, "NAME")
SYSCALL_PROFILE = Kind(_syscall_profile, "NAME|FILE", _TEXT)
EXECUTABLES = Kind(_executables, "PATH", {"type": ["array", "null"], "items": _TEXT}, True)
RULES = listing(_rule, "KEY=VALUE,...", msgspec.to_builtins, _RULE_SCHEMA)
ENV = Kind(_env, "NAME[=VALUE]", {"type": "object", "additionalProperties": _TEXT}, True)
TMPFS = Kind(
    _tmpfs,
    "PATH[:SIZE][,noexec]",
    {"type": "object", "additionalProperties": _TMPFS_SCHEMA},
    repeated=True,
    spell=_spell_tmpfs,
)
