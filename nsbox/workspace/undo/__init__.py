"""Snapshots of a live workspace, for `nsbox undo` and a sandbox's checkpoints."""

from nsbox.workspace.undo.timeline import Timeline

__all__ = ["Timeline"]
