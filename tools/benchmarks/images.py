#!/usr/bin/env python3
"""Time a start in a large image against one in the default root, alternating in one run.

Use the Python that nsbox is installed in. The image is made up, in the shape of a Debian: the same
top folders, 100 entries in /etc, and the host's `true` with its libraries.
"""

import argparse
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nsbox

TRUE = "/usr/bin/true"
TOP = "boot", "dev", "etc", "home", "media", "mnt", "opt", "proc", "root", "run", "srv", "sys"


def make_root(top, megabytes, files):
    for name in *TOP, "tmp", "var/tmp":
        (top / name).mkdir(parents=True)
    for name in "bin", "lib", "lib64", "sbin":
        (top / "usr" / name).mkdir(parents=True)
        (top / name).symlink_to(f"usr/{name}")
    for path in TRUE, *re.findall(r"/\S+", subprocess.check_output(["ldd", TRUE], text=True)):
        (top / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, top / path[1:])
    for number in range(100):
        (top / f"etc/{number}.conf").write_text("")
    content = os.urandom((megabytes << 20) // files + 1)
    for number in range(files):
        path = top / f"usr/share/{number // 50}/{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def timed(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "nsbox", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def compare(images, rounds):
    """The ratios are to the first. Each runs a few times in a row, as a caller's loop would."""
    times = {name: [] for name in images}
    for _ in range(max(1, rounds // 5)):
        for name, image in images.items():
            nsbox.run([TRUE], image=image, check=True)
            for _ in range(5):
                start = time.perf_counter()
                nsbox.run([TRUE], image=image, check=True)
                times[name].append(1000 * (time.perf_counter() - start))
    print(f"\n{'':28}{'median ms':>10}{'p99 ms':>10}{'ratio':>8}")
    first = statistics.median(next(iter(times.values())))
    for name, values in times.items():
        median, p99 = statistics.median(values), statistics.quantiles(values, n=100)[-1]
        print(f"{name:28}{median:10.2f}{p99:10.2f}{median / first:8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small image and few rounds")
    parser.add_argument("--image", help="time this image of your store, and make none")
    args = parser.parse_args()
    megabytes, files, rounds = (32, 1000, 50) if args.quick else (1024, 40_000, 500)
    print(
        f"Linux {platform.release()}, {os.cpu_count()} CPUs, Python {platform.python_version()}, "
        f"user {os.geteuid()}, {rounds} rounds"
    )
    if args.image:
        compare({"the default root": None, args.image: args.image}, rounds)
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["NSBOX_STATE_DIR"] = f"{folder}/state"
        make_root(Path(folder, "root"), megabytes, files)
        subprocess.run(["tar", "-cf", "../root.tar", "."], cwd=f"{folder}/root", check=True)
        shutil.rmtree(f"{folder}/root")
        took = timed("image", "import", f"{folder}/root.tar", "large")
        print(f"{megabytes} MiB in {files:,} files: import {took:.1f} s, ", end="")
        print(f"verify {timed('image', 'verify', 'large'):.1f} s")
        os.unlink(f"{folder}/root.tar")
        if not args.quick:
            os.sync()  # or writing it back would run beside the timed starts
        compare({"the default root": None, f"an image of {megabytes} MiB": "large"}, rounds)


if __name__ == "__main__":
    main()
