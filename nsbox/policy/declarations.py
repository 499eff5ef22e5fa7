"""Tool declarations: a camelCase form of policy, in which agent frameworks describe a tool."""

import os
from collections.abc import Mapping
from typing import Any

from nsbox.policy import values
from nsbox.policy.documents import Document, Place
from nsbox.policy.files import Layer
from nsbox.policy.model import SETTINGS

_KEYS = {
    "filesystem": [
        *("rootPath", "readOnlyPaths", "readWritePaths", "deniedPaths"),
        *("maxFileSize", "maxTotalSize"),
    ],
    "process": ["maxProcesses", "allowFork", "allowExec", "allowedExecutables"],
    "network": ["allowNetwork", "allowedHosts", "allowedPorts", "maxConnections"],
    "resources": ["maxCPU", "maxMemory", "maxFileDescriptors", "maxThreads"],
    "syscalls": ["mode", "syscalls"],
}
_SAME = {
    ("filesystem", "deniedPaths"): "hidden",
    ("filesystem", "maxFileSize"): "max_file_size",
    ("filesystem", "maxTotalSize"): "max_total_size",
    ("process", "allowFork"): "allow_fork",
    ("process", "allowExec"): "allow_exec",
    ("resources", "maxMemory"): "memory",
    ("resources", "maxFileDescriptors"): "open_files",
    ("syscalls", "mode"): "syscall_mode",
}
_NETWORK = {
    "allowedHosts": "allow_hosts",
    "allowedPorts": "allow_ports",
    "maxConnections": "max_connections",
}
_LEVEL = values.choice("level_0", "level_1", "level_2")
_PRIVATE = "/tmp", "/var/tmp"


def is_one(data: Any) -> bool:
    if not isinstance(data, Mapping) or "version" in data or "extends" in data:
        return False
    tables = [
        (data[name], keys) for name, keys in _KEYS.items() if isinstance(data.get(name), Mapping)
    ]
    own = (key in table for table, keys in tables for key in keys if key != "mode")
    return "isolationLevel" in data or any(own)


def read(document: Document, layer: Layer) -> None:
    document = document._replace(
        name=f"{document.name} (a tool declaration, by its camelCase keys)"
    )
    top = document.table((), document.data, ["isolationLevel", *_KEYS])
    given: dict[Place, Any] = {(key,): top[key] for key in top if key not in _KEYS}
    for name, keys in _KEYS.items():
        table = document.table((name,), top.get(name, {}), keys)
        given |= {(name, key): table[key] for key in table}
    reader = _Reader(document, layer, given)
    for place, keyword in _SAME.items():
        if place in given:
            layer.values[keyword] = reader.get(SETTINGS[keyword].kind, *place)
    if level := reader.get(_LEVEL, "isolationLevel"):
        layer.values["level"] = int(level[-1])
    reader.paths()
    reader.processes()
    reader.network()
    reader.syscalls()


class _Reader:
    def __init__(self, document: Document, layer: Layer, given: dict[Place, Any]) -> None:
        self._document, self._given = document, given
        self._base = os.path.dirname(layer.file or "")
        self._values, self._notes = layer.values, layer.notes

    def get(self, kind: values.Kind, *place: str) -> Any:
        if self._given.get(place, "") is None and "minimum" in kind.schema:
            raise self._document.error(place, "null is not a limit; leave the key out")
        try:
            return kind.parse(self._given[place], self._base) if place in self._given else None
        except ValueError as error:
            raise self._document.error(place, str(error)) from None

    def paths(self) -> None:
        if root := self.get(values.FOLDER, "filesystem", "rootPath"):
            if os.path.isdir(root):
                self._values["rootfs"] = root
            else:
                self._notes.append(f"rootPath {root} does not exist, so nsbox assembles a root")
        shown = self.get(values.PATHS, "filesystem", "readOnlyPaths") or ()
        self._notes += [
            f"readOnlyPaths: {p} does not exist" for p in shown if not os.path.exists(p)
        ]
        self._values["read_only"] = tuple(values.Share(p) for p in shown if os.path.exists(p))
        writable = self.get(values.PATHS, "filesystem", "readWritePaths") or ()
        hosts = [path for path in writable if os.path.realpath(path) not in _PRIVATE]
        self._values["read_write"] = tuple(map(values.Share, hosts))
        for keyword in "read_only", "read_write", "hidden":
            if not self._values.get(keyword):
                self._values.pop(keyword, None)

    def processes(self) -> None:
        if milliseconds := self.get(values.count(1, 10**12), "resources", "maxCPU"):
            self._values["cpu_time"] = milliseconds / 1000
        processes = self.get(SETTINGS["pids"].kind, "process", "maxProcesses")
        threads = self.get(SETTINGS["pids"].kind, "resources", "maxThreads")
        if processes == 1:
            self._values["allow_fork"], processes = False, None
        if processes or threads:  # the kernel counts them together
            self._values["pids"] = min(filter(None, [processes, threads]))
        if self._given.get(("process", "allowedExecutables")) == []:
            if self._values.get("allow_exec", True):
                self._notes.append("allowedExecutables is empty, so only the command itself runs")
            self._values["allow_exec"] = False
        elif programs := self.get(values.EXECUTABLES, "process", "allowedExecutables"):
            self._values["executables"] = programs

    def network(self) -> None:
        allowed = self.get(values.BOOLEAN, "network", "allowNetwork")
        if allowed is not None and self._values.get("level") != 0:
            self._values["network"] = "proxy" if allowed else "none"
        if allowed:
            for key, keyword in _NETWORK.items():
                if value := self.get(SETTINGS[keyword].kind, "network", key):
                    self._values[keyword] = value
            if "network" in self._values and "allow_hosts" not in self._values:
                self._notes.append("allowedHosts is empty, so no host can be reached")
            return
        for key, nothing in ("allowedHosts", []), ("allowedPorts", []), ("maxConnections", 0):
            if self._given.get(("network", key), nothing) not in (nothing, str(nothing)):
                raise self._document.error(
                    ("network", key), f"must be {nothing} without allowNetwork"
                )

    def syscalls(self) -> None:
        if ("syscalls", "syscalls") not in self._given:
            return
        if "syscall_mode" not in self._values:
            raise self._document.error(("syscalls",), "needs a mode: WHITELIST or BLACKLIST")
        if self._values["syscall_mode"] == "whitelist":
            self._values["seccomp"] = "none"
            self._values["allow_syscalls"] = self.get(
                values.ALLOWED_SYSCALLS, "syscalls", "syscalls"
            )
        else:
            self._values["deny_syscalls"] = self.get(values.SYSCALLS, "syscalls", "syscalls")
