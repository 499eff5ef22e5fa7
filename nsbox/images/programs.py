"""The host's programs that images need."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable

from nsbox.errors import SetupError

_PACKAGES = {
    "ssh-keygen": "openssh-client",
    "newuidmap": "uidmap",
    "setpriv": "util-linux",
    "unshare": "util-linux",
    "apt-get": "apt",
    "apt-config": "apt",
}
# A mirror's or a proxy's login, and the query with which a registry signs a redirect.
_URL_SECRETS = re.compile(r"""(://)(?:[^\s/]*@)?([^\s?"']*)(?:\?(?:[^\s"'\\]|\\u)*)?""")


def find(name: str, look_up: Callable[[str], str | None] = shutil.which) -> str:
    if path := look_up(name):
        return path
    package = _PACKAGES.get(name, name)
    raise SetupError(f"{name} is not installed; on Debian or Ubuntu: sudo apt install {package}")


def complaint(output: bytes, lines: int = 1) -> str:
    """The end of what a program said, for an error message, without the secrets of its URLs."""
    text = _URL_SECRETS.sub(r"\1\2", output.decode(errors="replace"))
    said = [line.strip() for line in text.splitlines() if line.strip()]
    return "; ".join(said[-lines:])[-1000:] or "it gave no reason"
