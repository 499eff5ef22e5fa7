"""A flag for each setting of the policy."""

from __future__ import annotations

from typing import Any

import click

from nsbox.policy.model import SETTINGS, Setting


def _option(setting: Setting) -> click.Option:
    shown = setting.default is not None and not setting.kind.repeated
    default = f" [default: {setting.kind.spell(setting.default)}]" if shown else ""
    return click.Option(
        [*setting.flags, setting.keyword],
        metavar=setting.kind.metavar,
        multiple=setting.kind.repeated,
        help=setting.help + default,
    )


def with_settings(command: click.Command) -> click.Command:
    command.params[:0] = map(_option, SETTINGS.values())
    return command


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The settings that were on the command line, still as text."""
    return {keyword: value for keyword, value in options.items() if value not in (None, ())}
