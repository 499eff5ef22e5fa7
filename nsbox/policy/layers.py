"""Merging the sources of settings into the one policy that a run obeys.

Later sources win: defaults, configuration, the policy after what it extends, flags or keywords.
Lists and tables add up instead.
"""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from nsbox import text
from nsbox.errors import PolicyError
from nsbox.policy import files, model, network_modes
from nsbox.policy.files import Layer
from nsbox.policy.model import SETTINGS, Policy, Setting
from nsbox.policy.values import Tmpfs
from nsbox.system import folders

# For these, none is the least that can be asked for, not the most.
_NONE_IS_ZERO = "memory_reservation", "pad_time"
WALLS = "runtime", "apparmor", "selinux"  # which no file can take down once a source has set them
# Nobody has chosen these profiles' limits one by one, so they fall back as the defaults do.
_PRESET_LIMITS = "profile default", "profile agent", "profile build", "profile dev"
_AS_LEVEL_0 = ("workspace_mode", "direct"), ("runtime", "native")


class Ceiling(NamedTuple):
    value: Any
    origin: str
    rank: int  # of its layer


class Effective(NamedTuple):
    policy: Policy
    origins: dict[str, str]  # by keyword, for each setting that is not the plain default
    asked: frozenset[str]  # the keywords that some source set
    ceilings: dict[str, Ceiling]
    files: list[str]  # those that were read
    notes: list[str]
    allow_level_0: bool
    unapproved: tuple[str, ...] = ()  # the network access that only a policy asked for, as flags
    chosen: frozenset[str] = frozenset()  # the limits that fall back only with limit_fallback
    mandated: frozenset[str] = frozenset()  # those that never do: the administrator's ceilings
    from_env_files: tuple[tuple[str, str], ...] = ()


def resolve(
    given: Mapping[str, Any],
    flags: bool = False,
    interactive: bool = False,
    base: str | None = None,
) -> Effective:
    """`given` holds settings and maybe a `policy`, which comes on top of the profile `base`.

    `flags`: they are from the command line.
    """
    try:
        layers = files.configuration()
        for policy in base, given.get("policy"):
            layers += files.policy(policy) if policy is not None else []
        return combine([*layers, direct_layer(given, flags)], interactive)
    except FileNotFoundError:
        raise PolicyError("a path is relative, and the current folder is gone") from None


def direct_layer(given: Mapping[str, Any], flags: bool) -> Layer:
    layer = Layer("flag" if flags else "keyword")
    for keyword in given.keys() - {"policy"}:
        setting = _setting(keyword)
        try:
            layer.values[keyword] = setting.kind.parse(given[keyword], "")
        except ValueError as error:
            raise PolicyError(f"{setting.flag if flags else keyword}: {error}") from None
    return layer


def _setting(keyword: str) -> Setting:
    if keyword in SETTINGS:
        return SETTINGS[keyword]
    meant = next((s.keyword for s in SETTINGS.values() if text.flag(keyword) in s.flags), keyword)
    raise PolicyError(f"unknown setting {keyword!r}{text.nearest(meant, SETTINGS)}")


def combine(layers: list[Layer], interactive: bool = False) -> Effective:
    merger = Merger()
    for rank, layer in enumerate(layers):
        merger.add(layer, rank)
    merger.imply(interactive)
    networked = not network_modes.KEYWORDS.isdisjoint(merger.ranks)
    if networked:
        network_modes.settle(merger)
    merger.cap()
    merger.check()
    seccomp = merger.values["seccomp"]
    policy = model.build(merger.values)
    variables = {}
    if policy.process.env_file:
        from nsbox.policy import env_files

        variables = env_files.read(policy)
    return Effective(
        policy,
        merger.origins,
        frozenset(merger.ranks),
        merger.ceilings,
        [*filter(None, (layer.file for layer in layers)), *([seccomp] if "/" in seccomp else [])],
        [note for layer in layers for note in layer.notes],
        any(layer.allow_level_0 for layer in layers),
        network_modes.unapproved(merger.values, layers) if networked else (),
        _chosen(layers, merger.ranks),
        frozenset(name for layer in layers if _mandates(layer) for name in _ceilings(layer)),
        tuple(variables.items()),
    )


def _chosen(layers: list[Layer], ranks: dict[str, int]) -> frozenset[str]:
    own = {rank for rank, layer in enumerate(layers) if layer.origin not in _PRESET_LIMITS}
    ceilings = (name for rank in own for name in _ceilings(layers[rank]))
    return frozenset([*(name for name, rank in ranks.items() if rank in own), *ceilings])


def _ceilings(layer: Layer) -> list[str]:
    """A ceiling on open files only bounds what the caller's own hard limit gives."""
    return [n for n, value in layer.ceilings.items() if value is not None and n != "open_files"]


def _mandates(layer: Layer) -> bool:
    is_system = os.path.dirname(layer.file or "") == folders.SYSTEM_CONFIG
    return is_system and not layer.values.get("limit_fallback")


class Merger:
    def __init__(self) -> None:
        self.values = {keyword: setting.default for keyword, setting in SETTINGS.items()}
        self.origins: dict[str, str] = {}
        self.ranks: dict[str, int] = {}
        self.ceilings: dict[str, Ceiling] = {}  # the lowest of each
        self._declared: list[tuple[str, Ceiling]] = []
        self._configured: set[str] = set()  # the keywords that the configuration set last

    def add(self, layer: Layer, rank: int) -> None:
        given = dict(layer.values)
        if given.get("syscall_mode") == "whitelist" and "allow_syscalls" in given:
            given.setdefault("seccomp", "none")  # "a whitelist of these" means just these
        if given.get("env_mode", "explicit") != "explicit":
            self.values["pass_env"] = ()  # an earlier source's
        for root, other in ("image", "rootfs"), ("rootfs", "image"):
            if given.get(root) and other not in given:  # it replaces an earlier source's root
                self.values[other] = None
        if given.get("level", 2) != 2 and "image" in self._configured:
            self.values["image"] = None  # the default image is for level 2
            del self.ranks["image"], self.origins["image"]
            self._configured.remove("image")
        if layer.is_configuration:
            self._configured |= given.keys()
        else:
            self._configured -= given.keys()
        if self.values["require_signed"]:
            self._keep_trust(given, layer.origin)
        if layer.origin not in ("flag", "keyword"):
            self._keep_walls(given, layer.origin)
        for keyword, value in given.items():
            earlier, origin = self.values[keyword], layer.origin
            if keyword == "tmpfs":
                value = {
                    p: msgspec.structs.replace(earlier.get(p, Tmpfs()), **value[p]) for p in value
                }
            if SETTINGS[keyword].kind.repeated and earlier and value is not None:
                origin = f"{self.origins.get(keyword, 'default')} + {origin}"
                if isinstance(earlier, dict):
                    value = earlier | value
                else:
                    value = tuple(item for item in earlier if item not in value) + value
            self.values[keyword], self.origins[keyword], self.ranks[keyword] = value, origin, rank
        for keyword, value in layer.ceilings.items():
            earlier = self.ceilings.get(keyword)
            if value is not None:
                self._declared.append((keyword, Ceiling(value, layer.origin, rank)))
            if value is not None and (earlier is None or _exceeds(keyword, earlier.value, value)):
                if keyword == "cpuset" and earlier:
                    value = tuple(cpu for cpu in value if cpu in earlier.value)
                    if not value:
                        both = f"{earlier.origin} and {layer.origin}"
                        raise PolicyError(f"the cpuset ceilings of {both} have no CPU in common")
                self.ceilings[keyword] = Ceiling(value, layer.origin, rank)

    def _keep_walls(self, given: dict[str, Any], origin: str) -> None:
        for keyword in filter(given.__contains__, WALLS):
            if self.values[keyword] not in (SETTINGS[keyword].default, given[keyword]):
                raise PolicyError(
                    f"{self.cite(keyword)} cannot be changed ({origin}), "
                    "except by the flag or keyword"
                )

    def _keep_trust(self, given: dict[str, Any], origin: str) -> None:
        """Once a source requires signed images, no later one can lift that or add a signer."""
        for keyword in "require_signed", "allowed_signers":
            if (
                self.values[keyword]
                and given.get(keyword, self.values[keyword]) != self.values[keyword]
            ):
                raise PolicyError(f"{self.cite(keyword)} cannot be changed ({origin})")

    def imply(self, interactive: bool) -> None:
        """The defaults that depend on other settings."""

        def default(why: str, **values: Any) -> None:
            for keyword in values.keys() - self.ranks.keys():
                self.values[keyword], self.origins[keyword] = values[keyword], f"default {why}"

        if self.values["level"] == 1:
            user = os.geteuid() or 65534, os.getegid() or 65534
            default("at level 1", timeout=60.0, syscall_mode="blacklist", uid=user[0], gid=user[1])
            default("at level 1", hostname=os.uname().nodename)
        if self.values["level"] == 0:
            lifted = dict.fromkeys(["memory", "cpus", "pids", "open_files", "max_total_size"])
            default("at level 0", env_mode="inherit", workspace_mode="direct", **lifted)
        if interactive:
            default("on a terminal", timeout=None)
        if not {"max_violations", "response_rules"}.isdisjoint(self.ranks):
            default("with a count or rule", violation_counting="every")
        if self.values["pass_env"]:
            default("with pass_env", env_mode="explicit")
        if self.values["level"] == 1 and (self.values["allow_syscalls"] or "seccomp" in self.ranks):
            default("with a whitelist", syscall_mode="whitelist")

    def cap(self) -> None:
        """A ceiling lowers what came before it, and refuses what comes with it or after."""
        for keyword, ceiling in reversed(self._declared):
            above = _exceeds(keyword, self.values[keyword], ceiling.value)
            if above and self.ranks.get(keyword, -1) >= ceiling.rank:
                lowest = self.ceilings[keyword]
                most = SETTINGS[keyword].kind.spell(lowest.value)
                message = f"is above the ceiling of {most} from {lowest.origin}"
                raise PolicyError(f"{self.cite(keyword)} {message}")
        for keyword, ceiling in self.ceilings.items():
            if _exceeds(keyword, self.values[keyword], ceiling.value):
                self.values[keyword] = ceiling.value
                self.origins[keyword] = f"ceiling from {ceiling.origin}"

    def check(self) -> None:
        """Refuse any setting that would silently do nothing."""
        values, asked = self.values, self.ranks.keys()
        if values["level"] == 0:
            for keyword in asked:
                if not SETTINGS[keyword].level_0 and (keyword, values[keyword]) not in _AS_LEVEL_0:
                    self.conflict(keyword, "level", "level 0 has no isolation to enforce it with")
            if not values["audit"]:
                self.conflict("audit", "level", "level 0 is always audited")
        for root in "rootfs", "image":
            if values["level"] == 1 and values[root]:
                self.conflict(root, "level", "level 1 keeps the host's own paths")
        if values["toolchains"] and self.origins["toolchains"] in ("flag", "keyword"):
            for root in filter(values.get, ("rootfs", "image")):
                self.conflict("toolchains", root, "your programs need the host's libraries")
        if values["rootfs"] and values["image"]:
            self.conflict("image", "rootfs", "a sandbox has one root")
        if values["apparmor"] and values["selinux"]:
            self.conflict("apparmor", "selinux", "a kernel runs only one of the two")
        if values["pass_env"] and values["env_mode"] != "explicit":
            self.conflict("pass_env", "env_mode", "only the mode explicit uses the list")
        if values["syscall_mode"] == "blacklist":
            for keyword in "allow_syscalls", "seccomp":
                if values[keyword] != SETTINGS[keyword].default:
                    self.conflict(keyword, "syscall_mode", "a blacklist has only denied calls")
        if (values["memory_reservation"] or 0) > (values["memory"] or float("inf")):
            self.conflict("memory_reservation", "memory", "it cannot be more than the limit")
        of_workspace = ["protected", "workspace_mode", *filter(values.get, ["keep_home"])]
        for keyword in of_workspace if not values["workspace"] else ():
            if self.origins.get(keyword) in ("flag", "keyword"):  # a file may be for many runs
                raise PolicyError(f"{self.cite(keyword)} needs a workspace")
        direct = values["workspace"] and values["workspace_mode"] == "direct"
        if direct and values["protected"]:
            self.conflict("protected", "workspace_mode", "a live bind withholds nothing")
        at_once = values["workspace"] and values["workspace_mode"] in ("live", "direct")
        live = "read_write" if values["read_write"] else "workspace_mode" if at_once else None
        if not live and values["workspace"] and values["keep_home"]:
            live = "keep_home"
        for keyword in {"max_total_size", "max_inodes"} & asked:
            if live and values[keyword] is not None:
                self.conflict(keyword, live, "it cannot cover a live bind")

    def conflict(self, keyword: str, other: str, why: str) -> None:
        raise PolicyError(f"{self.cite(keyword)} cannot go with {self.cite(other)}: {why}")

    def cite(self, keyword: str) -> str:
        return _cite(SETTINGS[keyword], self.values[keyword], self.origins)


def refuse_kept_home(effective: Effective, what: str) -> None:
    if effective.policy.filesystem.keep_home and effective.policy.filesystem.workspace:
        why = "its runs would share the home; switch keep_home off"
        raise PolicyError(f"{cite(effective, 'keep_home')} cannot go with {what}: {why}")


def cite(effective: Effective, keyword: str) -> str:
    """A setting and its value, as its source spelled them."""
    return _cite(SETTINGS[keyword], SETTINGS[keyword].value_in(effective.policy), effective.origins)


def _cite(setting: Setting, value: Any, origins: dict[str, str]) -> str:
    origin = origins.get(setting.keyword, "default")
    shown = "" if setting.kind.repeated else f" {setting.kind.spell(value)}"
    if origin in ("flag", "keyword"):
        return (setting.flag if origin == "flag" else setting.keyword) + shown
    return f"{setting.path}{shown} ({origin})"


def _exceeds(keyword: str, value: Any, ceiling: Any) -> bool:
    if value is None:
        return keyword not in _NONE_IS_ZERO
    return not set(value) <= set(ceiling) if keyword == "cpuset" else bool(value > ceiling)
