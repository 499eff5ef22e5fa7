"""Landlock, as far as it restricts which files can be executed."""

from __future__ import annotations

import struct

from nsbox.linux.calls import syscall, words

EXECUTE = 1 << 0
REFER = 1 << 13  # from ABI 2: moving a file between folders, which any ruleset otherwise forbids
_RULE_PATH_BENEATH = 1


def abi() -> int:
    return syscall("landlock_create_ruleset", 0, 0, 1)


def new_ruleset(handled: int) -> int:
    return syscall("landlock_create_ruleset", words(handled), 8, 0)


def allow(ruleset: int, fd: int, access: int) -> None:
    syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, fd), 0)


def restrict_self(ruleset: int) -> None:
    syscall("landlock_restrict_self", ruleset, 0)
