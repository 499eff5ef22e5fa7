"""Filters as data, and the files in profiles/syscalls that describe them."""

import errno
from functools import cache
from typing import Literal

import msgspec

from nsbox import folders

Operator = Literal["eq", "ne", "lt", "le", "gt", "ge", "masked"]


class Condition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A test of one argument. "masked" means `argument & mask == value`."""

    arg: int
    op: Operator
    value: int
    mask: int = 0


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What happens to these calls when all the conditions hold."""

    names: tuple[str, ...]
    # "allow", an errno name, or "pretend", which returns 0 without making the call.
    action: str
    when: tuple[Condition, ...] = ()
    why: str = ""


class Filter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1]
    default: str
    rules: tuple[Rule, ...]
    description: str = ""


@cache
def shipped(name: str) -> Filter:
    with open(folders.shipped("profiles", "syscalls", f"{name}.json"), "rb") as file:
        return msgspec.json.decode(file.read(), type=Filter)


def guard() -> Filter:
    """The filter that every sandbox gets, whatever else its policy says."""
    return shipped("always-blocked")


def errno_of(action: str) -> int:
    return 0 if action == "pretend" else int(getattr(errno, action))


@cache
def filters(profile: str) -> tuple[Filter, Filter]:
    """The guard and the profile, in loading order.

    They stay two filters because the kernel then takes the stricter verdict: no rule of a profile
    can undo one of the guard. Between two errors the later filter's wins, so the profile repeats
    the guard's plain refusals.
    """
    chosen = shipped(profile)
    refusals = tuple(rule for rule in guard().rules if not rule.when)
    return guard(), msgspec.structs.replace(chosen, rules=refusals + chosen.rules)
