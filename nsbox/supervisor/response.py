"""The response rules: which violations count, and when they end a sandbox. No I/O."""

from __future__ import annotations

import operator
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nsbox.wire import Refusal, Refusals, Response

_SEVERITIES = "low", "medium", "high", "critical"


def refusal_of(refusals: Refusals, number: int, arguments: list[int]) -> tuple[str, Refusal]:
    """The call's name and the rule that sent it here, from the values in its registers alone."""
    rules, unlisted_errno, names = refusals
    name = names.get(number, "unknown")
    matching = [rule for rule in rules.get(number, ()) if matches(rule[0], arguments)]
    if matching:  # the gravest, since a policy may deny what is blocked anyway
        return name, max(matching, key=lambda rule: _SEVERITIES.index(rule[3].lower()))
    why, hint = "It is not on the whitelist", f"--allow-syscall {name} allows it"
    if number not in names:
        why, hint = (
            "It is newer than the calls that nsbox knows",
            "programs fall back to older calls",
        )
    return name, ([], unlisted_errno, "SYSCALL", "LOW", why, hint)


def matches(conditions: list[tuple[int, str, int, int]], arguments: list[int]) -> bool:
    return all(_holds(arguments[at], op, value, mask) for at, op, value, mask in conditions)


def _holds(argument: int, op: str, value: int, mask: int) -> bool:
    if op == "masked":
        return argument & mask == value & mask
    return bool(getattr(operator, op)(argument, value))


class Tally:
    def __init__(self, response: Response) -> None:
        self._rules = response["rules"]
        self._default_threshold = response["max_violations"]
        self._counts: Counter[int | None] = Counter()

    def add(self, kind: str, severity: str) -> tuple[int, int | None] | None:
        """Returns (count, threshold) if the violation counts.

        The last rule that matches decides. Those with no threshold of their own share one count.
        """
        rank = _SEVERITIES.index(severity.lower())
        for index, (action, wanted, bound, threshold) in reversed(list(enumerate(self._rules))):
            # Each reaches in its own direction, so that logging the mild never excuses the grave.
            if action == "log":
                in_range = rank <= _SEVERITIES.index(bound or "critical")
            else:
                in_range = rank >= _SEVERITIES.index(bound or "medium")
            if in_range and wanted in (None, kind.lower()):
                if action == "log":
                    return None
                counter = index if threshold else None
                self._counts[counter] += 1
                return self._counts[counter], threshold or self._default_threshold
        return None
