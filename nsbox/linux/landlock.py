"""Landlock, as far as it restricts which files are executed or changed, and abstract sockets."""

from __future__ import annotations

import struct

from nsbox.linux.calls import syscall, words

EXECUTE = 1 << 0
REFER = 1 << 13  # from ABI 2: moving a file between folders, which any ruleset otherwise forbids
ABSTRACT_SOCKETS = 1 << 0  # a scope, from ABI 6: only those made within the domain can be reached
_WRITE, _REMOVE_OR_MAKE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 14
_RULE_PATH_BENEATH = 1


def abi() -> int:
    return syscall("landlock_create_ruleset", 0, 0, 1)


def changes() -> int:
    """Every access that changes a file, as far as this kernel knows them."""
    return _WRITE | _REMOVE_OR_MAKE | (_TRUNCATE if abi() >= 3 else 0)


def scopes() -> int:
    """ABSTRACT_SOCKETS, if this kernel has it."""
    try:
        return ABSTRACT_SOCKETS if abi() >= 6 else 0
    except OSError:
        return 0


def new_ruleset(handled: int, scoped: int = 0) -> int:
    return syscall("landlock_create_ruleset", words(handled, 0, scoped), 24, 0)


def allow(ruleset: int, fd: int, access: int) -> None:
    syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, fd), 0)


def restrict_self(ruleset: int) -> None:
    syscall("landlock_restrict_self", ruleset, 0)
