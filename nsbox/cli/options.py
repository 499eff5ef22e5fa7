"""The options that commands share: a flag for each setting of the policy, and --json."""

from __future__ import annotations

from typing import Any

import click

from nsbox.policy.files import PROFILES
from nsbox.policy.model import SETTINGS, Setting

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _option(setting: Setting) -> click.Option:
    shown = setting.default is not None and not setting.kind.repeated
    default = f" [default: {setting.kind.spell(setting.default)}]" if shown else ""
    if setting.kind.is_switch:
        switch = f"{setting.flag}/--no-{setting.flag[2:]}"
        return click.Option([switch, setting.keyword], default=None, help=setting.help + default)
    return click.Option(
        [*setting.flags, setting.keyword],
        metavar=setting.kind.metavar,
        multiple=setting.kind.repeated,
        help=setting.help + default,
    )


def with_settings(command: click.Command) -> click.Command:
    about = f"A policy file, or a profile: {', '.join(PROFILES)}."
    policy = click.Option(["-p", "--policy"], metavar="NAME|FILE", multiple=True, help=about)
    command.params += [policy, *map(_option, SETTINGS.values())]
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The settings that were on the command line, still as text."""
    found = {keyword: value for keyword, value in options.items() if value not in (None, ())}
    if len(found.get("policy", ())) > 1:
        raise click.UsageError("--policy can be given once; one policy can extend another")
    return found | ({"policy": found["policy"][0]} if "policy" in found else {})
