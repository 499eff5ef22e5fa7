"""`nsbox exec`."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

import click

from nsbox import client, plan, verdict
from nsbox.cli import options
from nsbox.cli.messages import say
from nsbox.cli.result_file import ResultFile
from nsbox.cli.session import Session
from nsbox.policy import layers
from nsbox.result import Result


@options.with_settings
@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--json", "as_json", is_flag=True, help="Capture the output; print one Result.")
@click.option("--result", "result_path", metavar="FILE", help="Write the Result there as JSON.")
@click.option("-v", "--verbose", is_flag=True, help="Print the limits, the usage and the outcome.")
@click.argument("words", nargs=-1, metavar="[--] COMMAND [ARG...]", type=click.UNPROCESSED)
def command(
    words: tuple[str, ...], as_json: bool, result_path: str | None, verbose: bool, **flags: Any
) -> int:
    """Run a command in a fresh sandbox.

    It sees the host's /usr read-only and nothing else, has no network, and is limited in time,
    memory and CPU. Sizes are like 512m or 1g, times like 30, 500ms or 2m; `none` lifts a limit.

    \b
    Examples:
      nsbox exec -w . -- make test
      nsbox exec -w . --python .venv/bin/python --memory 2g -- pytest
      nsbox exec --ro ./data:/data --json -- sh -c 'wc -l /data/*'

    \b
    The exit status is the command's, or 128 plus the signal that killed it, or:
      124  out of time or CPU time       126  cannot execute
      125  nsbox refused or failed       127  not found
      137  out of memory
    """
    if not words:
        raise click.UsageError("no command to run; try: nsbox exec -- id")
    argv = plan.arguments(words)
    session = Session(capture=as_json)
    given = options.given(flags)
    if session.has_terminal and "TERM" in os.environ:
        given["env"] = ("TERM", *given.get("env", ()))
    effective = layers.resolve(given, flags=True, interactive=session.interactive)
    cgroup_parent = effective.policy.resources.cgroup_parent
    client.supervisor(cgroup_parent)  # it starts while the plan is made

    with ExitStack() as stack:
        file = None
        if result_path is not None:
            file = stack.enter_context(ResultFile(result_path, effective.policy.filesystem))
        prepared = plan.prepare(argv, effective, [file.path] if file else [])
        for warning in prepared.warnings:
            say(warning)
        with client.Connection(prepared.plan, session.stdio(), cgroup_parent) as connection:
            outcome = session.attend(connection)
        result = verdict.judge(prepared, outcome, session.last_words)
        for message in result.warnings[len(prepared.warnings) + bool(outcome["fallback"]) :]:
            say(message)
        if result.reason and result.status != "signaled":
            say(result.reason)
        if verbose:
            _summarize(result)
        if file:
            session.deliver(file.start(), result.to_json(), result_path or "")
        if as_json:
            session.deliver(1, result.to_json(), "stdout")
    # Like any command whose output could not be written, this one has then not succeeded.
    return result.exit_code or int(session.lost_output)


def _summarize(result: Result[bytes]) -> None:
    limits = [
        f"{name} {verdict.spell(name, limit['value'])} ({limit['by']})"
        for name, limit in result.enforced["limits"].items()
        if limit["value"] is not None
    ]
    say(f"limits: {', '.join(limits)}")
    usage = result.usage
    cpu = "unknown" if usage.cpu_time is None else f"{usage.cpu_time:.3f}s"
    peak = "unknown" if usage.memory_peak is None else f"{usage.memory_peak / 2**20:.1f}m"
    say(f"used: time {usage.wall_time:.3f}s, CPU {cpu}, peak memory {peak}")
    signal = f", signal {result.signal}" if result.signal else ""
    say(f"outcome: {result.status}{signal}, exit status {result.exit_code}")
