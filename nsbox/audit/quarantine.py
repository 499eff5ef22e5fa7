"""The evidence of escape attempts, and the bar on the tools that made them.

quarantine/ID/      record.json, policy.json, events.jsonl, stdout, stderr
quarantine/tool-HASH/ID     one empty file for each attempt that still bars that tool
"""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from typing import Any

from nsbox.audit import log
from nsbox.system import state
from nsbox.system.digest import sha256

ID = re.compile(r"[0-9a-f]{16}")


def _bars(folder: str, tool: str) -> str:
    return os.path.join(folder, f"tool-{sha256(os.fsencode(tool)).hexdigest()[:32]}")


def barred_by(folder: str, tool: str) -> list[str]:
    try:
        return sorted(filter(ID.fullmatch, os.listdir(_bars(folder, tool))))
    except FileNotFoundError:
        return []


def open_case(folder: str, run_id: str, record: dict[str, Any], policy: dict[str, Any]) -> None:
    if record["tool"]:
        state.make_private(_bars(folder, record["tool"]))
        state.write(os.path.join(_bars(folder, record["tool"]), run_id), b"")
    state.make_private(os.path.join(folder, run_id))
    state.save(
        os.path.join(folder, run_id, "record.json"),
        {"id": run_id, "timestamp": log.now(), **record},
    )
    add_evidence(folder, run_id, {"policy.json": json.dumps(policy, indent=2).encode()})


def add_evidence(folder: str, run_id: str, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        state.write(os.path.join(folder, run_id, name), content)


def cases(folder: str) -> list[dict[str, Any]]:
    found = []
    for name in filter(ID.fullmatch, os.listdir(folder) if os.path.isdir(folder) else []):
        with suppress(FileNotFoundError):
            record = state.load(os.path.join(folder, name, "record.json"))
            barring = bool(record["tool"]) and name in barred_by(folder, record["tool"])
            found.append({**record, "barring": barring, "folder": os.path.join(folder, name)})
    return sorted(found, key=lambda record: record["timestamp"])


def release(folder: str, tool: str) -> list[str]:
    """Lift the bar and keep the evidence. Returns the runs that had barred the tool."""
    runs = barred_by(folder, tool)
    for run_id in runs:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(_bars(folder, tool), run_id))
    return runs
