"""`nsbox exec`."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import click

from nsbox import approvals, plan, runner
from nsbox.blueprint import Blueprint
from nsbox.cli import options
from nsbox.cli.messages import say
from nsbox.cli.result_file import ResultFile
from nsbox.cli.session import Session
from nsbox.plan import shares
from nsbox.policy import layers
from nsbox.policy.model import SETTINGS
from nsbox.result import Result


@options.with_settings
@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--in", "inside_of", metavar="NAME", help="Use the sandbox that `nsbox start` made.")
@click.option("--json", "as_json", is_flag=True, help="Capture the output; print one Result.")
@click.option("--result", "result_path", metavar="FILE", help="Write the Result there as JSON.")
@click.option("-v", "--verbose", is_flag=True, help="Print the limits, the usage and the outcome.")
@click.option("--tool", metavar="NAME", help="Name what is run, so that an escape attempt bars it.")
@click.option("--approve", multiple=True, metavar="WHAT", help=approvals.HELP)
@click.argument("words", nargs=-1, metavar="[--] COMMAND [ARG...]", type=click.UNPROCESSED)
def command(
    words: tuple[str, ...],
    inside_of: str | None,
    as_json: bool,
    result_path: str | None,
    verbose: bool,
    tool: str | None,
    approve: tuple[str, ...],
    **flags: Any,
) -> int:
    """Run a command in a fresh sandbox, or with --in in a named one.

    It sees the host's /usr read-only and nothing else, has no network, and is limited in time,
    memory and CPU. Sizes are like 512m or 1g, times like 30, 500ms or 2m; `none` lifts a limit.

    \b
    Examples:
      nsbox exec -w . -- make test
      nsbox exec -w . --python .venv/bin/python --memory 2g -- pytest
      nsbox exec -p judge -w . --workspace-mode discard -- ./solution
      nsbox exec --ro ./data:/data --json -- sh -c 'wc -l /data/*'

    \b
    The exit status is the command's, or 128 plus the signal that killed it, or:
      123  changes were not all applied  127  not found
      124  out of time or CPU time       137  out of memory
      125  nsbox refused or failed       153  wrote too much
      126  cannot execute                159  ended for a violation
    """
    if not words:
        raise click.UsageError("no command to run; try: nsbox exec -- id")
    argv = plan.arguments(words)
    session = Session(capture=as_json)
    given = options.given(flags)
    if session.has_terminal:
        given["env"] = ("TERM", *given.get("env", ()))
    if inside_of is None:
        effective = layers.resolve(given, flags=True, interactive=session.interactive)
        blueprint = Blueprint(effective, tool, approve)
    else:
        from nsbox.cli import inside

        own = inside.check(given, {"--tool": tool, "--approve": approve})
    with ExitStack() as stack:
        file = None
        if result_path is not None:
            if inside_of is None:
                untrusted = shares.untrusted_folders(effective.policy.filesystem)
                blueprint.protected = [result_path]
            else:
                untrusted = inside.untrusted_folders(inside_of)
            file = stack.enter_context(ResultFile(result_path, untrusted))
        if inside_of is None:
            finished = runner.execute(blueprint, argv, session)
        else:
            finished = inside.execute(inside_of, argv, own, session)
        result = finished.result
        for message in _messages(finished, verbose):
            session.say(message)
        if verbose:
            _summarize(result)
        if file:
            session.deliver(file.start(), result.to_json(), result_path or "")
        if as_json:
            session.deliver(1, result.to_json(), "stdout")
    if result.signal == signal.SIGINT:
        session.pass_on_interrupt()
    # Like any command whose output could not be written, this one has then not succeeded.
    return result.exit_code or int(session.lost_output)


def _messages(finished: runner.Finished, verbose: bool) -> Iterator[str]:
    result = finished.result
    # A refusal that the command coped with is only worth a line if it was a dangerous one.
    shown = {"HIGH", "CRITICAL"} | ({"MEDIUM"} if verbose or not result.ok else set())
    shown |= {"LOW"} if verbose else set()
    lines = (f"{v.description}; {v.hint}" for v in result.violations if v.severity in shown)
    yield from list(dict.fromkeys(lines))[:5]
    yield from filter(None, [finished.alert])
    yield from result.warnings
    quiet = result.status in ("signaled", "violation") and result.signal != signal.SIGSYS
    if result.reason and not quiet:
        yield result.reason
    yield from filter(None, [result.apply_error])


def _summarize(result: Result[bytes]) -> None:
    limits = [
        f"{name} {SETTINGS[name].kind.spell(limit['value'])} ({limit['by']})"
        for name, limit in result.enforced["limits"].items()
        if limit["value"] is not None
    ]
    say(f"limits: {', '.join(limits)}")
    usage = result.usage
    cpu = "unknown" if usage.cpu_time is None else f"{usage.cpu_time:.3f}s"
    peak = "unknown" if usage.memory_peak is None else f"{usage.memory_peak / 2**20:.1f}m"
    say(f"used: time {usage.wall_time:.3f}s, CPU {cpu}, peak memory {peak}")
    killer = f", signal {result.signal}" if result.signal else ""
    say(f"outcome: {result.status}{killer}, exit status {result.exit_code}")
