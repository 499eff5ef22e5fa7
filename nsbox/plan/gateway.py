"""The caller's part: from a policy to the gateway's spec, and variables and files for clients."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

import msgspec

from nsbox.errors import PolicyError
from nsbox.gateway import libraries
from nsbox.hosts import layout, names
from nsbox.policy.host_paths import untrusted_folders
from nsbox.policy.model import Policy
from nsbox.policy.network import upstream
from nsbox.system import folders

_MOST_LISTENERS = 100
_COMMON_PORTS = 22, *layout.DEFAULT_PORTS


class Provision:
    def __init__(self, policy: Policy) -> None:
        self.env: dict[str, str] = {}
        self.files: dict[str, bytes] = {}
        self.enforced: dict[str, Any] = {}
        self.warnings: list[str] = []
        network, hostname = policy.network, policy.process.hostname
        if network.mode == "host":
            inside = {"executables": bool(policy.process.executables)}
            self.spec: dict[str, Any] = {"mode": "host", "inside": inside}
            self.files["/etc/resolv.conf"] = _read("/etc/resolv.conf")
            self.files["/etc/hosts"] = _read("/etc/hosts") + b"\n" + _shipped("hosts", hostname)
            return
        self.spec = spec = msgspec.structs.asdict(network)
        spec["upstream_proxy"] = network.upstream_proxy and upstream(network.upstream_proxy)
        spec["libraries"] = libraries.locate(os.path.dirname(os.path.dirname(msgspec.__file__)))
        spec["allow_hosts"] = [each for each in network.allow_hosts if each[0] != "@"]
        if names := [each[1:] for each in network.allow_hosts if each[0] == "@"]:
            self._add_presets(list(dict.fromkeys(names)), policy)
        for key in "allow_hosts", "forward", "publish":
            spec[key] = list(dict.fromkeys(spec[key]))
        if network.mode != "none":
            self._point_at_gateway(policy)
            self.enforced["allow_hosts"] = spec["allow_hosts"]
        self.enforced |= {key: spec[key] for key in ("forward", "publish") if spec[key]}
        spec["inside"] = {
            "address": layout.OWN_ADDRESS,
            "dns": layout.DNS_PORT,
            "proxy": layout.PROXY_PORT,
            "redirect": layout.REDIRECT_PORT,
            "mint": layout.MINT_PORT if network.publish or network.mode != "none" else None,
            "hostname": hostname.lower(),
            "forward": spec["forward"],
            "ports": self._fallback_ports(),
        }

    def _add_presets(self, names: list[str], policy: Policy) -> None:
        from nsbox.plan import presets

        files, spec = policy.filesystem, self.spec
        own_root = bool(files.image or files.rootfs)
        for found in presets.expand(names, spec, untrusted_folders(files), own_root):
            for port in {*found.forward} & {*layout.RESERVED_PORTS, *spec["publish"]}:
                raise PolicyError(
                    f"a preset's mirror is on port {port}, which the sandbox has taken"
                )
            spec["allow_hosts"] += found.hosts
            spec["forward"] += tuple(found.forward)
            self.env |= found.env
            self.files |= found.files
            self.warnings += dict.fromkeys(found.warnings)

    def _point_at_gateway(self, policy: Policy) -> None:
        hostname = policy.process.hostname
        for name in "http_proxy", "https_proxy":
            self.env[name] = self.env[name.upper()] = f"http://127.0.0.1:{layout.PROXY_PORT}"
        # Not the host name: clients would take it for a suffix too.
        own = f"localhost,127.0.0.1,::1,0.0.0.0,{layout.OWN_ADDRESS},127.0.0.0/8"
        self.env["no_proxy"] = self.env["NO_PROXY"] = own + f",{hostname}" * ("." not in hostname)
        if policy.level == 1:  # the host's files would lead past the gateway's name server
            self.files |= {f"/etc/{n}": _shipped(n, hostname) for n in ("resolv.conf", "hosts")}

    def _fallback_ports(self) -> list[int]:
        """Those to listen on if the kernel cannot redirect them all."""
        spec = self.spec
        usual = _COMMON_PORTS if spec["mode"] == "bridge" else layout.DEFAULT_PORTS
        named = [names.pattern(each).port for each in spec["allow_hosts"]]
        taken = {*layout.RESERVED_PORTS, *spec["forward"], *spec["publish"], *spec["deny_ports"]}
        wanted = dict.fromkeys([*(spec["allow_ports"] or usual), *named])
        return [port for port in wanted if port and port not in taken][:_MOST_LISTENERS]


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _shipped(name: str, hostname: str) -> bytes:
    return _read(folders.shipped("rootfs", "etc", name)).replace(b"{hostname}", hostname.encode())
