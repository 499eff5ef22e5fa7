"""Telling from a client's first bytes whether they will name a host."""

from __future__ import annotations

import re
from typing import Literal

from nsbox.gateway import tls

Protocol = Literal["tls", "http", "other"]

# Wider than HTTP's grammar: whatever a lax server takes for a request must reach the strict parser.
# One that splits the line as Latin-1 text, as Python's does, knows six more kinds of white space.
_SPACE = rb"[\s\x1c-\x1f\x85\xa0]"
_LINE = re.compile(rb"%b*+(?:[!#$%%&'*+.^_`|~\w-]++(?:(?!\n)%b([^\n]*+))?)?" % (_SPACE, _SPACE))
VERSION = re.compile(_SPACE + b"HTTP/", re.IGNORECASE)


def protocol(data: bytes) -> Protocol | None:
    """None if only more bytes can tell."""
    if data and data[0] in tls.RECORD_TYPES and data[1:2] in (b"", b"\x03"):
        verdict = tls.leads_to_hello(data)
        return None if verdict is None else "tls" if verdict else "other"
    line = _LINE.match(data)
    assert line
    if VERSION.search(line[1] or b""):
        return "http"
    return None if line.end() == len(data) else "other"


def is_one_word(undecided: bytes) -> bool:
    return undecided[0] not in tls.RECORD_TYPES and not re.search(_SPACE, undecided)
