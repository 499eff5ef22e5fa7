"""Where the cases run: with only loopback, each in a new folder, as either user."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import msgspec

from nsbox.system.linux import mounts, process
from realwork.cases import Outcome

USERS = "root", "rootless"
ORDINARY_USER = 54321  # as in tools/as-user
TOOLS = Path(__file__).resolve().parent.parent


@contextmanager
def offline(seeds, logs):
    """This process does not get its network back."""
    process.unshare(process.NAMESPACES["mount"] | process.NAMESPACES["network"])
    mounts.make_all_private()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    logs.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="real-work-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        _lend_accounts(Path(folder))
        yield Bench(Path(folder), seeds, logs)


def _lend_accounts(top):
    """PostgreSQL and ssh need an account, and Java would write to root's home despite HOME."""
    home, ids = top / "run/home", ORDINARY_USER
    users, groups = (Path("/etc", name).read_text() for name in ("passwd", "group"))
    users = re.sub(r"(?m)^(root(?::[^:]*){4}):[^:]*", rf"\1:{home}", users)
    (top / "passwd").write_text(f"{users}nsbox-tests:x:{ids}:{ids}::{home}:/bin/sh\n")
    (top / "group").write_text(f"{groups}nsbox-tests:x:{ids}:\n")
    for name in "passwd", "group":
        subprocess.run(["mount", "--bind", top / name, f"/etc/{name}"], check=True)


class Bench:
    def __init__(self, top, seeds, logs):
        self._folder, self._seeds, self._logs = top / "run", seeds, logs
        self._outcomes = {}

    def run(self, case, user, side):
        if (key := (case.name, user, side)) not in self._outcomes:
            try:
                self._prepare(case, user)
                self._outcomes[key] = self._run(*key)
            finally:
                subprocess.run(["rm", "-rf", "--one-file-system", self._folder], check=True)
        return self._outcomes[key]

    def _prepare(self, case, user):
        for name in "home", "tmp":
            (self._folder / name).mkdir(parents=True)
        project = self._folder / "project"
        subprocess.run(["cp", "-a", self._seeds[case.name], project], check=True)
        for name, text in case.files.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        if user == "rootless":
            owner = f"{ORDINARY_USER}:{ORDINARY_USER}"
            subprocess.run(["chown", "-hR", owner, self._folder], check=True)

    def _run(self, name, user, side):
        become = [sys.executable, TOOLS / "as-user"] if user == "rootless" else []
        worker = [sys.executable, "-B", "-m", "realwork.worker", name, side, self._folder]
        with open(self._logs / f"{name}-{user}-{side}.log", "wb") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
            done = subprocess.run([*become, *worker], cwd=TOOLS, **options)
        if done.returncode:
            sys.exit(f"cannot run {name} {side} as {user}; see {log.name}")
        return msgspec.json.decode(done.stdout, type=Outcome)
