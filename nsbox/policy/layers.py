"""Merging the sources of settings into the one policy that a run obeys."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from nsbox import text
from nsbox.errors import PolicyError
from nsbox.policy.model import SECTIONS, SETTINGS, Policy, Setting
from nsbox.policy.values import Tmpfs


class Effective(NamedTuple):
    policy: Policy
    asked: frozenset[str]  # the keywords of the settings that are not defaults


def resolve(given: Mapping[str, Any], flags: bool = False, interactive: bool = False) -> Effective:
    """`flags` makes errors name a setting by its flag; `interactive` lifts the default timeout."""
    merged = {keyword: setting.default for keyword, setting in SETTINGS.items()}
    if interactive:
        merged["timeout"] = None
    for keyword, raw in given.items():
        setting = _setting(keyword)
        try:
            value = setting.kind.parse(raw, "")
        except ValueError as error:
            raise PolicyError(f"{setting.flag if flags else keyword}: {error}") from None
        merged[keyword] = _merge(setting, merged[keyword], value)
    sections: dict[str, Any] = {
        name: struct(**{s.key: merged[s.keyword] for s in SETTINGS.values() if s.section == name})
        for name, struct in SECTIONS.items()
    }
    return Effective(Policy(**sections), frozenset(given))


def _setting(keyword: str) -> Setting:
    if keyword in SETTINGS:
        return SETTINGS[keyword]
    meant = next((s.keyword for s in SETTINGS.values() if text.flag(keyword) in s.flags), keyword)
    raise PolicyError(f"unknown setting {keyword!r}{text.nearest(meant, SETTINGS)}")


def _merge(setting: Setting, earlier: Any, later: Any) -> Any:
    if setting.keyword == "tmpfs":
        later = {p: msgspec.structs.replace(earlier.get(p, Tmpfs()), **f) for p, f in later.items()}
    if not setting.kind.repeated:
        return later
    return earlier | later if isinstance(earlier, dict) else tuple(dict.fromkeys(earlier + later))
