#!/usr/bin/env python3
"""Time a start on a large workspace, applying changes with and without `sync`, and many changes.

Use the Python that nsbox is installed in. Each folder of the made-up workspaces has ten files.

Many changes are measured in CPU time, against `cp -a` of the same files. "caller" is what staging
and applying take, and "inside" what the command and init take beyond the command in a plain folder.
"""

import argparse
import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

import nsbox

WRITE = (
    "import os, sys\nfor n in range(int(sys.argv[1])): open(str(n), 'wb').write(os.urandom(4096))"
)

# The commands that make many changes, each with whether the files are there before.
CHANGES = {
    "add": ("tar -xf {archive}", False),
    "replace": ("rm -r node_modules && tar -xmf {archive}", True),
    "delete": ("rm -r node_modules", True),
}


def timed(command, workspace, **settings):
    start = time.perf_counter()
    nsbox.run(command, workspace=workspace, check=True, **settings)
    return 1000 * (time.perf_counter() - start)


def make_tree(top, files, owner=None, size=0):
    top.mkdir(exist_ok=True)
    for number in range(files):
        path = top / f"{number // 1000}/{number // 100 % 10}/{number // 10 % 10}/file-{number}.js"
        if number % 10 == 0:
            path.parent.mkdir(parents=True)
        path.write_bytes(os.urandom(size))
        if owner is not None:
            os.chown(path, owner, owner)


def time_starts(top, sizes, rounds):
    print(f"{'files':>28}{'first ms':>10}{'later ms':>10}")
    for files in 0, *sizes:
        make_tree(workspace := top / f"tree-{files}", files)
        time.sleep(0.1)  # a folder that has only just changed is always read again
        first, *later = (timed(["true"], workspace) for _ in range(rounds + 1))
        print(f"{files:28,}{first:10.0f}{statistics.median(later):10.0f}")
    if os.geteuid() == 0:
        make_tree(workspace := top / "owners", 900, owner=501)
        later = [timed(["true"], workspace) for _ in range(rounds)]
        print(f"{'900 of a second owner':>28}{'':10}{statistics.median(later):10.0f}")


def time_syncs(top, counts, rounds):
    print(f"\n{'files of 4k rewritten':>28}{'sync ms':>10}{'no sync':>10}")
    for count in counts:
        (workspace := top / f"changed-{count}").mkdir()
        command, times = ["python3", "-c", WRITE, str(count)], {True: [], False: []}
        timed(command, workspace)
        for _ in range(rounds):
            for sync in times:
                os.sync()  # so that both start with old files that are on the disk
                times[sync].append(timed(command, workspace, sync=sync))
        print(f"{count:28,}" + "".join(f"{statistics.median(t):10.0f}" for t in times.values()))


def own_cpu():
    """In seconds, with the children that have ended."""
    own = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in own)


def sandboxes_cpu():
    """Of the helpers, and of each living sandbox with all that has run in it."""
    return sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(recursive=True))


def cpu_of(command, **options):
    os.sync()  # or a later contender's sync would pay for this one's data
    start = own_cpu()
    subprocess.run(command, check=True, **options)
    return own_cpu() - start


def make_source(top, files):
    (source := top / f"source-{files}").mkdir()
    make_tree(source / "node_modules", files, size=2000)
    subprocess.run(["tar", "-cf", f"{source}.tar", "-C", source, "."], check=True)
    return source


def cost_of_changes(top, source, change, mode):
    """The CPU time of `cp -a`, of the caller, and that which the sandbox adds to the command's."""
    code, exists = CHANGES[change]
    command = ["sh", "-c", code.format(archive=f"{source}.tar")]
    # Nothing is removed until the end: ext4 is slow to reuse the inodes that it has just freed.
    copy, plain, staged = (tempfile.mkdtemp(dir=top) for _ in range(3))
    copying = cpu_of(["cp", "-a", f"{source}/.", copy])
    for folder in (plain, staged) if exists else ():
        subprocess.run(["cp", "-a", f"{source}/.", folder], check=True)
    bare = cpu_of(command, cwd=plain)
    settings = {"workspace": staged, "workspace_mode": mode, "read_only": [f"{source}.tar"]}
    settings |= dict.fromkeys(["timeout", "cpu_time", "memory", "max_inodes", "max_total_size"])
    os.sync()
    start = own_cpu()
    with nsbox.Sandbox(**settings) as box:  # as a run's init takes its CPU time with it
        before = sandboxes_cpu()
        box.run(command, check=True)
        inside = sandboxes_cpu() - before
    caller = own_cpu() - start
    subprocess.run(["diff", "-rq", plain, staged], check=True)
    return copying, caller, inside - bare


def time_changes(top, options):
    titles = "cp -a s", "caller s", "ratio", "inside s", "both"
    print(f"\n{'files of 2k':>28}" + "".join(f"{title:>10}" for title in titles))
    for files in options.files or ([500] if options.quick else [10_000]):
        source = make_source(top, files)
        for change in options.changes:
            rounds = range(options.rounds or (1 if options.quick else 3))
            costs = [cost_of_changes(top, source, change, options.mode) for _ in rounds]
            copying, caller, inside = map(statistics.median, zip(*costs, strict=True))
            figures = copying, caller, caller / copying, inside, (caller + inside) / copying
            print(f"{f'{change} {files:,}':>28}" + "".join(f"{each:10.2f}" for each in figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small workspaces and few rounds")
    parser.add_argument("--only-changes", action="store_true", help="only measure many changes")
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--files", nargs="+", type=int, help="how many are changed")
    parser.add_argument("--rounds", type=int, help="of which the median is taken")
    parser.add_argument("--mode", choices=["rw", "copy"], default="rw")
    parser.add_argument("--folder", default="/var/tmp", help="on the file system to measure")
    options = parser.parse_args()
    quick = options.quick
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.chmod(folder, 0o755)
        os.environ["NSBOX_STATE_DIR"] = f"{folder}/state"
        timed(["true"], tempfile.mkdtemp(dir=folder))  # starts the helpers
        if not options.only_changes:
            time_starts(Path(folder), [2000] if quick else [20_000, 200_000], 3 if quick else 9)
            time_syncs(Path(folder), [1, 100] if quick else [1, 1000, 10_000], 1 if quick else 5)
        time_changes(Path(folder), options)


if __name__ == "__main__":
    main()
