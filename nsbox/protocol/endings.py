"""The status and exit code that each way of ending a run gets."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nsbox.result import Status

NOT_ALL_APPLIED = 123

# By what ended the run: a limit's keyword, or one of the causes that no setting has.
ENDINGS: dict[str, tuple[Status, int]] = {
    "timeout": ("timeout", 124),
    "lifetime": ("timeout", 124),
    "cpu_time": ("cpu_limit", 124),
    "memory": ("memory_limit", 137),
    "max_file_size": ("disk_limit", 153),
    "max_total_size": ("disk_limit", 153),
    "max_inodes": ("disk_limit", 153),
    "disk_space": ("disk_limit", 153),
    "path_length": ("disk_limit", 153),
    "host_tasks": ("signaled", 137),
    "violation": ("violation", 159),
}


def classify(wait_status: int, ended_by: str | None, exec_status: int) -> tuple[Status, int]:
    if ended_by:
        return ENDINGS[ended_by]
    if exec_status or os.WIFEXITED(wait_status):
        return "exited", exec_status or os.WEXITSTATUS(wait_status)
    return "signaled", 128 + os.WTERMSIG(wait_status)
