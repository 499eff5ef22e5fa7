"""Finding the subcommand."""

from __future__ import annotations

import importlib

import click

from nsbox import __version__, text
from nsbox.cli.messages import REFUSED, say

# Each subcommand's module, which is imported on use, and its name there.
_COMMANDS = {"exec": ("exec", "command"), "dev": ("dev", "command"), "undo": ("undo", "command")}
_COMMANDS |= {name: ("named", name) for name in ("start", "stop", "ps", "clean")}
_COMMANDS |= {name: (name, "command") for name in ("batch", "mcp", "learn")}
_COMMANDS |= {
    name: (name, "command")
    for name in ("policy", "image", "doctor", "verify", "changes", "quarantine", "audit", "metrics")
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            hint = (
                text.nearest(cmd_name, _COMMANDS) or f"; to run it, use: nsbox exec -- {cmd_name}"
            )
            raise click.UsageError(f"unknown command {cmd_name!r}{hint}")
        module, name = _COMMANDS[cmd_name]
        command: click.Command = getattr(
            importlib.import_module(f"nsbox.cli.commands.{module}"), name
        )
        return command


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="nsbox %(version)s")
@click.pass_context
def _nsbox(ctx: click.Context) -> int:
    """Run untrusted commands in a Linux sandbox.

    \b
    Examples:
      nsbox dev
      nsbox exec -- id
      nsbox exec -w . -- make test
      nsbox exec --json --timeout 2 --memory 64m -- python3 -c 'print(6 * 7)'
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help(), err=True)
    return REFUSED


def run() -> int:
    try:
        return int(_nsbox.main(prog_name="nsbox", standalone_mode=False) or 0)
    except click.ClickException as error:
        if error.format_message().startswith("Usage:"):  # a group with no subcommand
            error.show()
        else:
            say(" ".join(error.format_message().split()))
        return REFUSED
    except click.Abort:
        return 130
