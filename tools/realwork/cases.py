"""What a case is, and what one run of it gives."""

import tomllib
from pathlib import Path

import msgspec


class Case(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    about: str
    apt: tuple[str, ...] = ()  # installed on the host
    debian_source: str | None = None  # NAME=UPSTREAM_VERSION; it becomes source.tar
    sdist: str | None = None  # so does this
    wheels: tuple[str, ...] = ()  # in wheels/
    npm: tuple[str, ...] = ()  # in node_modules/
    files: dict[str, str] = {}
    setup: str = ""  # run on the host first, by the same user
    flags: tuple[str, ...] = ()  # for nsbox, after `-w .`
    commands: tuple[str, ...]  # several share one lasting sandbox
    results: str = r".+"  # what is compared of the output, in any order
    products: tuple[str, ...] = ()  # files whose content is compared too
    volatile: tuple[str, ...] = ()  # files whose names differ from run to run
    unprivileged: bool = False  # it treats root specially, so the reference is the ordinary user's
    remark: str | None = None  # matches what nsbox may say although the case works
    says: str | None = None  # it cannot work inside, and nsbox's one line has to match this
    works_for_root: bool = False  # so `says` is only for the ordinary user

    def for_user(self, user):
        works = self.works_for_root and user == "root"
        return msgspec.structs.replace(self, says=None) if works else self


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    exit_codes: list[int]
    lines: list[str]
    files: dict[str, str]  # what became of those that it added, changed or deleted
    said: list[str]  # by nsbox
    time: float


def load():
    tables = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
    return {name: msgspec.convert({"name": name, **table}, Case) for name, table in tables.items()}
