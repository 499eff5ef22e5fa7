"""Telling from a client's first bytes whether they will name a host."""

from __future__ import annotations

import re
from typing import Literal

Protocol = Literal["tls", "http", "other"]

# Wider than HTTP's grammar: whatever a lax server takes for a request must reach the strict parser.
# One that splits the line as Latin-1 text, as Python's does, knows six more kinds of white space.
SPACE = re.compile(_SPACE := rb"[\s\x1c-\x1f\x85\xa0]")
_LINE = re.compile(rb"%b*+(?:[!#$%%&'*+.^_`|~\w-]++(?:(?!\n)%b([^\n]*+))?)?" % (_SPACE, _SPACE))
_VERSION = re.compile(_SPACE + b"HTTP/", re.IGNORECASE)
_TLS_RECORDS = range(20, 25)


def protocol(data: bytes) -> Protocol | None:
    """None if only more bytes can tell."""
    if may_be_tls(data):
        return "tls" if data[1:] else None
    line = _LINE.match(data)
    assert line
    if _VERSION.search(line[1] or b""):
        return "http"
    return None if line.end() == len(data) else "other"


def may_be_tls(data: bytes) -> bool:
    return bool(data) and data[0] in _TLS_RECORDS and data[1:2] in (b"", b"\x03")
