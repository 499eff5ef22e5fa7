"""A repository's config and index, which a sandbox can write, against git's own reading."""

import hashlib
import os
import re
import struct
import subprocess

from fuzzing import target
from nsbox.git import config, index


def _git(*arguments, **env):
    env |= {"PATH": os.defpath, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *arguments], capture_output=True, env=env)
    return None if done.returncode else done.stdout


def git_reads(content, folder):
    """Each name and value in a config file, or None if git refuses it."""
    (folder / "config").write_bytes(content)
    listed = _git("config", "--file", folder / "config", "--null", "--list")
    if listed is None:
        return None
    return [each.partition("\n")[::2] for each in listed.decode("latin-1").split("\0")[:-1]]


def _spaced(value):
    return re.sub("[\t\r]", " ", value)  # versions of git differ in this


@target(
    10,
    '[core]\n\tbare = false\n\tworktree = ../a\n[remote "a"]\n\turl = "https://a.test/x" # note\n',
    '; note\n[core] hooksPath = .hooks ; note\n[includeIf "gitdir:~/\\"a"]\r\npath = a\\\n b\n',
    '[alias]\nst = status -s\nx = "!a \\t\\\\"\n[branch.main]\nremote\n[user]\nname = A  B\n',
)
def git_config(data, folder):
    entries = config.parse(data)
    harmless = not config.first_danger(b"", data, lambda path: True)
    theirs = git_reads(data, folder)
    understood = not any(entry.key.startswith("(") for entry in entries)
    if theirs is None:
        assert not harmless, data
    elif understood or not re.search(rb"\0|\[[\s.]", data):  # no section has such a name
        ours = [(entry.name, _spaced(entry.value)) for entry in entries]
        assert ours == [(name.removeprefix("."), _spaced(value)) for name, value in theirs]


def _index(version, *names):
    content = b"DIRC" + struct.pack("!II", version, len(names))
    for name in names:
        extended = b"\x40\x00" if version == 3 else b""
        flags = len(name) | (0x4000 if extended else 0)
        entry = struct.pack("!24xI12x20sH", 0o100644, b"1" * 20, flags) + extended + name
        content += entry + bytes(8 - len(entry) % 8)
    return content


_INDEXES = _index(2, b"a", b"src/main.c"), _index(3, b"ab") + b"TREE\0\0\0\6\0-1 0\n"
_LISTED = {}  # by digest


@target(3, *_INDEXES)
def git_index(data, folder):
    """Two indexes with one digest stage the same things."""
    (path := folder / "index").write_bytes(data + hashlib.sha1(data).digest())
    with path.open("rb") as file:
        digest = index.digest(file.fileno())
    if digest is None or not (digest in _LISTED or data in _INDEXES):
        return
    if not (repository := folder / "repository").exists():
        _git("init", "--bare", "--template=", repository)
    listed = _git("ls-files", "--stage", "-vz", GIT_DIR=repository, GIT_INDEX_FILE=path)
    assert listed or data not in _INDEXES
    assert listed is None or _LISTED.setdefault(digest, listed) == listed
