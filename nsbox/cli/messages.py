"""nsbox's own words: messages on stderr behind `nsbox: `, and reports on stdout. All escaped."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress

from nsbox.text import printable

REFUSED = 125


def say(message: str) -> None:
    with suppress(OSError):  # nowhere left to complain
        os.write(2, f"nsbox: {printable(message)}\n".encode())


def ask(question: str) -> bool | None:
    """The answer of the person at the terminal, or None if there is none."""
    if not (os.isatty(0) and os.isatty(2)):
        return None
    os.write(2, f"nsbox: {printable(question)} [y/N] ".encode())
    return os.read(0, 1024).strip().lower() in (b"y", b"yes")


def show(line: str = "") -> None:
    """A line of a report, on stdout."""
    print("\t".join(map(printable, line.split("\t"))), flush=True)


def show_json(data: object, indent: int | None = 2) -> None:
    print(json.dumps(data, indent=indent), flush=True)


def show_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(map(str.ljust, row, widths)).rstrip())
