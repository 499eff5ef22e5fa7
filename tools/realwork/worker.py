"""One run of one case, as the current user: worker CASE outside|inside FOLDER.

Prints an `Outcome`, and on stderr all that the commands printed.
"""

import ctypes
import hashlib
import os
import re
import stat
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec
import psutil

from realwork import cases

BASH = "bash", "-euo", "pipefail", "-c"
NSBOX = sys.executable, "-P", "-m", "nsbox"  # like the script, without the project on sys.path
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # as in a sandbox
PATIENCE = "1h"
PR_SET_CHILD_SUBREAPER = 36


def call(command, output):
    return subprocess.call(command, stdout=output, stderr=output)


def outside(case, output):
    """Ends what the commands leave in the background, as a sandbox does."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        return [call(["timeout", PATIENCE, *BASH, code], output) for code in case.commands]
    finally:
        while left := psutil.Process().children():
            for child in left:
                child.kill()
                child.wait()


def inside(case, output):
    flags = "-w", ".", *case.flags
    if len(case.commands) == 1:
        return [call([*NSBOX, "exec", *flags, "--", *BASH, *case.commands], output)]
    quietly = {"stdout": subprocess.DEVNULL, "stderr": output}
    subprocess.call([*NSBOX, "start", "case", *flags], **quietly)
    try:
        each = *NSBOX, "exec", "--in", "case", "--", *BASH
        codes = [call([*each, code], output) for code in case.commands]
    finally:
        stopped = subprocess.call([*NSBOX, "stop", "case"], **quietly)
    return [*codes, stopped] if stopped else codes


def describe(case, path):
    def matches(patterns):
        return any(fnmatchcase(str(path), pattern) for pattern in patterns)

    if matches(case.volatile):
        return None
    mode = stat.filemode(path.lstat().st_mode)
    if path.is_file() and matches(case.products):
        return f"{mode} {hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"
    return mode


def survey(case):
    return {str(path): kind for path in Path().rglob("*") if (kind := describe(case, path))}


def main(name, side, folder):
    case, project = cases.load()[name], f"{folder}/project"
    os.environ.clear()
    os.environ.update(PATH=PATH, LANG="C.UTF-8", HOME=f"{folder}/home", TMPDIR=f"{folder}/tmp")
    os.chdir(project)
    subprocess.run([*BASH, case.setup], stdout=sys.stderr, check=True)
    before = survey(case)
    with tempfile.TemporaryFile("a+b") as output:
        began = time.monotonic()
        codes = outside(case, output) if side == "outside" else inside(case, output)
        took = time.monotonic() - began
        output.seek(0)
        text = output.read().decode(errors="replace").replace(project, "/workspace")
    sys.stderr.write(text)
    after = dict.fromkeys(before, "deleted") | survey(case)
    own = re.compile(r"(?m)^nsbox: .*")
    outcome = cases.Outcome(
        exit_codes=codes,
        lines=[found[0] for found in re.finditer(case.results, own.sub("", text), re.MULTILINE)],
        files=dict(after.items() - before.items()),
        said=own.findall(text),
        time=took,
    )
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
