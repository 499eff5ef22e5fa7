"""Where nsbox's own files are."""

import os

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SYSTEM_CONFIG = "/etc/nsbox"


def shipped(*parts: str) -> str:
    """A path in `profiles/` or `rootfs/`: inside the wheel's package, beside a checkout's."""
    installed = os.path.join(PACKAGE, "_data")
    return os.path.join(installed if os.path.isdir(installed) else os.path.dirname(PACKAGE), *parts)


def _xdg(variable: str, default: str) -> list[str]:
    # The XDG specification says to ignore a relative path, which would mean the current folder.
    bases = os.environ.get(variable, ""), os.path.expanduser(default)
    return [os.path.join(base, "nsbox") for base in bases if os.path.isabs(base)]


def user_config() -> list[str]:
    """The folder in use, then the one that a call without XDG_CONFIG_HOME would use."""
    return _xdg("XDG_CONFIG_HOME", "~/.config")


def state() -> list[str]:
    """The folder in use, then those that a call with fewer variables set would use."""
    named = os.environ.get("NSBOX_STATE_DIR")
    return ([os.path.abspath(named)] if named else []) + _xdg("XDG_STATE_HOME", "~/.local/state")
