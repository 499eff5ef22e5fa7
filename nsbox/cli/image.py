"""`nsbox image`."""

import click


@click.group("image")
def command() -> None:
    """Build, import and verify root file systems."""
