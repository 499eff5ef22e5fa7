"""Putting a run's limits in force, by cgroup where there is one, and reading what it used."""

from __future__ import annotations

import math
import os
import resource
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nsbox import text
from nsbox.cgroups.group import Cgroup
from nsbox.cgroups.layout import Layout
from nsbox.cgroups.member import Member
from nsbox.errors import SetupError
from nsbox.linux import kernelfs
from nsbox.linux.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from nsbox.supervisor import polling, remedies
from nsbox.supervisor.loop import Scope

if TYPE_CHECKING:
    from nsbox.wire import Op, Plan

_KEPT_ELSEWHERE = {
    **dict.fromkeys(["timeout", "max_output", "pad_time"], "supervisor"),
    **dict.fromkeys(["max_total_size", "max_inodes"], "polling"),
}
_MEMORY_POLL = 0.02
_OOM_POLL = 0.25
_SHORTEST_CPU_POLL = 0.005


class Limits:
    def __init__(
        self, plan: Plan, layout: Layout, scope: Scope, end: Callable[[str], None]
    ) -> None:
        self._wanted = plan["limits"]
        self._required = plan["required"]
        binds = (op for op in plan["root"] if op[0] == "bind")
        self._has_live_bind = any(not op[3] & RDONLY and op[4] != "stage" for op in binds)
        self._layout = layout
        self._scope = scope
        self._end = end
        self._fallbacks: dict[str, str] = {}
        self._alarm: int | None = None
        self.cgroup = Cgroup(layout, plan["id"])
        self.rlimits: list[tuple[int, int, int]] = []
        self.affinity: list[int] | None = None
        self.enforced: dict[str, tuple[Any, str | None]] = {}

    def apply(self, isolated: bool) -> None:
        try:
            self.cgroup.create()
            self._limit_memory(self._wanted["memory"])
            self._limit_cpus(self._wanted["cpus"])
            self._limit_pids(self._wanted["pids"])
            self._limit_the_rest()
        except OSError as error:
            message = f"cannot set up the cgroup: {error.filename}: {error.strerror}"
            raise SetupError(message) from error
        self._set_rlimits(isolated)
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

    def _limit_pids(self, count: int | None) -> None:
        member = self._member("pids", count, "pids", "rlimit")
        if member and count:
            member.limit_pids(count)
        elif count:
            # Counted for each user namespace, in which init is one more.
            most = min(count + 1, _hard_limit(resource.RLIMIT_NPROC))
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

    def in_force(self) -> dict[str, Any]:
        return {name: value for name, (value, by) in self.enforced.items() if by}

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

    def arm(self) -> None:
        """Before the command starts: be ready for its first out-of-memory kill."""
        if (member := self.cgroup.get("memory")) and (alarm := member.oom_alarm()) is not None:
            self._alarm = alarm
            self._scope.watch(alarm, lambda: self._on_alarm(member, alarm))
            self._scope.after("oom", _OOM_POLL, lambda: self._poll_oom(member))

    def watch(self, elapsed: float, proc: int) -> None:
        """Once it runs: keep the limits that the kernel does not."""
        if (timeout := self._wanted["timeout"]) is not None:
            self._scope.after("timeout", timeout - elapsed, lambda: self._end("timeout"))
        if self._wanted["cpu_time"] is not None:
            self._poll_cpu_time()
        if (size := self._wanted["memory"]) and not self.cgroup.get("memory"):
            self._scope.after("memory", _MEMORY_POLL, lambda: self._poll_memory(proc, size))

    def _on_alarm(self, member: Member, alarm: int) -> None:
        os.eventfd_read(alarm)
        if member.out_of_memory(alarmed=True):
            self._end("memory")
        else:
            self._scope.after("oom", _SHORTEST_CPU_POLL, lambda: self._poll_oom(member))

    def _poll_oom(self, member: Member) -> None:
        """v1 has no alarm for a kill that the whole host's shortage causes."""
        if member.out_of_memory():
            self._end("memory")
        else:
            self._scope.after("oom", _OOM_POLL, lambda: self._poll_oom(member))

    def _poll_memory(self, proc: int, size: int) -> None:
        if polling.exceeds(proc, size):
            self._end("memory")
        else:
            self._scope.after("memory", _MEMORY_POLL, lambda: self._poll_memory(proc, size))

    def _cpu_time_left(self) -> float:
        limit, member = self._wanted["cpu_time"], self.cgroup.get("cpuacct")
        return math.inf if limit is None or member is None else limit - member.cpu_time()

    def _poll_cpu_time(self) -> None:
        if (left := self._cpu_time_left()) <= 0:
            self._end("cpu_time")
        else:
            soonest = max(left / (os.cpu_count() or 1), _SHORTEST_CPU_POLL)
            self._scope.after("cpu_time", soonest, self._poll_cpu_time)

    def exceeded(self, wall_time: float, wait_status: int) -> str | None:
        """After the end: a limit that the command passed before the supervisor could act."""
        if (member := self.cgroup.get("memory")) and member.out_of_memory():
            return "memory"
        if self._cpu_time_left() <= 0:
            return "cpu_time"
        if wait_status & 0x7F == signal.SIGXFSZ and self._wanted["max_file_size"] is not None:
            return "max_file_size"
        return "timeout" if wall_time > (self._wanted["timeout"] or math.inf) else None

    def refused_forks(self) -> bool:
        member = self.cgroup.get("pids")
        return bool(member and self._wanted["pids"] and member.refused_forks())

    def usage(self) -> dict[str, float | None]:
        """The figures that the cgroup has."""
        figures: dict[str, float | None] = {}
        if member := self.cgroup.get("cpuacct"):
            figures["cpu_time"] = member.cpu_time()
        if member := self.cgroup.get("memory"):
            figures["memory_peak"] = member.memory_peak()
        if (member := self.cgroup.get("io")) and (moved := member.io_bytes()):
            figures["io_read"], figures["io_write"] = moved
        return figures

    def close(self) -> None:
        if self._alarm is not None:
            os.close(self._alarm)
            self._alarm = None


def _hard_limit(kind: int) -> int:
    hard = resource.getrlimit(kind)[1]
    return 2**62 if hard == resource.RLIM_INFINITY else hard


def _host_has_swap() -> bool:
    return "\n" in (kernelfs.read_optional("/proc/swaps") or "")
