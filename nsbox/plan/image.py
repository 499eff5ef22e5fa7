"""The image that a policy names, as a plan needs it."""

from __future__ import annotations

from typing import BinaryIO, NamedTuple

from nsbox.errors import PolicyError
from nsbox.policy.layers import Effective


class Chosen(NamedTuple):
    rootfs: str
    env: dict[str, str]  # over nsbox's defaults, and under the user's
    cwd: str | None  # unless there is a workspace
    label: str  # NAME@sha256:..., for Result.enforced and the audit log
    hold: BinaryIO  # keeps the image from being removed until it is closed


def choose(effective: Effective) -> Chosen | None:
    """Called if the policy names an image or requires signed ones."""
    raise PolicyError("there is no such image")
