"""The host's programs that images need."""

from __future__ import annotations

import shutil

from nsbox.errors import SetupError

_PACKAGES = {
    "ssh-keygen": "openssh-client",
    "newuidmap": "uidmap",
    "setpriv": "util-linux",
    "unshare": "util-linux",
    "apt-get": "apt",
    "apt-config": "apt",
}


def find(name: str) -> str:
    if path := shutil.which(name):
        return path
    package = _PACKAGES.get(name, name)
    raise SetupError(f"{name} is not installed; on Debian or Ubuntu: sudo apt install {package}")


def complaint(output: bytes, lines: int = 1) -> str:
    """The end of what a program said, for an error message."""
    said = [line.strip() for line in output.decode(errors="replace").splitlines() if line.strip()]
    return "; ".join(said[-lines:])[-1000:] or "it gave no reason"
