"""`nsbox metrics`."""

import click

from nsbox.audit import metrics
from nsbox.cli import options
from nsbox.cli.messages import show_json
from nsbox.system import state


@click.command("metrics")
@options.as_json
def command(as_json: bool) -> None:
    """Print totals over the audit log, in Prometheus's text format."""
    totals = metrics.collect(state.path_of("audit"))
    if as_json:
        show_json(metrics.as_json(totals))
    else:
        print(metrics.as_prometheus(totals))
