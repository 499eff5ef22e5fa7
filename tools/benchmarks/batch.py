#!/usr/bin/env python3
"""Jobs a second on short Python programs: `nsbox batch` against bubblewrap under `xargs -P`.

Each figure is for a whole command, with its start-up. With --memory, the peak memory of a batch
and its helpers at each of those sizes instead.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import peers
import psutil

BATCH = [sys.executable, "-m", "nsbox", "batch"]
PYTHON = "/usr/bin/python3"
PROGRAM = "print(sum(range({})))"
CORES = len(os.sched_getaffinity(0))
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


def bubblewrap(folder, count, at_once):
    """A shell opens the filter for each job, as jobs that shared a descriptor would drain it."""
    (folder / "filter").write_bytes(peers.default_filter())
    argv = ["xargs", "-P", at_once, "-I", "{}", "sh", "-c", 'exec "$@" 3<filter', "sh"]
    argv += [*peers.bubblewrap_argv(), "--seccomp", "3", PYTHON, "-c", PROGRAM]
    lines = "".join(f"{n}\n" for n in range(count)).encode()

    def turn():
        start = time.perf_counter()
        printed = subprocess.check_output(argv, input=lines, cwd=folder)
        took = time.perf_counter() - start
        check(printed.split(), range(count))
        return [count / took]

    return turn


def batch(path, count, kind, at_once):
    write_jobs(path, count, lambda n: kind(PROGRAM.format(n + 1)))

    def turn():
        start = time.perf_counter()
        done = subprocess.run([*BATCH, path, "-j", at_once], capture_output=True, check=True)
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
    count, rounds = (60, 1) if args.quick else (400, 3)
    with peers.bench() as folder:
        if args.memory:
            return memory(folder, args.memory)
        # With a core to spare, nsbox prepares the next sandbox on it.
        for at_once, kinds in (str(CORES), KINDS), (str(max(1, CORES // 2)), list(KINDS)[:1]):
            contenders = {"bubblewrap under xargs": bubblewrap(folder, count, at_once)}
            for number, name in enumerate(kinds):
                contenders[name] = batch(folder / f"jobs-{number}", count, KINDS[name], at_once)
            title = f"{count:,} Python programs, {at_once} at once"
            peers.compare(title, contenders, rounds, "jobs/s")
        return None


if __name__ == "__main__":
    main()
