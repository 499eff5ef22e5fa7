"""What the C library needs of the host to resolve a name."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress

_SWITCH = "/etc/nsswitch.conf"
_IPV6_SWITCH = "/proc/sys/net/ipv6/conf/all/disable_ipv6"
_ALWAYS = (
    *(_SWITCH, "/etc/resolv.conf", "/etc/hosts", "/etc/host.conf", "/etc/gai.conf"),
    "/var/run/nscd/socket",
)
# By the start of an NSS module's name. Most modules only ask a service.
_OF_MODULE = {
    "ldap": ("/var/run/nslcd/socket",),
    "libvirt": ("/var/lib/libvirt/dnsmasq",),
    "mdns": ("/etc/mdns.allow", "/var/run/avahi-daemon/socket"),
    "myhostname": (_IPV6_SWITCH,),
    "mymachines": ("/run/systemd/machine", "/run/dbus/system_bus_socket"),
    "nis": ("/etc/netconfig", "/var/yp/binding"),
    "resolve": ("/run/systemd/resolve/io.systemd.Resolve", _IPV6_SWITCH),
    "sss": ("/var/lib/sss/pipes/nss",),
    "wins": ("/run/samba/winbindd/pipe",),
}


class Needs:
    def __init__(self) -> None:
        self._switch = _version(_SWITCH)  # first, so that a change from here on is noticed
        self._modules = _modules()
        self.paths = list(_ALWAYS)
        for start, paths in _OF_MODULE.items():
            if any(name.startswith(start) for name in self._modules):
                self.paths += paths
        self._inodes = list(map(_inode, self.paths))
        self._changed = False

    def load_modules(self) -> None:
        """Then no folder of libraries has to be readable, wherever this host keeps them."""
        for name in self._modules:
            with suppress(OSError):  # the C library does without it too, or has it built in
                ctypes.CDLL(f"libnss_{name}.so.2")

    def have_changed(self) -> bool:
        """Whether a path has ever been seen to lead elsewhere, or other modules may be wanted."""
        if _version(_SWITCH) != self._switch or list(map(_inode, self.paths)) != self._inodes:
            self._changed = True
        return self._changed


def _modules() -> list[str]:
    names = ["files", "dns"]
    with suppress(FileNotFoundError, PermissionError), open(_SWITCH, "rb") as file:
        for line in map(os.fsdecode, file):
            database, _, sources = line.partition("#")[0].partition(":")
            if database.strip().lower() == "hosts":
                for part in sources.split("]"):  # as in `files [NOTFOUND=return] dns`
                    names += part.partition("[")[0].split()
    return list(dict.fromkeys(names))


def _inode(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        info = os.stat(path)
        return info.st_dev, info.st_ino
    return None


def _version(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        info = os.stat(path)
        return info.st_ctime_ns, info.st_size
    return None
