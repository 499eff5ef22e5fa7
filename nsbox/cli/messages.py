"""nsbox's own words, which go to stderr behind `nsbox: `."""

import os
from contextlib import suppress

from nsbox.text import printable

REFUSED = 125


def say(message: str) -> None:
    with suppress(OSError):  # nowhere left to complain
        os.write(2, f"nsbox: {printable(message)}\n".encode())
