"""What a preset adds to a sandbox."""

from __future__ import annotations

import msgspec

FOLDER = "/.presets"  # in the sandbox


class Found(msgspec.Struct):
    hosts: list[str] = []
    forward: list[int] = []  # for a mirror on the host's loopback
    env: dict[str, str] = {}
    files: dict[str, bytes] = {}
    warnings: list[str] = []
