"""The command's own process, from fork to exec."""

from __future__ import annotations

import fcntl
import os
import resource
import sys

from nsbox.launcher.signals import signal
from nsbox.launcher.steps import StepError, step
from nsbox.linux import landlock, process, seccomp
from nsbox.linux.calls import syscall
from nsbox.seccomp import PASS_PLACEHOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nsbox.wire import Job

_LISTENER = 3  # below any limit on open files


class Handles:
    """The descriptors that the command's process needs on its way. Exec closes them all."""

    def __init__(
        self,
        supervisor: int,
        pipes: list[int],
        terminal: int | None,
        cgroups: list[int],
        ruleset: int | None,
    ) -> None:
        self.supervisor, self.pipes, self.terminal = supervisor, pipes, terminal
        self.cgroups, self.ruleset = cgroups, ruleset


def start(job: Job, program: bytes, handles: Handles) -> tuple[int, int]:
    """Fork the command and wait for its exec. Returns its pid and the exec's errno, or 0."""
    failure_in, failure_out = os.pipe()
    with step("fork the command"):
        pid, pidfd = process.clone(0)
    if pid == 0:
        # The filter lets a call through if its sixth argument is this number, which exec erases.
        # So the launch needs no place on the whitelist.
        secret = int.from_bytes(os.urandom(8), sys.byteorder)
        try:
            with step("start the command"):
                _confine_and_exec(job, program, handles, secret)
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


def _confine_and_exec(job: Job, program: bytes, handles: Handles, secret: int) -> None:
    """The confinement sequence. Each step needs the privileges that a later one removes.

    The empty bounding set and no_new_privs are inherited from init.
    """
    argv = process.string_array(job["command"]["argv"])
    env = process.string_array(job["command"]["env"])
    code = job["command"]["filter"]
    handover = code and seccomp.Handover(_with_secret(code, secret), b"listener", _LISTENER)
    supervisor = fcntl.fcntl(handles.supervisor, fcntl.F_DUPFD_CLOEXEC, _LISTENER + 1)

    with step("connect the standard streams"):
        _connect_streams(job, handles)
    os.umask(job["command"]["umask"])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # As late as it can be, so that the cgroup's figures describe the command.
    with step("join the cgroup"):
        for fd in handles.cgroups:
            os.write(fd, b"0")
    with step("set the resource limits"):
        if job["affinity"]:
            os.sched_setaffinity(0, job["affinity"])
        for kind, soft, hard in job["rlimits"]:
            resource.setrlimit(kind, (soft, hard))
    if job["isolated"]:
        with step("create the cgroup namespace"):
            process.unshare(process.NAMESPACES["cgroup"])
        with step("drop the capabilities"):
            process.keep_capabilities(0)
    else:
        process.die_with_parent()
    if handles.ruleset is not None:
        with step("use Landlock"):
            landlock.restrict_self(handles.ruleset)
    if handover:
        with step("load the seccomp filter"):
            os.closerange(_LISTENER, _LISTENER + 1)
            handover.load(supervisor, secret)
    with step("exec"):
        syscall("execve", program, argv, env, 0, 0, secret)


def _connect_streams(job: Job, handles: Handles) -> None:
    os.setpgid(0, 0)
    if handles.terminal is not None:
        os.tcsetpgrp(handles.terminal, os.getpid())
    for target, index in enumerate(job["stdio"]):
        source = handles.terminal if index is None else handles.pipes[index]
        assert source is not None
        os.dup2(source, target)
    process.close_on_exec(3)


def _with_secret(code: bytes, secret: int) -> bytes:
    """BPF compares 32 bits at a time, so each half of the placeholder is a constant of its own."""
    for shift in 0, 32:
        old, new = ((value >> shift) & 0xFFFFFFFF for value in (PASS_PLACEHOLDER, secret))
        code = code.replace(old.to_bytes(4, sys.byteorder), new.to_bytes(4, sys.byteorder))
    return code
