"""Letting git work in a live workspace, with no way to plant code for the host's git."""

from nsbox.workspace.gitlive.repositories import Repositories

__all__ = ["Repositories"]
