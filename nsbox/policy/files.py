"""Policy files, shipped profiles and configuration, each read into layers of settings."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from nsbox.errors import PolicyError
from nsbox.policy import values
from nsbox.policy.documents import Document, Place, load
from nsbox.policy.model import CEILINGS, HOST_WIDE, SECTIONS, SETTINGS, Setting
from nsbox.system import folders

VERSION = 1
PROFILES = "default", "strict", "agent", "build", "judge", "dev"
_UNSECTIONED = [setting.key for setting in SETTINGS.values() if not setting.section]
_TOP = ["$schema", "version", "extends", *_UNSECTIONED, *SECTIONS, "ceilings", "allow_level_0"]
_LONGEST_CHAIN = 32


class Layer(msgspec.Struct):
    """The settings of one source, by keyword."""

    origin: str
    file: str | None = None
    values: dict[str, Any] = {}
    ceilings: dict[str, Any] = {}
    notes: list[str] = []
    allow_level_0: bool = False
    is_configuration: bool = False
    is_policy: bool = False  # which may be someone else's work, so its network needs an approval

    def read(self, setting: Setting, document: Document, place: Place, raw: Any) -> Any:
        if raw is None and self.file and "minimum" in setting.kind.schema:  # may mean "unset"
            raise document.error(place, 'write "none" to lift a limit, or leave the key out')
        try:
            return setting.kind.parse(raw, os.path.dirname(self.file or ""))
        except ValueError as error:
            raise document.error(place, str(error)) from None


def configuration() -> list[Layer]:
    layers = []
    for folder in folders.SYSTEM_CONFIG, *folders.user_config()[:1]:
        path = os.path.join(folder, "config.toml")
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            # Ceilings that cannot be read must not just vanish. But a HOME may be someone else's.
            if folder != folders.SYSTEM_CONFIG:
                continue
            raise PolicyError(f"{path}: {error.strerror}") from None
        layers += _chain(
            load(path),
            Layer(path, path, is_configuration=True),
            [],
            folder == folders.SYSTEM_CONFIG,
        )
    return layers


def policy(source: object) -> list[Layer]:
    """A profile's name, a file or a mapping: what it extends, and then itself."""
    if isinstance(source, Mapping):
        layers = _chain(Document("policy", source), Layer("policy"), [])
    else:
        try:
            layers = _named(_locate(source, ""), [])
        except ValueError as error:
            raise PolicyError(f"policy: {error}") from None
    return [msgspec.structs.replace(layer, is_policy=True) for layer in layers]


def _locate(source: object, base: str) -> str:
    return values.name_or_file(source, base, PROFILES, (".json", ".toml"))


def _named(name: str, children: list[str]) -> list[Layer]:
    path = folders.shipped("profiles", f"{name}.json") if name in PROFILES else name
    origin = f"profile {name}" if name in PROFILES else path
    return _chain(load(path), Layer(origin, path), children)


def _chain(
    document: Document, layer: Layer, children: list[str], system: bool = False
) -> list[Layer]:
    from nsbox.policy import declarations

    if declarations.is_one(document.data):
        declarations.read(document, layer)
        return [layer]
    _read(document, layer, system)
    if "extends" not in document.data:
        return [layer]
    try:
        parent = _locate(document.data["extends"], os.path.dirname(layer.file or ""))
    except ValueError as error:
        raise document.error(("extends",), str(error)) from None
    children = [*children, *([os.path.realpath(layer.file)] if layer.file else [])]
    if parent not in PROFILES:
        if os.path.realpath(parent) in children:
            cycle = " -> ".join([*children, os.path.realpath(parent)])
            raise document.error(("extends",), f"this is a cycle: {cycle}")
        if len(children) > _LONGEST_CHAIN:
            raise document.error(
                ("extends",), f"more than {_LONGEST_CHAIN} files extend each other"
            )
        if not os.path.exists(parent):
            raise document.error(("extends",), f"{parent} does not exist")
    return [*_named(parent, children), layer]


def _read(document: Document, layer: Layer, system: bool) -> None:
    if isinstance(document.data, Mapping):
        version = document.data.get("version", VERSION)
        if version not in (VERSION, str(VERSION)) or version is True:
            raise document.error(("version",), f"this nsbox reads only version {VERSION}")
    top = _table(document, (), document.data, _TOP)
    if layer.file and not top and not layer.is_configuration and not document.is_json:
        raise document.error((), "the file is empty")
    for section in () if layer.is_configuration else filter(top.__contains__, HOST_WIDE):
        raise document.error((section,), "only the configuration or a flag can set this")
    if "allow_level_0" in top:
        if not system:
            where = f"{folders.SYSTEM_CONFIG}/config.toml"
            raise document.error(("allow_level_0",), f"only the administrator's {where} can say so")
        if not isinstance(top["allow_level_0"], bool):
            raise document.error(("allow_level_0",), "expected true or false")
        layer.allow_level_0 = top["allow_level_0"]
    for section in "", *SECTIONS:
        settings = {s.key: s for s in SETTINGS.values() if s.section == section}
        table = (
            _table(document, (section,), top.get(section, {}), list(settings)) if section else top
        )
        for key in filter(table.__contains__, settings):
            place = (section, key) if section else (key,)
            layer.values[settings[key].keyword] = layer.read(
                settings[key], document, place, table[key]
            )
    for key, raw in _table(document, ("ceilings",), top.get("ceilings", {}), CEILINGS).items():
        layer.ceilings[key] = layer.read(SETTINGS[key], document, ("ceilings", key), raw)


def _table(document: Document, place: Place, value: Any, known: list[str]) -> Mapping[str, Any]:
    for key in value if isinstance(value, Mapping) else ():
        homes = [s.path for s in SETTINGS.values() if key in (s.key, s.keyword)]
        if key not in known and homes:
            raise document.error((*place, key), f"unknown key here; did you mean {homes[0]!r}?")
    return document.table(place, value, known)
