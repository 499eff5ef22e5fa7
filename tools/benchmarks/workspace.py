#!/usr/bin/env python3
"""Time a start on a large workspace, and applying changes with and without `sync`.

Use the Python that nsbox is installed in. Each folder of the made-up workspaces has ten files.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import nsbox

WRITE = (
    "import os, sys\nfor n in range(int(sys.argv[1])): open(str(n), 'wb').write(os.urandom(4096))"
)


def timed(command, workspace, **settings):
    start = time.perf_counter()
    nsbox.run(command, workspace=workspace, check=True, **settings)
    return 1000 * (time.perf_counter() - start)


def make_tree(top, files, owner=None):
    top.mkdir(exist_ok=True)
    for number in range(files):
        path = top / f"{number // 1000}/{number // 100 % 10}/{number // 10 % 10}/file-{number}.js"
        if number % 10 == 0:
            path.parent.mkdir(parents=True)
        path.touch()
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small workspaces and few rounds")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["NSBOX_STATE_DIR"] = f"{folder}/state"
        timed(["true"], tempfile.mkdtemp(dir=folder))  # starts the helpers
        time_starts(Path(folder), [2000] if quick else [20_000, 200_000], 3 if quick else 9)
        time_syncs(Path(folder), [1, 100] if quick else [1, 1000, 10_000], 1 if quick else 5)


if __name__ == "__main__":
    main()
