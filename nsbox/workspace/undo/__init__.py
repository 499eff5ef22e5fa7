"""Snapshots of a live workspace, for `nsbox undo` and a sandbox's checkpoints.

`walk` finds what has changed, and `snapshot` saves it as `trees` of `entries` among the `objects`
of a `store`. `runs` records the snapshots around each run, and `pruning` drops the oldest. To go
back, `undoing` picks a run, `planning` decides about each entry, and `restoring` does it.
`timeline` is a sandbox's side of all this, and `interim` adds snapshots within a long run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nsbox.workspace.undo.timeline import Timeline

__all__ = ["Timeline"]


def __getattr__(name: str) -> object:
    """On use, as the helper in `main` runs without the packages that the rest needs."""
    if name != "Timeline":
        raise AttributeError(name)
    from nsbox.workspace.undo.timeline import Timeline

    return Timeline
