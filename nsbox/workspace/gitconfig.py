"""Judging a change to a git config file.

Git has dozens of keys that run a command, and its extensions add more, so this lists the keys that
are known not to. The parser takes only the plain syntax that git itself writes.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

_HEADER = re.compile(r'\s*\[([A-Za-z0-9.-]+)(?: +"((?:[^"\\\0]|\\.)*)")?\]\s*(?:[#;].*)?', re.ASCII)
_ENTRY = re.compile(r"\s*([A-Za-z][A-Za-z0-9-]*)\s*(?:=\s*(.*?))?\s*", re.ASCII | re.DOTALL)
_NOTHING = re.compile(r"\s*(?:[#;].*)?", re.ASCII)
# For each section, its harmless keys. "*" is all of them; a name with a dot has a subsection.
_HARMLESS = {
    **dict.fromkeys(["advice", "author", "color", "color.", "column", "committer", "feature"], "*"),
    **dict.fromkeys(["fetch", "format", "grep", "i18n", "index", "log", "pack", "push"], "*"),
    **dict.fromkeys(["rerere", "status", "stash", "tag", "apply", "add", "checkout"], "*"),
    "core": "repositoryformatversion filemode bare logallrefupdates symlinks ignorecase autocrlf "
    "eol safecrlf precomposeunicode quotepath abbrev compression whitespace sparsecheckout "
    "sparsecheckoutcone untrackedcache preloadindex sharedrepository commentchar longpaths "
    "excludesfile",
    "user": "name email signingkey useconfigonly",
    "remote": "pushdefault",
    "remote.": "url pushurl fetch push mirror tagopt prune prunetags promisor partialclonefilter "
    "skipdefaultupdate skipfetchall followremotehead",
    "branch": "autosetupmerge autosetuprebase sort",
    "branch.": "remote pushremote merge rebase description",
    "submodule": "active recurse fetchjobs",
    "submodule.": "url active branch ignore",
    "extensions": "objectformat refstorage worktreeconfig partialclone relativeworktrees",
    "init": "defaultbranch",
    "pull": "rebase ff",
    "rebase": "autostash autosquash updaterefs",
    "merge": "ff conflictstyle log renames",
    "diff": "algorithm renames colormoved context noprefix mnemonicprefix",
    "commit": "gpgsign verbose cleanup",
    "gc": "auto autodetach autopacklimit pruneexpire reflogexpire",
    "http": "postbuffer version lowspeedlimit lowspeedtime",
    "protocol": "version",
    "maintenance": "auto",
    "receive": "denycurrentbranch denynonfastforwards denydeletes",
    "lfs": "repositoryformatversion",
}
_PLAIN_ALIAS = re.compile(
    r"(?:status|log|branch|commit|checkout|switch|diff|add|stash)"
    r"(?: -[abmsv]+| --(?:oneline|graph|short|amend|cached|staged|all))*"
)
_NAMES_A_REMOTE = "url", "pushurl", "remote", "pushremote", "pushdefault", "partialclone"


class Entry(NamedTuple):
    section: str
    subsection: str | None
    key: str
    value: str

    @property
    def name(self) -> str:
        return ".".join(filter(None, [self.section, self.subsection, self.key]))

    @property
    def plain_value(self) -> str:
        return re.sub(r'["\\]', "", self.value)


def parse(content: bytes) -> list[Entry]:
    """A line that is not understood becomes an entry that nothing allows."""
    entries, section, subsection = [], "", None
    lines = iter(content.decode("latin-1").split("\n"))
    for line in lines:
        if _NOTHING.fullmatch(line):
            continue
        if header := _HEADER.fullmatch(line):
            section, subsection = header[1].lower(), header[2]
            continue
        while line.rstrip("\r").endswith("\\") and (more := next(lines, None)) is not None:
            line += "\n" + more
        entry = None if "\n" in line or "\0" in line else _ENTRY.fullmatch(line)
        key, value = (entry[1].lower(), entry[2] or "") if entry else ("(unusual syntax)", line)
        entries.append(Entry(section, subsection, key, value))
        if not entry and "[" in line:  # it may have begun a section, so the rest is unknown too
            section, subsection = "?" + section, line
    return entries


def first_danger(old: bytes, new: bytes, is_inside: Callable[[str], bool]) -> str | None:
    """The name of a new or changed key that might run a command."""
    before = set(parse(old))
    return next(
        (e.name for e in parse(new) if e not in before and not _harmless(e, is_inside)), None
    )


def _harmless(entry: Entry, is_inside: Callable[[str], bool]) -> bool:
    value = entry.plain_value.strip()
    if entry.name == "core.worktree":  # a submodule's
        return is_inside(value)
    if entry.section == "alias":  # not just any without a "!": `rebase -x` runs one too
        return entry.key.isalnum() and bool(_PLAIN_ALIAS.fullmatch(value))
    keys = _HARMLESS.get(entry.section + ("" if entry.subsection is None else "."), "").split()
    if entry.key.startswith("(") or not (keys == ["*"] or entry.key in keys):
        return False
    # `ext::sh -c ...` is a remote that is a command.
    return entry.key not in _NAMES_A_REMOTE or not re.match(r"-|[^/\[]*::", value)
