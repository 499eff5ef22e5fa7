"""What a live workspace and its snapshots cost, against `git status` and the same work outside."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

import peers
from peers import compare

import nsbox

NSBOX = Path(sys.executable).with_name("nsbox")
IN_A_FOLDER = 10
FILE_WORK = (
    "cp -r pkg0 copy; grep -r absent . --exclude-dir=.git || true; mv copy moved; rm -r moved"
)
ONE_RUN = """
import sys, nsbox
nsbox.run(["true"], policy="dev", workspace=sys.argv[1], check=True)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def project(top, files):
    for number in range(files):
        folder = top / f"pkg{number // 1000}" / f"module{number // IN_A_FOLDER % 100}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.py").write_text(f"value = {number}\n" * 50)
    git = [peers.program("git"), "-C", top, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    # One pack, as in a clone.
    for words in "init -q", "-c core.bigFileThreshold=1 add -A", "commit -qm all", "gc -q":
        subprocess.run([*git, "-c", "gc.auto=0", *words.split()], check=True)
    return top


def cpu_time():
    """Of this process and the children that have ended. The supervisor's is the same either way."""
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return 1000 * sum(sum(resource.getrusage(who)[:2]) for who in whose)


def medians(contenders, rounds):
    """The wall and CPU time of each, which take turns."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            before = cpu_time()
            figures[name].append((peers.timed(work), cpu_time() - before))
    return {
        name: [statistics.median(column) for column in zip(*pairs, strict=True)]
        for name, pairs in figures.items()
    }


def runs(top, files, rounds):
    """Returns what a run costs more, and its caller's peak memory."""

    # With bytecode, as an installed package has.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{top}.bytecode"}

    def call(command, **settings):
        return lambda: nsbox.run(command, policy="dev", check=True, **settings)

    def program(*argv):
        options = {"cwd": top, "env": env, "input": b"", "capture_output": True}
        return lambda: subprocess.run(argv, check=True, **options)

    first = peers.timed(call(["true"], workspace=top)) / 1000
    edit = ["sh", "-c", "date +%N >pkg0/module0/file0.py"]
    cases = {
        "nsbox.run": (call(["true"]), call(["true"], workspace=top)),
        "nsbox.run, editing a file": (call(["sh", "-c", "date"]), call(edit, workspace=top)),
        "nsbox dev": (program(NSBOX, "exec", "-p", "dev", "true"), program(NSBOX, "dev", "true")),
    }
    contenders = {"git": program(peers.program("git"), "status")}
    contenders |= {(name, live): pair[live] for name, pair in cases.items() for live in (0, 1)}
    times = medians(contenders, rounds)
    print(f"\n{f'{files:,} files: more than with no workspace':44}{'ms':>9}{'ratio':>7}", end="")
    print(f"{'CPU ms':>9}{'ratio':>7}")
    more = {"git status (all of it)": times["git"]}
    more |= {n: [a - b for a, b in zip(times[n, 1], times[n, 0], strict=True)] for n in cases}
    for name, figures in more.items():
        cells = (
            f"{own:9.1f}{own / git:7.2f}" for own, git in zip(figures, times["git"], strict=True)
        )
        print(f"{name:44}{''.join(cells)}")
    peak = int(subprocess.check_output([sys.executable, "-c", ONE_RUN, top], env=env)) / 1024
    print(f"the first run took {first:.1f} s; a later one's caller peaks at {peak:.1f} MiB")
    return *more["nsbox.run"], peak


def file_work(top, rounds):
    """Timed by a shell around the work, so that neither side's start-up counts."""
    script = f'TIMEFORMAT="%R %U %S"; time {{ {FILE_WORK}; }}'
    env = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
    cpu = {"outside": [], "inside": []}

    def figure(side, printed):
        wall, user, system = map(float, printed.split())
        cpu[side].append(user + system)
        return [1000 * wall]

    def outside():
        done = subprocess.run(["bash", "-ec", script], cwd=top, env=env, capture_output=True)
        return figure("outside", done.stderr)

    with nsbox.Sandbox(policy="dev", workspace=top, env=env) as box:

        def inside():
            return figure("inside", box.run(["bash", "-ec", script], check=True).stderr)

        compare("Copy, search, rename and delete", {"outside": outside, "inside": inside}, rounds)
    ratio = statistics.median(cpu["inside"]) / statistics.median(cpu["outside"])
    print(f"{'inside, by CPU time':68}{ratio:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    files, rounds = (100, 2) if parser.parse_args().quick else (20_000, 21)
    with peers.bench() as folder:
        small = runs(top := project(folder / "small", files), files, rounds)
        file_work(top, 2 * rounds)
        large = runs(project(folder / "large", 10 * files), 10 * files, rounds // 3 + 1)
        wall, cpu, memory = (b / a for a, b in zip(small, large, strict=True))
        print(f"\nten times the files: time {wall:.1f}, CPU time {cpu:.1f}, memory {memory:.1f}")


if __name__ == "__main__":
    main()
