"""PID 1 of a sandbox. It stays outside the limits, and its exit ends everything inside.

It reports to the supervisor: "failed", or "started", any number of "stopped", and "ended".
"""

from __future__ import annotations

import _socket
import fcntl
import os
import resource
import select
import termios
import time

from nsbox.channel import Channel, close_all
from nsbox.launcher import command, lookup, root
from nsbox.launcher.signals import signal
from nsbox.launcher.steps import StepError, step
from nsbox.linux import mounts, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nsbox.wire import Job

_SIOCSIFFLAGS = 0x8914
_LOOPBACK_UP = b"lo".ljust(16, b"\0") + b"\x01".ljust(24, b"\0")
_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441


def main(control: Channel) -> None:
    try:
        with step("run init"):
            _run(control)
    except StepError as error:
        control.report("failed", *error.args)


def _run(control: Channel) -> None:
    # What is the same for every job is done while this one's is on its way.
    with step("make the mounts private"):
        mounts.make_all_private()
    with step("bring up the loopback interface"):
        probe = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
        fcntl.ioctl(probe, _SIOCSIFFLAGS, _LOOPBACK_UP)
        probe.close()
    with step("empty the capability bounding set"):
        process.empty_bounding_set()
        process.set_no_new_privs()
    job, pipes, cgroups, trees = _receive_job(control)

    process.set_undumpable()
    # Sources are opened first, while a root caller's init can still search root's folders.
    sources = root.open_sources(job["root"], trees)
    with step("become the sandbox user"):
        os.setresgid(job["gid"], job["gid"], job["gid"])
        os.setresuid(job["uid"], job["uid"], job["uid"])
        process.set_undumpable()  # a change of user resets it
    scratch = root.enter(job["root"], sources)
    with step("set the host name"):
        _socket.sethostname(job["hostname"])
    with step("enter the working directory", job["command"]["cwd"]):
        os.chdir(job["command"]["cwd"])
    os.setsid()
    with step("make a terminal"):
        master, terminal = _open_terminal(*job["terminal"]) if job["terminal"] else (None, None)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGTTOU])
    program = lookup.find(job["command"]["argv"][0], job["command"]["env"])
    began = time.monotonic()
    pid, exec_errno = command.start(job, program, pipes, terminal, cgroups)
    handles = [os.open("/proc", os.O_RDONLY), *([] if master is None else [master])]
    control.report("started", began, fds=handles)
    close_all([*handles, *pipes, *cgroups])
    exec_error = lookup.explain(program, exec_errno) if exec_errno else (0, "")
    # The kernel lets no process renice or pin one that has a capability which it lacks.
    process.keep_capabilities(process.CAP_KILL)

    status = _supervise(control, pid, terminal)
    wall_time = time.monotonic() - began
    _kill_and_reap()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    usage = wall_time, used.ru_utime + used.ru_stime, used.ru_inblock * 512, used.ru_oublock * 512
    full = [os.fsdecode(path) for path, fd in scratch.items() if not os.fstatvfs(fd).f_bavail]
    control.report("ended", status, *usage, *exec_error, *full)


def _receive_job(control: Channel) -> tuple[Job, list[int], list[int], list[int]]:
    job: Job
    job, fds = control.receive()
    pipes, cgroups = job["pipes"], job["pipes"] + job["cgroups"]
    while len(fds) < cgroups + job["trees"]:
        fds += control.receive()[1]
    return job, fds[:pipes], fds[pipes:cgroups], fds[cgroups:]


def _open_terminal(attributes: bytes, size: bytes) -> tuple[int, int]:
    master = os.open("/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY)
    fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
    terminal = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC)
    fcntl.ioctl(terminal, termios.TCSETS, attributes)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
    # Init leads the session: were it the command, its group would be an orphan, deaf to Ctrl-Z.
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    return master, terminal


def _supervise(control: Channel, pid: int, terminal: int | None) -> int:
    """Reap orphans and deliver signals until the command ends. Returns its wait status."""
    children = process.signalfd(signal.SIGCHLD)
    poller = select.poll()
    poller.register(children, select.POLLIN)
    poller.register(control, select.POLLIN)
    while True:
        for fd, _ in poller.poll():
            if fd != children:
                _deliver(pid, *control.receive()[0])  # EOFError: the supervisor is gone
                continue
            os.read(children, 4096)
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if child[0] == pid and not os.WIFSTOPPED(child[1]):
                    return child[1]
                if child[0] == pid and terminal is not None:
                    control.report("stopped")


def _deliver(pid: int, number: int, reach: str) -> None:
    try:
        if reach == "group" and (group := os.getpgid(pid)) != 1:
            os.killpg(group, number)
        else:
            os.kill(-1 if reach == "all" else pid, number)
    except ProcessLookupError:
        pass


def _kill_and_reap() -> None:
    _deliver(0, signal.SIGKILL, "all")
    try:
        while True:
            os.waitpid(-1, 0x40000000)  # __WALL: also those cloned with another exit signal
    except ChildProcessError:
        pass
