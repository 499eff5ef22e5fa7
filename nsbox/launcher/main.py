"""The launcher: clones an init for each request of the supervisor."""

from __future__ import annotations

import gc
import os
import sys

from nsbox.channel import Channel
from nsbox.launcher import init
from nsbox.launcher.signals import signal
from nsbox.launcher.steps import StepError, step
from nsbox.linux import process


def main(fd: int) -> None:
    supervisor = Channel(fd)
    _become_clean()
    supervisor.send("ready")
    while True:
        try:
            request, (control_fd,) = supervisor.receive()
        except EOFError:
            os._exit(0)
        control = Channel(control_fd)
        try:
            try:
                _clone_init(supervisor, control, *request)
            except StepError as error:
                control.report("failed", 0, *error.args)
        except ConnectionError:  # the run was called off
            pass
        control.close()


def _become_clean() -> None:
    """Shed what every init would otherwise inherit."""
    process.retitle(b"nsbox-init")
    os.environ.clear()
    os.umask(0)
    # An ignored signal survives exec, and a handler would let the command interrupt init.
    process.reset_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the supervisor watches inits by pidfd
    sys.meta_path.clear()
    gc.disable()  # a collection in a child would copy every page


def _clone_init(
    supervisor: Channel, control: Channel, flags: int, uids: tuple[int, int], gids: tuple[int, int]
) -> None:
    with step("create the namespaces"):
        pid, pidfd = process.clone(flags)
    if pid == 0:
        try:
            supervisor.close()
            init.main(control)
        finally:
            os._exit(0)
    try:
        if flags:
            with step("map the sandbox user"):
                process.write_id_maps(pid, [(*uids, 1)], [(*gids, 1)])
        # Init waits for its job, which the supervisor sends only on hearing this.
        control.report("cloned", 0, pid, fds=[pidfd])
    finally:
        os.close(pidfd)
