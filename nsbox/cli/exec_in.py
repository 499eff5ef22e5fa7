"""`nsbox exec --in NAME`."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from nsbox.api.named.client import Remote
from nsbox.cli.stdio import TerminalStdio
from nsbox.client import runner
from nsbox.client.run_config import PER_COMMAND
from nsbox.errors import PolicyError
from nsbox.policy import layers
from nsbox.policy.model import SETTINGS
from nsbox.protocol.channel import close_all
from nsbox.result import Change, Result, Usage, Violation


def untrusted_folders(name: str) -> list[str]:
    with closing(Remote(name, "describe")) as sandbox:
        return list(sandbox.receive()[1]["untrusted"])


def check(given: dict[str, Any], others: dict[str, object]) -> dict[str, Any]:
    """Returns the command's own settings, parsed here, where a bare `-e NAME` finds its value."""
    refused = [SETTINGS[k].flag if k in SETTINGS else f"--{k}" for k in given.keys() - PER_COMMAND]
    for flag in sorted([*refused, *(flag for flag, value in others.items() if value)]):
        raise PolicyError(f"{flag} cannot go with --in: give it to `nsbox start`")
    return layers.direct_layer(given, flags=True).values


def execute(
    name: str, argv: list[bytes], own: dict[str, Any], session: TerminalStdio
) -> runner.Finished:
    pipes: list[int] = []
    session.left_open = pipes
    with closing(Remote(name, "exec", argv, session.stdio(), own, session.interactive)) as sandbox:
        fields: Any = session.attend(sandbox)
        sandbox.send(None, pipes)
        close_all(pipes)
    fields["usage"] = Usage(**fields["usage"])
    fields["violations"] = [Violation(**each) for each in fields["violations"]]
    fields["changes"] = [Change(**each) for each in fields["changes"]]
    result = Result(**fields)
    reason = result.reason if result.status == "violation" else None
    return runner.Finished(result, reason and f"CRITICAL: {reason}", None)
