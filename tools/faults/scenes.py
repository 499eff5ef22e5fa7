"""Runs that, between them, take every step of the set-up."""

import os
import select
import signal
from contextlib import suppress

import msgspec

import nsbox
from faults import family
from faults.jobs import Job

_LOOK = """
ulimit -n; read name </proc/sys/kernel/hostname; echo $name $PWD $$
while read -r _ _ _ _ path flags _; do echo $path $flags; done </proc/self/mountinfo
"""
_PORTS = {"forward": [4001], "publish": [4002]}  # in the arena's own network


class Scene:
    """`fresh` is a helper that has to be started for it."""

    def __init__(self, how="run", job=None, fresh=None, **settings):
        self._how, self._fresh, self._settings = how, fresh, settings
        self.job = Job(0, marks=True, **(job or {}))

    def set_up(self, ground):
        self.job.set_up(ground)
        if self.job.workspace:
            for name in "guarded", "hidden":
                (ground.workspaces / self.job.workspace / name).mkdir(exist_ok=True)
        for pid, role in family.of(os.getpid()).items():
            if role == self._fresh:
                pidfd = os.pidfd_open(pid)
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                select.select([pidfd], [], [])
                os.close(pidfd)

    def play(self, ground):
        """Returns the result of a command that prints what it can see of its sandbox."""
        argv, settings = self.job.argv(ground), self.job.settings(ground) | self._settings
        argv[2] = argv[2].rpartition("\n")[0] + _LOOK
        if self._how == "without cgroups":  # so these two fall back
            del settings["memory"], settings["pids"]
        if self._how == "run":
            return nsbox.run(argv, text=True, **settings)
        if self.job.workspace:
            folder = settings["workspace"]
            settings["read_only"] = [f"{folder}/guarded:/workspace/guarded"]
            settings["hidden"] = [f"{folder}/hidden"]
        with nsbox.Sandbox(**settings) as box:
            if self.job.workspace:
                box.rollback()  # which mounts it again
            if self._how == "file":
                with suppress(OSError):  # the task's own failure, once it is confined
                    box.write_file("/tmp/file", "")
            if self._how != "terminal":
                return box.run(argv, text=True)
            with box.spawn(argv, pty=True, text=True) as process:
                said = process.communicate()[0]
            return msgspec.structs.replace(process.result, stdout=said)


SCENES = {
    "plain": Scene(),
    "new supervisor": Scene(fresh="supervisor"),
    "new launcher": Scene(fresh="launcher"),
    "overlay": Scene(job={"workspace": "steps"}),
    "copy": Scene(job={"workspace": "steps", "mode": "copy"}),
    "executables": Scene(executables=["sh"]),
    "gateway": Scene(job={"gateway": True}, **_PORTS),
    "new gateway": Scene(job={"gateway": True}, fresh="gateway"),
    "host network": Scene(network="host", approve=["host-network"]),  # the arena's
    "lasting": Scene("lasting"),
    "lasting workspace": Scene("lasting", job={"workspace": "steps"}),
    "file": Scene("file"),
    "terminal": Scene("terminal"),
}
WITHOUT_CGROUPS = {"no cgroups": Scene("without cgroups")}
