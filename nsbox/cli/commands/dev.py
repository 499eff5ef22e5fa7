"""`nsbox dev`."""

from __future__ import annotations

from typing import Any

import click

from nsbox.cli import options, run_command
from nsbox.cli.commands import exec as commands_exec


def _develop(**flags: Any) -> int:
    return run_command.develop(**options.given(flags))


command = click.Command(
    "dev",
    context_settings=commands_exec.command.context_settings,
    callback=_develop,
    params=[each for each in commands_exec.command.params if each.name != "inside_of"],
    help="""Work in the current project, in a sandbox that feels like none.

    It is `nsbox exec -p dev -w .`, with your shell if there is no command. The project keeps its
    path and changes at once, and `nsbox undo` takes a run back. There is no network until you ask.
    A policy that you name comes on top of the profile.

    \b
    Examples:
      nsbox dev
      nsbox dev --allow-host @npm -- npm ci
      nsbox dev --publish 5173 -- npm run dev
    """,
)
