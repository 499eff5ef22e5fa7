"""The command's own process, from fork to exec."""

from __future__ import annotations

import os
import resource
import sys

from nsbox.launcher.signals import signal
from nsbox.launcher.steps import StepError, step
from nsbox.linux import process
from nsbox.linux.calls import syscall
from nsbox.seccomp import PASS_PLACEHOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nsbox.wire import Job


def start(
    job: Job, program: bytes, pipes: list[int], terminal: int | None, cgroups: list[int]
) -> tuple[int, int]:
    """Fork the command and wait for its exec. Returns its pid and the exec's errno, or 0."""
    failure_in, failure_out = os.pipe()
    with step("fork the command"):
        pid, pidfd = process.clone(0)
    if pid == 0:
        # The filters let a call through if its sixth argument is this number, which exec erases.
        # So the launch needs no place on the whitelist.
        secret = int.from_bytes(os.urandom(8), sys.byteorder)
        try:
            with step("start the command"):
                _confine_and_exec(job, program, pipes, terminal, cgroups, secret)
        except StepError as error:
            message = os.fsencode("\0".join(map(str, error.args)))
            syscall("write", failure_out, message, len(message), 0, 0, secret)
        finally:
            syscall("exit_group", 125, 0, 0, 0, 0, secret)
    os.close(pidfd)
    os.close(failure_out)
    failure = os.fsdecode(os.read(failure_in, 65536)).split("\0")
    os.close(failure_in)
    if failure[0] not in ("", "exec"):
        raise StepError(*failure)
    return pid, int(failure[2]) if failure[0] else 0


def _confine_and_exec(
    job: Job,
    program: bytes,
    pipes: list[int],
    terminal: int | None,
    cgroups: list[int],
    secret: int,
) -> None:
    """The confinement sequence. Each step needs the privileges that a later one removes.

    The empty bounding set and no_new_privs are inherited from init.
    """
    argv = process.string_array(job["command"]["argv"])
    env = process.string_array(job["command"]["env"])
    filters = [_with_secret(code, secret) for code in job["command"]["filters"]]

    with step("connect the standard streams"):
        os.setpgid(0, 0)
        if terminal is not None:
            os.tcsetpgrp(terminal, os.getpid())
        for target, index in enumerate(job["stdio"]):
            source = terminal if index is None else pipes[index]
            assert source is not None
            os.dup2(source, target)
        process.close_on_exec(3)
    os.umask(job["command"]["umask"])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # As late as it can be, so that the cgroup's figures describe the command.
    with step("join the cgroup"):
        for fd in cgroups:
            os.write(fd, b"0")
    with step("create the cgroup namespace"):
        process.unshare(process.NAMESPACES["cgroup"])
    with step("set the resource limits"):
        if job["affinity"]:
            os.sched_setaffinity(0, job["affinity"])
        for kind, soft, hard in job["rlimits"]:
            resource.setrlimit(kind, (soft, hard))
    with step("drop the capabilities"):
        process.keep_capabilities(0)
    with step("load the seccomp filter"):
        for code in filters:
            process.load_seccomp(code)
    with step("exec"):
        syscall("execve", program, argv, env, 0, 0, secret)


def _with_secret(code: bytes, secret: int) -> bytes:
    """BPF compares 32 bits at a time, so each half of the placeholder is a constant of its own."""
    for shift in 0, 32:
        old, new = ((value >> shift) & 0xFFFFFFFF for value in (PASS_PLACEHOLDER, secret))
        code = code.replace(old.to_bytes(4, sys.byteorder), new.to_bytes(4, sys.byteorder))
    return code
