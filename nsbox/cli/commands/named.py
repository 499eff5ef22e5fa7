"""`nsbox start`, `stop`, `ps` and `clean`."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from typing import Any

import click

from nsbox.api.named import client, server
from nsbox.cgroups import group, layout
from nsbox.cli import options
from nsbox.cli.messages import REFUSED, ask, say, show, show_json, show_table
from nsbox.client import approvals, runner
from nsbox.client.run_config import RunConfig
from nsbox.errors import Error, SandboxError
from nsbox.policy import layers
from nsbox.protocol import endings
from nsbox.result import as_text
from nsbox.system import state


class _Talking(runner.StdioHandler):
    def ask(self, question: str) -> bool | None:
        return ask(question)

    def say(self, message: str) -> None:
        say(message)


@options.with_settings
@click.command("start")
@click.argument("name")
@click.option("--lifetime", metavar="TIME", help="Stop it after this long. [default: none]")
@click.option("--tool", metavar="NAME", help="Name what is run, so that an escape attempt bars it.")
@click.option("--approve", multiple=True, metavar="WHAT", help=approvals.HELP)
@options.as_json
def start(
    name: str,
    lifetime: str | None,
    tool: str | None,
    approve: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Start a sandbox that lasts until `nsbox stop`.

    \b
    Example:
      nsbox start dev -w . --memory 2g
      nsbox exec --in dev -- make
      nsbox stop dev
    """
    client.path_of(name, "lock")
    blueprint = RunConfig(layers.resolve(options.given(flags), flags=True), tool, approve)
    sandbox_id = server.start(name, blueprint, _Talking(), lifetime)
    if as_json:
        show_json({"name": name, "id": sandbox_id})


def _stop(name: str, commit: bool) -> dict[str, Any]:
    with closing(client.Remote(name, "stop", commit)) as sandbox:
        while (message := sandbox.receive())[0] != "done":
            pass
        outcome: dict[str, Any] = message[1]
        sandbox.await_hang_up()
    for change in outcome["changes"]:
        change |= as_text("path", os.fsencode(change["path"]))
    for message in dict.fromkeys(filter(None, [*outcome["warnings"], outcome["apply_error"]])):
        say(message)
    return {"name": name, **outcome}


@click.command("stop")
@click.argument("name")
@click.option("--commit/--no-commit", default=True, help="Apply its changes, or withhold them.")
@options.as_json
def stop(name: str, commit: bool, as_json: bool) -> int:
    """End a named sandbox, and apply its changes to the workspace."""
    outcome = _stop(name, commit)
    if as_json:
        show_json(outcome)
    return endings.NOT_ALL_APPLIED if commit and outcome["apply_error"] else 0


@click.command("ps")
@options.as_json
def ps(as_json: bool) -> None:
    """List your running sandboxes, named or not."""
    import psutil

    from nsbox.api.named import discovery

    rows = []
    for each in discovery.running():
        with suppress(psutil.Error):
            about = each.about
            processes = each.init.children(recursive=True)  # all: a process chooses its own name
            row = {"id": each.id, "name": about.get("name"), "timestamp": about["timestamp"]}
            row |= {"caller": about["caller"], "processes": len(processes)}
            rows.append(
                row | {"workspace": about["workspace"], "command": about.get("command_preview")}
            )
    if as_json:
        show_json(rows)
    elif rows:
        header = "ID", "NAME", "STARTED", "CALLER", "PROCESSES", "WORKSPACE", "COMMAND"
        show_table([header, *(["-" if v is None else v for v in row.values()] for row in rows)])


@click.command("clean")
@options.as_json
def clean(as_json: bool) -> int:
    """Stop all your sandboxes, and remove what a crash has left. No change is applied or lost."""
    import psutil

    from nsbox.api.named import discovery
    from nsbox.workspace.pending import Pending

    stopped, status = [], 0
    before = discovery.running()
    for name in client.names("lock"):
        try:
            _stop(name, commit=False)
        except SandboxError:  # its keeper is dead
            if (lock := server.claim(name)) is not None:
                server.vacate(name, lock)
        except Error as error:
            say(str(error))
            status = REFUSED
    for name in client.names("ended"):
        os.unlink(client.path_of(name, "ended"))
    for each in before:
        with suppress(psutil.NoSuchProcess):
            each.init.kill()
        stopped.append(each.id)
    psutil.wait_procs([each.init for each in before], timeout=10)
    parent = layers.resolve({}).policy.resources.cgroup_parent
    group.sweep([home.path for home in layout.discover(parent).homes])
    kept = []
    if os.path.isdir(state.path_of("changes")):
        with closing(Pending(say)) as work:
            kept = [
                each.id for each in work.unowned() if each.phase != "running" or work.recover(each)
            ]
        for line in work.news:
            say(line)
    if as_json:
        show_json({"stopped": stopped, "changes": kept})
    else:
        show(f"stopped {len(stopped)} sandbox{'' if len(stopped) == 1 else 'es'}")
        if kept:
            show(f"kept the unapplied changes of {len(kept)}; see `nsbox changes list`")
    return status
