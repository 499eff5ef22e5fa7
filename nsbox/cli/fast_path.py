"""Reading a plain command line of `nsbox exec` as click would, without importing click."""

from __future__ import annotations

from typing import Any

from nsbox.policy.model import SETTINGS

_SWITCHES = {"--json": "as_json", "-v": "verbose", "--verbose": "verbose"}
_SINGLE = {"--in": "inside_of", "--result": "result_path", "--tool": "tool"}
_REPEATED = {"--approve": "approve", "-p": "policy", "--policy": "policy"}


def parse(words: list[str]) -> dict[str, Any] | None:
    """The arguments for `run_command.execute`, or None for anything that click has to see."""
    switches = {flag: (name, True) for flag, name in _SWITCHES.items()}
    single, repeated = dict(_SINGLE), dict(_REPEATED)
    for each in SETTINGS.values():
        if each.kind.is_switch:
            switches[each.flag] = each.keyword, True
            switches[f"--no-{each.flag[2:]}"] = each.keyword, False
        else:
            (repeated if each.kind.repeated else single).update(
                dict.fromkeys(each.flags, each.keyword)
            )
    found: dict[str, Any] = {}
    rest = words[::-1]
    while rest and rest[-1].startswith("-") and (word := rest.pop()) != "--":
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if word in switches:
            found[switches[word][0]] = switches[word][1]
        elif (flag not in single and flag not in repeated) or not (equals or rest):
            return None
        elif flag in single:
            found[single[flag]] = value if equals else rest.pop()
        else:
            found[repeated[flag]] = *found.get(repeated[flag], ()), value if equals else rest.pop()
    if not rest or len(found.get("policy", ())) > 1:
        return None
    if "policy" in found:
        found["policy"] = found["policy"][0]
    return {"words": tuple(rest[::-1]), **found}
