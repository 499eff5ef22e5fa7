"""From what a command has used to a policy document."""

from __future__ import annotations

import math
import os
from typing import Any

from nsbox.learn import trace_filter
from nsbox.learn.traced_run import Lesson
from nsbox.policy import files, network_modes
from nsbox.policy.model import HOST_WIDE, SETTINGS
from nsbox.policy.values import Share
from nsbox.result import Result
from nsbox.seccomp import names, rules
from nsbox.system.linux import landlock
from nsbox.system.paths import within

_MIB = 1 << 20
# A limit is `factor` times the use and at least `least`, rounded up to a multiple of `step`.
_HEADROOM = {
    "timeout": (4, 30, 10),
    "cpu_time": (3, 5, 5),
    "memory": (2, 64 * _MIB, 16 * _MIB),
    "pids": (2, 16, 8),
    "open_files": (2, 128, 64),
}
_HOST_PATHS = "workspace", "rootfs", "python", "read_only", "read_write"
_LEARNED = "seccomp", "syscall_mode", "executables", "network", "allow_hosts"
_NOT_CARRIED = *_LEARNED, "env", "cgroup_parent"
_MOVES = "rename", "renameat", "renameat2", "link", "linkat"


class Draft:
    def __init__(self, lesson: Lesson, result: Result[bytes], folder: str) -> None:
        """`folder` is where the file will be, which its paths start from."""
        self._lesson, self._policy, self._uses = lesson, lesson.policy, lesson.uses
        self._folder = folder
        self.notes: list[str] = []
        self.values: dict[str, Any] = {}  # by keyword
        self._carry_over()
        self._variables()
        self._syscalls()
        self._executables()
        self._network()
        self._limits(result)

    @property
    def needs_approval(self) -> bool:
        layer = files.Layer("policy", values=self.values, is_policy=True)
        defaults = {keyword: setting.default for keyword, setting in SETTINGS.items()}
        return bool(network_modes.unapproved(defaults | self.values, [layer]))

    def document(self) -> dict[str, Any]:
        document: dict[str, Any] = {"version": files.VERSION}
        for keyword, setting in SETTINGS.items():
            if keyword in self.values:
                table = document.setdefault(setting.section, {}) if setting.section else document
                table[setting.key] = setting.kind.spell(self.values[keyword])
        for key in sorted(self._lesson.ceilings & self._lesson.effective.ceilings.keys()):
            value = self._lesson.effective.ceilings[key].value
            document.setdefault("ceilings", {})[key] = SETTINGS[key].kind.spell(value)
        return document

    def _carry_over(self) -> None:
        """The rest of the sandbox stays as it was given, so that the policy needs no flags."""
        for keyword in self._lesson.given.difference(_NOT_CARRIED):
            setting = SETTINGS[keyword]
            value = setting.value_in(self._policy)
            if setting.section in HOST_WIDE:
                continue
            if keyword == "upstream_proxy" and value and "@" in value:
                self.notes.append("the upstream proxy has a password, so it is left out")
            elif keyword == "hidden":  # which can also be meant as the sandbox sees it
                self.values[keyword] = tuple(each for p in value for each in self._readings(p))
            elif keyword == "env_file":
                self.values[keyword] = tuple(map(self._path, value))
            elif keyword not in _HOST_PATHS or not value:
                self.values[keyword] = value
            elif isinstance(value, tuple):
                self.values[keyword] = tuple(Share(self._path(s.source), s.dest) for s in value)
            else:
                is_name = keyword == "python" and "/" not in value
                self.values[keyword] = value if is_name else self._path(value)
        if "upstream_proxy" not in self.values:
            self.values.pop("upstream_by_name", None)

    def _path(self, path: str) -> str:
        """Relative, if it lies beside the file: then both can be checked out elsewhere."""
        if not within(path := os.path.abspath(path), self._folder):
            return path
        return "." if path == self._folder else f"./{os.path.relpath(path, self._folder)}"

    def _readings(self, path: str) -> list[str]:
        workspace = self._policy.filesystem.workspace
        if os.path.isabs(path):
            return [path]
        readings = [path, *([os.path.join(workspace, path)] if workspace else [])]
        found = [each for each in readings if os.path.lexists(each)] or readings[-1:]
        return list(dict.fromkeys(map(self._path, found)))

    def _variables(self) -> None:
        """Any value may be a secret."""
        process = self._policy.process
        if "env" not in self._lesson.given or not process.env:
            return
        if process.env_mode != "inherit":
            self.values["env_mode"] = "explicit"
            self.values["pass_env"] = tuple(dict.fromkeys([*process.pass_env, *process.env]))
        if unset := [name for name, value in process.env.items() if os.environ.get(name) != value]:
            listed = ", ".join(unset)
            self.notes.append(f"no variable's value is written; set {listed} or give -e again")

    def _syscalls(self) -> None:
        allowed, known = trace_filter.allowed(self._policy), names.known()
        baseline = {name for name in trace_filter.BASELINE if known.get(name) in allowed}
        denied = rules.always_blocked().union(self._policy.syscalls.deny)
        learned = sorted((self._uses.syscalls | baseline) - denied)
        self.values |= {"seccomp": "none", "syscall_mode": "whitelist", "allow_syscalls": learned}
        self.values["allow_fork"] = self._uses.forks
        self.values["allow_exec"] = not self._uses.syscalls.isdisjoint(["execve", "execveat"])
        if widened := [name for name in learned if all(allowed[known[name]])]:
            self.notes.append(f"the policy allows {', '.join(widened)} with any argument")

    def _executables(self) -> None:
        uses, given = self._uses, self._policy.process.executables
        # A rule needs its file at the start, so a program built later is allowed by its mount.
        mounts = sorted(map(os.fsdecode, self._lesson.mounts), key=len, reverse=True)
        folders = {next((m for m in mounts if within(path, m)), "/") for path in uses.built}
        programs = {p for p in uses.programs if not any(within(p, each) for each in folders)}
        why = uses.unlistable or self._landlock_falls_short()
        if not why and ("/" in folders or not (programs or folders)):
            why = "one of its programs could not be placed"
        if given and (why or folders):  # never wider than it was
            self.values["executables"] = given
        elif why:
            self.notes.append(f"the policy does not limit the executables, as {why}")
        else:
            self.values["executables"] = sorted(programs | folders)
            if folders:
                where = " and ".join(sorted(folders))
                self.notes.append(f"it ran programs that it had written, so any in {where} may run")

    def _landlock_falls_short(self) -> str | None:
        try:
            if landlock.abi() >= 2 or self._uses.syscalls.isdisjoint(_MOVES):
                return None
        except OSError:
            return "this kernel has no Landlock"
        return "this kernel's Landlock would then stop files from moving between folders"

    def _network(self) -> None:
        network = self._policy.network
        hosts = self._uses.hosts(network.allow_hosts)
        # Even a command that was only refused keeps the gateway: without one it fails otherwise.
        if not (hosts or self._uses.was_denied):
            own = [key for key in self.values if SETTINGS[key].section == "network"]
            for keyword in set(own) - {"forward", "publish"}:
                del self.values[keyword]
            self.values["network"] = "none"
            return
        presets = [each for each in network.allow_hosts if each.startswith("@")]
        self.values |= {"network": "proxy", "allow_hosts": (*presets, *hosts)}
        if presets:
            self.notes.append(f"{', '.join(presets)} stays, as a preset also sets up its client")
        if self._uses.lost_hosts:
            self.notes.append("it used more hosts than the gateway reports, so some are missing")

    def _limits(self, result: Result[bytes]) -> None:
        usage, enforced = result.usage, result.enforced["limits"]
        used = {
            "timeout": None if self._lesson.on_terminal else usage.wall_time,
            "cpu_time": usage.cpu_time,
            "memory": usage.memory_peak,
            "pids": self._uses.tasks,
            "open_files": self._uses.open_files or None,
        }
        # A limit that a policy asks for has no fall-back, so these would stop it from running here.
        for keyword, by in ("cpu_time", "memory"), ("memory", "memory"), ("pids", "pids"):
            if enforced[by]["value"] and not (enforced[by]["by"] or "").startswith("cgroup"):
                used[keyword] = None
        if None in (used["memory"], used["pids"]):
            self.notes.append("without a cgroup, memory, pids and CPU time are not all learned")
        # A reservation above the limit is an error.
        needed = {"memory": self._policy.resources.memory_reservation}
        for keyword, (factor, least, step) in _HEADROOM.items():
            if (amount := used[keyword]) is not None:
                least = max(least, needed.get(keyword) or 0)
                limit = math.ceil(max(amount * factor, least) / step) * step
                self.values[keyword] = min(limit, self._most(keyword))

    def _most(self, keyword: str) -> float:
        """What was asked for, or is a ceiling, is never raised."""
        if keyword in self._lesson.asked and (value := SETTINGS[keyword].value_in(self._policy)):
            return value  # type: ignore[no-any-return]
        ceiling = self._lesson.effective.ceilings.get(keyword)
        return ceiling.value if ceiling else math.inf
