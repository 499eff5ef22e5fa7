"""Putting a sandbox's limits in force, by cgroup where there is one."""

from __future__ import annotations

import math
import os
import resource
from typing import TYPE_CHECKING, Any

from nsbox import text
from nsbox.cgroups.group import Cgroup
from nsbox.cgroups.layout import Layout
from nsbox.cgroups.member import Member
from nsbox.errors import SetupError
from nsbox.linux import kernelfs
from nsbox.linux.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from nsbox.supervisor import remedies

if TYPE_CHECKING:
    from nsbox.wire import Op, Plan

_KEPT_ELSEWHERE = {
    **dict.fromkeys(["timeout", "max_output", "pad_time"], "supervisor"),
    **dict.fromkeys(["max_total_size", "max_inodes"], "polling"),
}


class Limits:
    def __init__(self, plan: Plan, layout: Layout, cgroup: Cgroup) -> None:
        self._wanted = plan["limits"]
        self._required = plan["required"]
        binds = (op for op in plan["root"] if op[0] == "bind")
        self._has_live_bind = any(not op[3] & RDONLY and op[4] != "stage" for op in binds)
        self._inner = plan.get("inner_limits", {})
        self._layout = layout
        self._fallbacks: dict[str, str] = {}
        self.cgroup = cgroup
        self.rlimits: list[tuple[int, int, int]] = []
        self.affinity: list[int] | None = None
        self.enforced: dict[str, tuple[Any, str | None]] = {}

    def apply(self, isolated: bool, lasting: bool) -> None:
        try:
            self.cgroup.create()
            self._limit_memory(self._wanted["memory"])
            self._limit_cpus(self._wanted["cpus"])
            self._limit_pids(self._wanted["pids"], spare=int(lasting))
            self._limit_the_rest()
        except OSError as error:
            raise _cgroup_error(error) from error
        self._set_rlimits(isolated)
        self.enforced |= self._inner
        for name, mechanism in _KEPT_ELSEWHERE.items():
            value = self._wanted.get(name)
            self.enforced[name] = value, None if value is None else mechanism
        if self._has_live_bind and (total := self._wanted["max_total_size"]):
            self.enforced["max_total_size"] = total, "polling, but not in live binds"

    def _member(
        self, name: str, value: object, controller: str, fallback: str | None
    ) -> Member | None:
        """The cgroup that is to enforce a limit. None if there is no limit, or it falls back."""
        member = self.cgroup.get(controller)
        if value is None:
            self.enforced[name] = None, None
            return None
        if member is None:
            self._fall_back(name, self._layout.problems[controller], fallback)
        self.enforced[name] = value, member.mechanism if member else fallback
        return member

    def _fall_back(self, name: str, problem: str, fallback: str | None) -> None:
        if fallback is None or name in self._required:
            raise SetupError(f"cannot enforce {text.flag(name)}: {problem}; {remedies.CGROUP}")
        self._fallbacks[f"{name} by {fallback}"] = problem

    def _limit_memory(self, size: int | None) -> None:
        member = self._member("memory", size, "memory", "polling")
        if member and size and not member.limit_memory(size) and _host_has_swap():
            self._fall_back("memory", "this kernel does not count swap", "a cgroup that can swap")

    def _limit_cpus(self, cpus: float | None) -> None:
        member = self._member("cpus", cpus, "cpu", "affinity")
        if member and cpus:
            member.limit_cpus(cpus)
        elif cpus:
            # From a random one on, so that parallel sandboxes spread out.
            allowed = sorted(self._wanted["cpuset"] or os.sched_getaffinity(0))
            first = int.from_bytes(os.urandom(2)) % len(allowed)
            self.affinity = (allowed[first:] + allowed[:first])[: math.ceil(cpus)]

    def _limit_pids(self, count: int | None, spare: int) -> None:
        """`spare` makes room for the process that waits for the next command."""
        member = self._member("pids", count, "pids", "rlimit")
        if member and count:
            member.limit_pids(min(count + spare, 1 << 22))
        elif count:
            # Counted for each user namespace, in which init is one more.
            most = min(count + spare + 1, _hard_limit(resource.RLIMIT_NPROC))
            self.rlimits.append((resource.RLIMIT_NPROC, most, most))

    def _limit_the_rest(self) -> None:
        """The limits that have no default, and so no fall-back."""
        wanted = self._wanted
        self._member("cpu_time", wanted["cpu_time"], "cpuacct", None)
        if (member := self._member("cpuset", wanted["cpuset"], "cpuset", None)) and wanted[
            "cpuset"
        ]:
            member.limit_cpuset(wanted["cpuset"])
        size = wanted["memory_reservation"]
        if (member := self._member("memory_reservation", size, "memory", None)) and size:
            member.reserve_memory(size)
        bandwidth = self._member("io_bandwidth", wanted["io_bandwidth"], "io", None)
        if member := self._member("iops", wanted["iops"], "io", None) or bandwidth:
            member.limit_io(wanted["io_bandwidth"], wanted["iops"])

    def _set_rlimits(self, isolated: bool) -> None:
        count, most = self._wanted["open_files"], _hard_limit(resource.RLIMIT_NOFILE)
        if count and count > most and "open_files" in self._required:
            raise SetupError(
                f"cannot grant --open-files {count}: the caller's own hard limit is {most}; "
                "raise that first (ulimit -Hn)"
            )
        soft, hard = min(count or most, most), min(self._wanted["open_files_hard"] or most, most)
        self.rlimits.append((resource.RLIMIT_NOFILE, soft, hard))
        self.enforced["open_files"] = soft, "rlimit"
        if (size := self._wanted["max_file_size"]) is not None:
            size = min(size, _hard_limit(resource.RLIMIT_FSIZE))
            self.rlimits.append((resource.RLIMIT_FSIZE, size, size))
        self.enforced["max_file_size"] = size, None if size is None else "rlimit"
        if isolated:
            core = min(1, _hard_limit(resource.RLIMIT_CORE))  # see profiles/syscalls/always-blocked
            self.rlimits.append((resource.RLIMIT_CORE, core, core))

    def repeat_in(self, child: Cgroup) -> None:
        """Make one command's cgroup. Runtimes size themselves by its limits, not its parent's."""
        wanted = self._wanted
        try:
            child.create()
            if (member := child.get("memory")) and wanted["memory"]:
                member.limit_memory(wanted["memory"])
            if (member := child.get("cpu")) in child.members and member and wanted["cpus"]:
                member.limit_cpus(wanted["cpus"])
        except OSError as error:
            raise _cgroup_error(error) from error

    def fallback_warning(self) -> str | None:
        if not self._fallbacks:
            return None
        problem = next(iter(self._fallbacks.values()))
        return (
            f"weaker default limits ({', '.join(self._fallbacks)}) because {problem}; "
            f"{remedies.CGROUP}"
        )

    def view(self) -> list[Op]:
        """Show the sandbox its own cgroup where runtimes look for it."""
        ops: list[Op] = []
        for member in self.cgroup.members:
            label = os.fsencode(member.home.label)
            path = (b"/sys/fs/cgroup/" + label).rstrip(b"/")
            flags = RDONLY | NOSUID | NODEV | NOEXEC
            ops.append(("bind", path, os.fsencode(member.path), flags, "init"))
            if b"," in label:
                ops += [("link", b"/sys/fs/cgroup/" + name, label) for name in label.split(b",")]
        return ops


def _cgroup_error(error: OSError) -> SetupError:
    return SetupError(f"cannot set up the cgroup: {error.filename}: {error.strerror}")


def _hard_limit(kind: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return 2**62 if hard == resource.RLIM_INFINITY else hard


def _host_has_swap() -> bool:
    return "\n" in (kernelfs.read_optional("/proc/swaps") or "")
