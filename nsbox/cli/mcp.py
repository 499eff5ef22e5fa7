"""`nsbox mcp`."""

import click


@click.command("mcp")
def command() -> None:
    """Serve a sandbox to an agent."""
    raise click.UsageError("this command is not ready")
