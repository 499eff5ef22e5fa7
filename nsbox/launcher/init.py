"""PID 1 of a sandbox. It stays outside the limits, and its exit ends everything inside.

It reports to the supervisor: "failed", or "started", any "stopped" and "limit", and "ended".
At level 0 there are no namespaces, and it is an ordinary process that adopts the command's orphans.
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
from nsbox.launcher import command, executables, lookup, network, root
from nsbox.launcher.quota import Quota
from nsbox.launcher.signals import signal
from nsbox.launcher.steps import StepError, step
from nsbox.linux import kernelfs, mounts, process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nsbox.wire import Job

_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_ALL_CHILDREN = 0x40000000  # __WALL: also those cloned with another exit signal
_CLOCK_REALTIME_COARSE = 5


def main(control: Channel) -> None:
    try:
        with step("run init"):
            try:
                _run(control)
            finally:
                _kill_and_reap()
    except StepError as error:
        control.report("failed", *error.args)


def _isolated() -> bool:
    """Asked of the kernel, since a step meant for a namespace would harm the host."""
    return os.getpid() == 1


def _run(control: Channel) -> None:
    if _isolated():
        _prepare_namespaces()  # the same for every job, so done while this one is on its way
    job, pipes, cgroups, trees = _receive_job(control)
    if job["isolated"] != _isolated():
        raise StepError("create the namespaces", "", 0, "they do not match the plan")
    process.set_undumpable()
    place = _isolate(job, trees) if job["isolated"] else _stay_on_the_host()
    if job["own_network"]:
        network.bring_up_loopback()
    if job["network"]:
        facts, fds = network.prepare(job["network"])
        control.report("network", *facts, fds=fds)
        close_all(fds)
        control.receive()
    with step("enter the working directory", job["command"]["cwd"]):
        os.chdir(job["command"]["cwd"])
    os.setsid()
    with step("make a terminal"):
        master, terminal = _open_terminal(place.devpts, job) if job["terminal"] else (None, None)
    names, env = job["command"]["executables"], job["command"]["env"]
    ruleset = None if names is None else executables.ruleset(names, env)
    quota = Quota(job, list(place.scratch.values()), place.stage, place.proc)
    # File times come from a clock that lags by up to a tick, and changes are found by them.
    while job["stage"] and 0 <= job["stage"]["since"] - _file_clock() < 10**8:
        time.sleep(0.0005)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGTTOU])
    program = lookup.find(job["command"]["argv"][0], env)
    began = time.monotonic()
    handles = command.Handles(control.fileno(), pipes, terminal, cgroups, ruleset)
    pid, exec_errno = command.start(job, program, handles)
    masters = [] if master is None else [master]
    control.report("started", began, fds=[place.proc, *masters])
    close_all([*masters, *pipes, *cgroups])
    exec_error = lookup.explain(program, exec_errno, names is not None) if exec_errno else (0, "")
    if job["isolated"]:
        # Keeping any at all means that the command cannot renice this process or pin it to a CPU.
        process.keep_capabilities(process.CAP_KILL | process.CAP_DAC_READ_SEARCH)

    status = _supervise(control, pid, terminal, quota)
    wall_time = time.monotonic() - began
    _kill_and_reap()
    if limit := quota.check(final=True):
        control.report("limit", limit)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    usage = wall_time, used.ru_utime + used.ru_stime, used.ru_inblock * 512, used.ru_oublock * 512
    full = [os.fsdecode(path) for path, fd in place.scratch.items() if _is_full(fd)]
    control.report("ended", status, *usage, *exec_error, *full)


def _file_clock() -> int:
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def _is_full(tmpfs: int) -> bool:
    info = os.fstatvfs(tmpfs)
    return info.f_blocks > 0 == info.f_bavail


def _prepare_namespaces() -> None:
    with step("make the mounts private"):
        mounts.make_all_private()
    with step("empty the capability bounding set"):
        process.empty_bounding_set()
        process.set_no_new_privs()


def _isolate(job: Job, trees: list[int]) -> root.Place:
    # Sources are opened first, while a root caller's init can still search root's folders.
    sources, stage = root.open_sources(job["root"], trees, job["stage"])
    with step("become the sandbox user"):
        os.setresgid(job["gid"], job["gid"], job["gid"])
        os.setresuid(job["uid"], job["uid"], job["uid"])
        process.set_undumpable()  # a change of user resets it
    place = root.enter(job["root"], sources)
    place.stage = stage
    with step("set the host name"):
        _socket.sethostname(job["hostname"])
    return place


def _stay_on_the_host() -> root.Place:
    process.adopt_orphans()
    place = root.Place()
    place.proc, place.devpts = os.open("/proc", os.O_RDONLY), os.open("/dev", os.O_PATH)
    return place


def _receive_job(control: Channel) -> tuple[Job, list[int], list[int], list[int]]:
    job: Job
    job, fds = control.receive()
    pipes, cgroups = job["pipes"], job["pipes"] + job["cgroups"]
    while len(fds) < cgroups + job["trees"]:
        fds += control.receive()[1]
    return job, fds[:pipes], fds[pipes:cgroups], fds[cgroups:]


def _open_terminal(devpts: int, job: Job) -> tuple[int, int]:
    assert job["terminal"]
    attributes, size = job["terminal"]
    master = os.open("ptmx", os.O_RDWR | os.O_NOCTTY, dir_fd=devpts)
    fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
    terminal = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC)
    fcntl.ioctl(terminal, termios.TCSETS, attributes)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
    # Init leads the session: were it the command, its group would be an orphan, deaf to Ctrl-Z.
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    return master, terminal


def _supervise(control: Channel, pid: int, terminal: int | None, quota: Quota) -> int:
    """Reap orphans and deliver signals until the command ends. Returns its wait status."""
    children = process.signalfd(signal.SIGCHLD)
    poller = select.poll()
    poller.register(children, select.POLLIN)
    poller.register(control, select.POLLIN)
    while True:
        for fd, _ in poller.poll(None if quota.pause is None else quota.pause * 1000):
            if fd != children:
                _deliver(pid, *control.receive()[0])  # EOFError: the supervisor is gone
                continue
            os.read(children, 4096)
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if child[0] == pid and not os.WIFSTOPPED(child[1]):
                    return child[1]
                if child[0] == pid and terminal is not None:
                    control.report("stopped")
        if limit := quota.check():
            _deliver(pid, signal.SIGKILL, "all")
            control.report("limit", limit)


def _deliver(pid: int, number: int, reach: str) -> None:
    try:
        if reach == "all" and _isolated():
            os.kill(-1, number)
        elif reach != "process" and (group := os.getpgid(pid)) != os.getpid():
            os.killpg(group, number)
        else:
            os.kill(pid, number)
    except ProcessLookupError:
        pass


def _kill_and_reap() -> None:
    try:
        if _isolated():
            _deliver(0, signal.SIGKILL, "all")
        while True:
            # Each child that dies leaves its own children to this process, for the next round.
            if not _isolated():
                for child in kernelfs.read("/proc/thread-self/children").split():
                    _deliver(int(child), signal.SIGKILL, "process")
            os.waitpid(-1, _ALL_CHILDREN)
    except ChildProcessError:
        pass
