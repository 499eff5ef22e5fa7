"""Reading JSON and TOML as people save them, and pointing at the place of a mistake."""

import codecs
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nsbox import text
from nsbox.errors import PolicyError
from nsbox.system.linux.paths import read_regular

Place = tuple[str | int, ...]

_LARGEST = 1 << 20
_DEEPEST = 32
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_JSON_TOKEN = re.compile(rf"{_STRING}|[{{}}\[\],:]")
_TOML_NOISE = re.compile(
    rf'''"""(?s:.*?)(?:"""|\Z)|\'\'\'(?s:.*?)(?:\'\'\'|\Z)|{_STRING}|'[^'\n]*'?|#.*'''
)


class Document(NamedTuple):
    name: str
    data: Any
    source: str = ""
    is_json: bool = False

    def error(self, place: Place, message: str) -> PolicyError:
        line = self._line(place)
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:80]}" for p in place).lstrip(".")
        where = f"{self.name}, line {line}" if line else self.name
        return PolicyError(": ".join(filter(None, [where, path, message])))

    def table(self, place: Place, value: Any, known: list[str]) -> Mapping[str, Any]:
        """Check that `value` is a table of known keys."""
        if not isinstance(value, Mapping):
            raise self.error(place, f"expected a table of keys, not {type(value).__name__}")
        for key in value:
            if key not in known:
                hint = text.nearest(str(key), known) or f"; expected one of {', '.join(known)}"
                raise self.error((*place, str(key)), f"unknown key{hint}")
        return value

    def _line(self, place: Place) -> int | None:
        if not place:
            return None
        if self.is_json:
            found = (offset for at, offset in _json_keys(self.source) if at == place[: len(at)])
            offset = max(found, default=None)
            return None if offset is None else _line_at(self.source, offset)
        offset = 0
        for key in (part for part in place if isinstance(part, str)):
            pattern = rf"""(?m)^[^#\n]*?(?<![\w-])({re.escape(key)})["']?[ \t]*[=.\]]"""
            if not (
                match := re.compile(pattern).search(
                    self.source, self.source.rfind("\n", 0, offset) + 1
                )
            ):
                return None
            offset = match.start(1)
        return _line_at(self.source, offset)


def _line_at(source: str, offset: int) -> int:
    return source.count("\n", 0, offset) + 1


def load(path: str) -> Document:
    if path.startswith(("/dev/", "/proc/")):  # a pipe that the caller made, such as <(...)
        return parse(path, read(path))
    try:
        content = read_regular(os.fsencode(os.path.realpath(path)), _LARGEST + 1)
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}") from error
    return parse(path, content)


def read(path: str) -> bytes:
    """All of a small file or a pipe that the user has named."""
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST + 1)
    except OSError as error:
        raise PolicyError(f"{path}: {error.strerror}") from error
    check_size(path, len(content))
    return content


def check_size(name: str, size: int) -> None:
    if size > _LARGEST:
        raise PolicyError(f"{name}: the file is larger than 1 MiB")


def decode(name: str, content: bytes) -> str:
    try:
        source = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{name}, line {line}: not UTF-8 or UTF-16; save it as UTF-8") from None
    return source.lstrip(codecs.BOM_UTF8.decode()).replace("\r\n", "\n").replace("\r", "\n")


def parse(name: str, content: bytes) -> Document:
    check_size(name, len(content))
    source = decode(name, content)
    ending = os.path.splitext(name)[1].lower()
    if ending == ".json" or (ending != ".toml" and source.lstrip().startswith("{")):
        return Document(name, _parse_json(name, source), source, is_json=True)
    return Document(name, _parse_toml(name, source), source)


def _json_keys(source: str) -> Iterator[tuple[Place, int]]:
    """The place and offset of each key. Raises RecursionError if the nesting is absurd."""
    place: list[str | int] = []
    previous = None
    for token in _JSON_TOKEN.finditer(source):
        if token[0] in "{[":
            place.append(0 if token[0] == "[" else "")
            if len(place) > _DEEPEST:
                raise RecursionError
        elif not place:
            pass
        elif token[0] in "}]":
            place.pop()
        elif token[0] == "," and isinstance(place[-1], int):
            place[-1] += 1
        elif token[0] == ":" and previous and previous[0].startswith('"'):
            try:
                place[-1] = json.loads(previous[0])
            except ValueError:  # the parser will say what is wrong with it
                return
            yield tuple(place), previous.start()
        previous = token


def _parse_json(name: str, source: str) -> Any:
    try:
        keys = list(_json_keys(source))
        data = json.loads(source)
    except RecursionError:
        raise PolicyError(f"{name}: nested more than {_DEEPEST} deep") from None
    except json.JSONDecodeError as error:
        offset, cause = _explain_json(source, error)
        column = offset - source.rfind("\n", 0, offset)
        where = f"{name}, line {_line_at(source, offset)}, column {column}"
        raise PolicyError(f"{where}: {cause}") from None
    except ValueError:
        raise PolicyError(f"{name}: a number is too long") from None
    seen: dict[Place, int] = {}
    for place, offset in keys:
        if place in seen:
            first = _line_at(source, seen[place])
            where = f"{name}, line {_line_at(source, offset)}"
            raise PolicyError(f"{where}: duplicate key {place[-1]!r}, first given on line {first}")
        seen[place] = offset
    return data


def pasting_mishap(rest: str) -> str | None:
    """Why a parser stopped at the start of `rest`, if that came along from a page or a chat."""
    if rest.startswith("```"):
        return "take out the Markdown fence"
    if rest and not (rest[0].isascii() or rest[0].isprintable()):
        return f"take out the invisible character U+{ord(rest[0]):04X}"
    return None


def _explain_json(source: str, error: json.JSONDecodeError) -> tuple[int, str]:
    before, rest = source[: error.pos].rstrip(), source[error.pos :]
    if not source.strip():
        return 0, "the file is empty"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return len(before) - 1, "JSON allows no trailing comma"
    if re.match(r",\s*[}\]]", rest):
        return error.pos, "JSON allows no trailing comma"
    if rest.startswith(("//", "/*", "#")):
        return error.pos, "JSON has no comments; TOML has"
    if rest.startswith(("'", "\u2018", "\u201c", "\u201d")):
        return error.pos, 'JSON needs plain double quotes (")'
    return error.pos, f"not valid JSON: {pasting_mishap(rest) or error.msg.removesuffix(' at')}"


def _parse_toml(name: str, source: str) -> Any:
    import tomllib

    bare = _TOML_NOISE.sub("x", source)
    depth = 0
    for bracket in re.findall(r"[\[\]{}]", bare):
        depth += 1 if bracket in "[{" else -1
        if depth > _DEEPEST:
            break
    if depth > _DEEPEST or any(key.count(".") > _DEEPEST for key in re.split(r"[\n=,]", bare)):
        raise PolicyError(f"{name}: nested more than {_DEEPEST} deep")
    try:
        return tomllib.loads(source)
    except (ValueError, RecursionError) as error:
        cause = re.sub(r"Cannot (overwrite a value|declare .* twice)", "duplicate key", str(error))
        match = re.search(r" \(at (?:line (\d+), column (\d+)|end of document)\)", cause)
        if not match:
            raise PolicyError(f"{name}: not valid TOML: {cause}") from None
        lines = source.rstrip("\n").split("\n")
        line = min(int(match[1] or len(lines)), len(lines))
        shown = lines[line - 1].partition("=")[0].strip()[:60]  # not the value, maybe a secret
        rest = lines[line - 1][int(match[2]) - 1 :] if match[2] else ""
        cause = pasting_mishap(rest) or cause[: match.start()]
        raise PolicyError(f"{name}, line {line}: not valid TOML at {shown!r}: {cause}") from None
