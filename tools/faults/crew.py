"""The callers that jobs are handed to: programs that use the library, and `nsbox exec`."""

import json
import os
import resource
import subprocess
import sys
from contextlib import suppress

from faults import arena
from nsbox.protocol.channel import Channel


class Library:
    """`spared` are the roles in its family that are never killed, so that leaks add up there."""

    def __init__(self, ground, spared=()):
        self.spared, self.jobs, self.is_ready, self.is_over = spared, set(), False, False
        self._channel, theirs = Channel.pair()
        fd = theirs.fileno()
        self._process = arena.python(ground, "caller", ground.pack(), str(fd), pass_fds=[fd])
        self.pid = self._process.pid
        theirs.close()

    def fileno(self):
        return self._channel.fileno()

    def send(self, message):
        with suppress(ConnectionError):  # `hear` finds that out
            self._channel.send(message)

    def hear(self):
        try:
            reply = self._channel.receive()[0]
        except EOFError:
            status = self.close()
            return [{"number": number, "died": status} for number in self.jobs]
        self.is_ready = True
        return [] if reply == "ready" else [reply]

    def close(self):
        self._channel.close()
        self.is_over = True
        return self._process.wait()


class Exec:
    spared, is_ready = (), True

    def __init__(self, ground, job, open_files=None):
        self.jobs, self.is_over, self._number = set(), False, job.number
        self._result = ground.results / str(job.number)
        words = ["exec", "--result", str(self._result), "--timeout", str(job.timeout)]
        for name, value in job.settings(ground).items():
            flag = {"read_write": "rw", "allow_hosts": "allow-host"}.get(name, name)
            words += [
                f"--{flag.replace('_', '-')}",
                str(value[0] if type(value) is list else value),
            ]
        self._output = [os.memfd_create("output") for _ in range(2)]
        limit = resource.RLIMIT_NOFILE, (open_files, open_files)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "nsbox", *words, "--", *job.argv(ground)],
            stdin=subprocess.DEVNULL,
            stdout=self._output[0],
            stderr=self._output[1],
            env=ground.env,
            cwd=ground.home,
            preexec_fn=open_files and (lambda: resource.setrlimit(*limit)),
        )
        self.pid = self._process.pid
        self._pidfd = os.pidfd_open(self.pid)

    def fileno(self):
        return self._pidfd

    def hear(self):
        status, self.is_over = self._process.wait(), True
        stdout, stderr = (os.pread(fd, 1 << 16, 0).decode() for fd in self._output)
        for fd in self._pidfd, *self._output:
            os.close(fd)
        text = self._result.read_text() if self._result.exists() else ""
        result = json.loads(text) if text and status >= 0 else {}
        if status < 0:
            reply = {"died": status}
        elif "Traceback" not in stderr and result.get("exit_code") == status:
            reply = {"result": result | {"stdout": stdout, "enforced": None}}
        elif "Traceback" not in stderr and status == 125 and "nsbox: " in stderr:
            reply = {"error": stderr.strip()}
        else:
            reply = {"crash": f"exit status {status}: {stderr[-600:]}"}
        return [{"number": self._number, **reply}]
