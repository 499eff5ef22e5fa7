"""The peers that nsbox is measured against, and the way of comparing with them."""

import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import nsbox
from nsbox.plan import syscall_filters
from nsbox.policy import layers
from nsbox.seccomp import compiler, rules

_TOP = "/bin", "/lib", "/lib64"


def program(name):
    return shutil.which(name, path="/usr/bin:/usr/sbin") or sys.exit(f"benchmark: install {name}")


@contextmanager
def bench():
    """Yields a folder for scratch files, which also holds nsbox's state."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["NSBOX_STATE_DIR"] = f"{folder}/state"
        limits = nsbox.run(["true"], check=True).enforced["limits"]
        mechanisms = {limits[name]["by"] for name in ("memory", "cpus", "pids")}
        if not all(by.startswith("cgroup") for by in mechanisms):
            sys.exit("benchmark: there is no cgroup here, so not every protection would be on")
        print(
            f"Linux {platform.release()}, {os.cpu_count()} CPUs, Python "
            f"{platform.python_version()}, {' and '.join(sorted(mechanisms))}, user {os.geteuid()}"
        )
        yield Path(folder)


def bubblewrap_argv():
    """With nsbox's namespaces. Add `--seccomp` with `default_filter`. It has no cgroups."""
    argv = [program("bwrap"), "--unshare-all", "--unshare-user", "--uid", "1000", "--gid", "1000"]
    argv += ["--cap-drop", "ALL", "--die-with-parent", "--new-session", "--clearenv"]
    argv += ["--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for path in _TOP:
        if os.path.islink(path):
            argv += ["--symlink", os.readlink(path), path]
        elif os.path.isdir(path):
            argv += ["--ro-bind", path, path]
    return argv


def default_filter():
    return compiler.compile_chain(syscall_filters.for_policy(layers.combine([]).policy))


def bubblewrap():
    fd = os.memfd_create("filter")
    os.write(fd, default_filter())
    argv = [*bubblewrap_argv(), "--seccomp", str(fd)]

    def run():
        os.lseek(fd, 0, os.SEEK_SET)
        subprocess.run([*argv, "/usr/bin/true"], pass_fds=[fd], capture_output=True, check=True)

    return run


def runc(folder):
    """With nsbox's limits and whitelist, in cgroups below this process's. It needs root."""
    root = folder / "bundle/rootfs"
    root.mkdir(parents=True)
    subprocess.run([program("runc"), "spec"], cwd=root.parent, check=True)
    spec = json.loads((root.parent / "config.json").read_text())
    spec["process"] |= {"terminal": False, "args": ["/usr/bin/true"], "capabilities": {}}
    spec["process"]["user"] = {"uid": 1000, "gid": 1000}
    for path in filter(os.path.exists, ("/usr", *_TOP)):
        spec["mounts"].append({"source": path, "destination": path, "options": ["rbind", "ro"]})
    name = f"nsbox-benchmark-{os.getpid()}"
    allowed = [n for r in rules.shipped("default").rules if r.action == "allow" for n in r.names]
    calls = [{"names": [*allowed, "capset", "prctl", "openat2"], "action": "SCMP_ACT_ALLOW"}]
    spec["linux"]["seccomp"] = {"defaultAction": "SCMP_ACT_ERRNO", "syscalls": calls}
    spec["linux"]["cgroupsPath"] = name
    spec["linux"]["resources"] |= {"memory": {"limit": 512 << 20}, "pids": {"limit": 100}}
    spec["linux"]["resources"]["cpu"] = {"quota": 100_000, "period": 100_000}
    (root.parent / "config.json").write_text(json.dumps(spec))
    argv = [program("runc"), "--root", folder / "runc", "run", "--bundle", root.parent, name]
    return lambda: subprocess.run(argv, capture_output=True, check=True, stdin=subprocess.DEVNULL)


def timed(work):
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def compare(title, contenders, rounds, unit="ms"):
    """Each contender returns a list of figures for its turn. The ratios are to the first."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, turn in contenders.items():
            figures[name] += turn()
    print(f"\n{title:44}{'median ' + unit:>14}{'p99':>10}{'ratio':>8}")
    peer = statistics.median(next(iter(figures.values())))
    for name, values in figures.items():
        median, p99 = statistics.median(values), sorted(values)[int(0.99 * len(values))]
        print(f"{name:44}{median:14.2f}{p99:10.2f}{median / peer:8.2f}", flush=True)
