"""`nsbox learn`."""

import click


@click.command("learn")
def command() -> None:
    """Write a least-privilege policy for a command."""
    raise click.UsageError("this command is not ready")
