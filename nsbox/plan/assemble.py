"""Putting the parts of a plan together."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nsbox.errors import PolicyError, SetupError
from nsbox.linux import calls, kernelfs
from nsbox.linux.process import NAMESPACES
from nsbox.plan import python, system
from nsbox.plan.shares import WORKSPACE, Shares
from nsbox.policy import values
from nsbox.policy.layers import Effective
from nsbox.policy.model import Policy
from nsbox.seccomp import rules
from nsbox.seccomp.compiler import compile_filter

if TYPE_CHECKING:
    from nsbox.wire import Limits, Plan

_HOME = "/home/sandbox"
_PATH = "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"
# GNU nproc obeys the first, so `make -j$(nproc)` follows the CPU limit too.
_THREAD_COUNTS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("GOMAXPROCS", "RAYON_NUM_THREADS", "CARGO_BUILD_JOBS", "PYTHON_CPU_COUNT"),
)


class Prepared(NamedTuple):
    plan: Plan
    enforced: dict[str, Any]  # the part of Result.enforced that has no fall-back
    warnings: list[str]


def arguments(command: object) -> list[bytes]:
    """Check a command: a string of shell code, a program's path, or a list of arguments."""
    if isinstance(command, str | bytes):
        command = ["/bin/sh", "-c", command]
    elif isinstance(command, os.PathLike):
        command = [command]
    try:
        if not isinstance(command, Sequence) or not command:
            raise values.expected("a string or a list of arguments that is not empty", command)
        return [os.fsencode(values.string(argument)) for argument in command]
    except ValueError as error:
        raise PolicyError(f"command: {error}") from None


def prepare(argv: list[bytes], effective: Effective, protected: Sequence[str] = ()) -> Prepared:
    """`protected` are host files that the command must not be able to change."""
    if not calls.SUPPORTED:
        raise SetupError("nsbox needs Linux and a 64-bit Python on x86-64 or aarch64")
    try:
        return _prepare(argv, effective, protected)
    except OSError as error:
        raise SetupError(f"cannot plan the sandbox: {error}") from error


def _prepare(argv: list[bytes], effective: Effective, protected: Sequence[str]) -> Prepared:
    policy = effective.policy
    cpus = policy.resources.cpus
    threads = None if cpus is None else min(math.ceil(cpus), len(os.sched_getaffinity(0)))
    uid, gid, hostname = 1000, 1000, "sandbox"

    shares = Shares(policy.filesystem)
    scratch = policy.filesystem.tmpfs
    tree = system.new_tree(shares.rootfs, scratch, threads, uid=uid, gid=gid, hostname=hostname)
    shares.place(tree)
    env = {"PATH": ":".join(_PATH), "HOME": _HOME, "USER": "sandbox", "LOGNAME": "sandbox"}
    env |= {"LANG": "C.UTF-8", **dict.fromkeys(_THREAD_COUNTS if threads else (), str(threads))}
    env |= policy.process.env
    if policy.filesystem.python:
        python.expose(policy.filesystem.python, tree, shares, env)
    masks = shares.guard(tree, protected)

    start = WORKSPACE if policy.filesystem.workspace else _HOME
    plan: Plan = {
        "id": os.urandom(8).hex(),
        "namespaces": list(NAMESPACES),
        "uid": uid,
        "gid": gid,
        "hostname": hostname,
        "root": tree.operations(),
        "masks": [("mask", os.fsencode(path)) for path in [*system.proc_masks(), *masks]],
        "show_cgroup": tree.mount_over("/sys/fs/cgroup") is None,
        "command": {
            "argv": argv,
            "env": [os.fsencode(f"{name}={value}") for name, value in env.items()],
            "cwd": os.fsencode(os.path.join(start, policy.process.cwd or "")),
            "umask": _umask(),
            "filters": [compile_filter(each) for each in rules.filters("default")],
        },
        "limits": _limits(policy),
        "required": sorted(effective.asked),
    }
    enforced = {"level": 2, "namespaces": plan["namespaces"], "seccomp": "default"}
    return Prepared(plan, enforced, [*shares.warnings, *_core_warning()])


def _limits(policy: Policy) -> Limits:
    limits = policy.resources
    return {
        "timeout": limits.timeout,
        "cpu_time": limits.cpu_time,
        "cpus": limits.cpus,
        "memory": limits.memory,
        "pids": limits.pids,
        "open_files": limits.open_files,
        "max_output": limits.max_output,
    }


def _umask() -> int:
    # os.umask can only read it by changing it, under the caller's other threads.
    return int(kernelfs.read("/proc/self/status").partition("\nUmask:")[2].split()[0], 8)


def _core_warning() -> list[str]:
    if resource.getrlimit(resource.RLIMIT_CORE)[1] != 0:
        return []
    if not (kernelfs.read_optional("/proc/sys/kernel/core_pattern") or "").startswith("|"):
        return []
    return ["a crash would reach the host's core handler, because the hard core limit is 0, not 1"]
