"""What every root has: /usr and a few files of /etc unless a rootfs does, /dev, /proc and /sys."""

from __future__ import annotations

import glob
import os
from functools import cache, lru_cache

from nsbox import folders
from nsbox.linux import kernelfs
from nsbox.linux.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from nsbox.plan import paths
from nsbox.plan.tree import Tree
from nsbox.policy.values import Tmpfs

_PROGRAMS = "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"
_DEVICES = "null", "zero", "full", "random", "urandom", "tty"
_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
}
# Files about the host that no namespace separates.
_PROC_MASKS = (
    *("acpi", "cmdline", "kallsyms", "kcore", "key-users", "keys", "latency_stats"),
    *("sched_debug", "scsi", "timer_list"),
)
_CPUS = "/sys/devices/system/cpu"
_MODES = {"/home/sandbox": b"700", "/run": b"755"}


def new_tree(
    rootfs: str | None, scratch: dict[str, Tmpfs], threads: int | None, **names: object
) -> Tree:
    """`names` fill the blanks in the files of rootfs/etc."""
    if rootfs:
        return _furnished(Tree(rootfs), scratch, threads, names)
    etc_changed = os.stat("/etc").st_mtime_ns  # as it does when a package comes or goes
    return _on_host_usr(etc_changed, tuple(scratch.items()), threads, tuple(names.items())).copy()


@lru_cache(maxsize=16)
def _on_host_usr(
    etc_changed: int,
    scratch: tuple[tuple[str, Tmpfs], ...],
    threads: int | None,
    names: tuple[tuple[str, object], ...],
) -> Tree:
    tree = Tree(None)
    tree.add("link", "/var/run", b"/run")
    for path, source in _host_entries().items():
        tree.include(path, source)
    return _furnished(tree, dict(scratch), threads, dict(names))


def _furnished(
    tree: Tree, scratch: dict[str, Tmpfs], threads: int | None, names: dict[str, object]
) -> Tree:
    tree.follow_with(tree.add("proc", "/proc"), "freeze", "/proc/sys")
    for name in _DEVICES:
        if os.path.exists(f"/dev/{name}"):
            tree.bind(f"/dev/{name}", f"/dev/{name}", RDONLY | NOSUID | NOEXEC)
    tree.add("devpts", "/dev/pts")
    for path in sorted(scratch, key=lambda path: path.count("/")):
        options = {b"size": b"%d" % (scratch[path].size or 0), b"mode": _MODES.get(path, b"1777")}
        tree.add("tmpfs", path, NOSUID | NODEV | NOEXEC * scratch[path].noexec, options)
    for path, target in _LINKS.items():
        tree.add("link", path, target.encode())
    for name, template in _skeleton().items():
        tree.add("file", f"/etc/{name}", template.format(**names).encode())
    # glibc counts the online CPUs here, and with it Python's os.cpu_count and its process pools.
    for name, cpus in (_cpu_lists() | ({"online": f"0-{threads - 1}"} if threads else {})).items():
        tree.add("file", f"{_CPUS}/{name}", f"{cpus}\n".encode())
    return tree


@cache
def proc_masks() -> list[str]:
    return [path for name in _PROC_MASKS if os.path.exists(path := f"/proc/{name}")]


@cache
def _skeleton() -> dict[str, str]:
    top = folders.shipped("rootfs", "etc")
    return {name: kernelfs.read(f"{top}/{name}") + "\n" for name in os.listdir(top)}


@cache
def _cpu_lists() -> dict[str, str]:
    everything = f"0-{(os.cpu_count() or 1) - 1}"
    names = "online", "possible", "present"
    return {name: kernelfs.read_optional(f"{_CPUS}/{name}") or everything for name in names}


def _host_entries() -> dict[str, str]:
    """The base of the default root."""
    found = {path: path for path in _PROGRAMS if os.path.exists(path)}
    for pattern in kernelfs.read(folders.shipped("rootfs", "host-etc.txt")).splitlines():
        if pattern and not pattern.startswith("#"):
            found |= {path: path for path in glob.glob(f"/etc/{pattern}") if os.path.exists(path)}
    for path in found:
        way = paths.trace(path)
        # A link into /usr works as it is. Any other would dangle, so show what it leads to.
        if not (list(way.links) == [path] and paths.within(way.real, "/usr")):
            found[path] = way.real
    return found
