#!/usr/bin/env python3
"""Jobs a second on short Python programs: `nsbox batch` against bubblewrap under `xargs -P`.

Each figure is for a whole command, with its start-up. With --memory, the peak memory of a batch
and its helpers at each of those sizes instead.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress

import peers
import psutil

BATCH = [sys.executable, "-m", "nsbox", "batch"]
PYTHON = "/usr/bin/python3"
PROGRAM = "print(sum(range({})))"
AT_ONCE = str(len(os.sched_getaffinity(0)))
KINDS = {
    "nsbox batch": lambda code: {"command": [PYTHON, "-c", code]},
    "  with a file and its own memory limit": lambda code: {
        "command": [PYTHON, "main.py"],
        "files": {"main.py": code},
        "memory": "128m",
    },
    "  with a file to collect": lambda code: {
        "command": [PYTHON, "-c", f"open('out', 'w').close(); {code}"],
        "collect": ["out"],
    },
}


def write_jobs(path, count, job):
    with open(path, "w") as file:
        file.writelines(json.dumps({"id": n, **job(n)}) + "\n" for n in range(count))


def check(printed, numbers):
    if sorted(map(int, printed)) != [sum(range(n)) for n in numbers]:
        sys.exit("benchmark: the jobs did not all print the right answer")


def bubblewrap(folder, count):
    """Each job gets a descriptor of the filter, so that no shell has to open one for it."""
    (folder / "filter").write_bytes(peers.default_filter())
    argv = ["xargs", "-P", AT_ONCE, "-I", "{}", *peers.bubblewrap_argv(), "--seccomp", "{}"]

    def turn():
        fds = sorted(os.open(folder / "filter", os.O_RDONLY) for _ in range(count))
        start = time.perf_counter()
        lines = "".join(f"{fd}\n" for fd in fds).encode()
        printed = subprocess.check_output([*argv, PYTHON, "-c", PROGRAM], input=lines, pass_fds=fds)
        took = time.perf_counter() - start
        for fd in fds:
            os.close(fd)
        check(printed.split(), fds)
        return [count / took]

    return turn


def batch(path, count, kind):
    write_jobs(path, count, lambda n: kind(PROGRAM.format(n + 1)))

    def turn():
        start = time.perf_counter()
        done = subprocess.run([*BATCH, path, "-j", AT_ONCE], capture_output=True, check=True)
        took = time.perf_counter() - start
        results = map(json.loads, done.stdout.splitlines())
        check((result["stdout"] for result in results), range(1, count + 1))
        return [count / took]

    return turn


def peaks(*arguments):
    """In MiB: of the command, and of the largest process below it."""
    command = psutil.Popen([*BATCH, *arguments], stderr=subprocess.DEVNULL)
    found = [0.0, 0.0]
    while command.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for process in command, *command.children(recursive=True):
                with open(f"/proc/{process.pid}/status") as status:
                    peak = int(status.read().split("VmHWM:")[1].split()[0]) / 1024
                found[process is not command] = max(found[process is not command], peak)
        time.sleep(0.05)
    if command.returncode:
        sys.exit(f"benchmark: the batch ended with status {command.returncode}")
    return found


def memory(folder, sizes):
    print(f"\n{'jobs':>10}{'peak MiB':>12}{'largest helper':>16}{'resuming':>12}")
    for size in sizes:
        write_jobs(jobs := folder / "jobs", size, lambda n: {"command": ["echo", str(n)]})
        own, helper = peaks(jobs, "-o", folder / "results", "--overwrite")
        resuming, _ = peaks(jobs, "-o", folder / "results", "--resume")
        print(f"{size:10,}{own:12.1f}{helper:16.1f}{resuming:12.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="too few jobs for a fair figure")
    parser.add_argument("--memory", type=int, nargs="+", metavar="JOBS")
    args = parser.parse_args()
    count, rounds = (60, 1) if args.quick else (200, 3)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with peers.bench() as folder:
        if args.memory:
            return memory(folder, args.memory)
        contenders = {"bubblewrap under xargs": bubblewrap(folder, count)}
        for number, (name, kind) in enumerate(KINDS.items()):
            contenders[name] = batch(folder / f"jobs-{number}", count, kind)
        title = f"{count:,} Python programs, {AT_ONCE} at once"
        return peers.compare(title, contenders, rounds, "jobs/s")


if __name__ == "__main__":
    main()
