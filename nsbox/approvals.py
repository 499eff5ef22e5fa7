"""What a policy asks for that the caller has to approve of first."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from nsbox import folders
from nsbox.errors import ApprovalError, PolicyError
from nsbox.policy import values
from nsbox.policy.layers import Effective

Approve = Collection[str] | Callable[[str], object]
APPROVALS = values.choice("no-isolation")
HELP = "no-isolation, for level 0."


def check(
    effective: Effective,
    approve: Approve,
    ask: Callable[[str], bool | None],
    refused: Callable[[dict[str, Any]], object],
) -> list[dict[str, Any]]:
    """Returns the details of each approval, for the audit log. `refused` gets those of a refusal.

    `ask` puts a question to the person at the terminal, and gives None if there is none.
    """
    what = "no-isolation"
    try:
        given = () if callable(approve) else values.listing(APPROVALS.parse, "").parse(approve, "")
    except ValueError as error:
        raise PolicyError(f"approve: {error}") from None
    if effective.policy.level != 0:
        return []
    if not effective.allow_level_0:
        problem = (
            f"the administrator's `allow_level_0 = true` in {folders.SYSTEM_CONFIG}/config.toml"
        )
    elif not (approve(what) if callable(approve) else what in given):
        problem = f"--approve {what}"
    else:
        return [{"what": what, "granted": True}]
    refused({"what": what, "granted": False})
    raise ApprovalError(f"level 0 has no isolation, so it needs {problem}")
