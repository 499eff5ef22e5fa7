"""Whether a case went inside as it did outside."""

import re
from collections import Counter
from fnmatch import filter as matching

VIOLATION = 159
_SHOWN = 8


def problems(case, outside, inside):
    """A case that fails on both sides, or has nothing to compare, does not pass."""
    if any(outside.exit_codes):
        return [f"it fails outside too, with {outside.exit_codes}"]
    if not outside.lines:
        return [f"no output matches {case.results}"]
    if absent := [each for each in case.products if not matching(outside.files, each)]:
        return [f"it makes no {each}" for each in absent]
    if VIOLATION in inside.exit_codes:
        return ["it was ended as a violation", *inside.said]
    if case.says:
        return _unexplained(case, inside)
    found = []
    if inside.exit_codes != outside.exit_codes:
        found.append(f"it exits with {inside.exit_codes}")
    found += _one_sided("line", outside.lines, inside.lines)
    found += _one_sided("file", *(map(" ".join, x.files.items()) for x in (outside, inside)))
    noise = [line for line in inside.said if not (case.remark and re.search(case.remark, line))]
    return found + noise[:_SHOWN]


def _unexplained(case, inside):
    if not any(inside.exit_codes):
        return ["it works now, so the case should compare its results"]
    if len(inside.said) != 1 or not re.search(case.says, inside.said[0]):
        return [f"nsbox should say one line that matches {case.says}", *inside.said]
    return []


def _one_sided(what, outside, inside):
    outside, inside, found = Counter(outside), Counter(inside), []
    for side, extra in ("outside", outside - inside), ("inside", inside - outside):
        found += [f"{what} only {side}: {each[:200]}" for each in sorted(extra)[:_SHOWN]]
        found += [f"and {len(extra) - _SHOWN} more"] if len(extra) > _SHOWN else []
    return found
