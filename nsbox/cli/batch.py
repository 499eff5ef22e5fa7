"""`nsbox batch`."""

import click


@click.command("batch")
def command() -> None:
    """Run many jobs, each in a fresh sandbox."""
    raise click.UsageError("this command is not ready")
