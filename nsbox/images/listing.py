"""The list of an image's files, from which its digest follows, and checking them against it."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from nsbox.images import etc
from nsbox.images.progress import Progress
from nsbox.images.store import Description, digest_of
from nsbox.policy import etc_files
from nsbox.system.folder_handle import Folder, is_dir, join


class Entry(NamedTuple):
    """Without times and owners, so that the same files give the same digest anywhere."""

    mode: int
    size: int
    content: str  # the digest of a file, or the target of a link
    first_name: str | None  # of the hard links to it, if that is another


class Change(NamedTuple):
    path: str
    kind: str  # added, deleted or modified


def walk(folder: Folder) -> Iterator[tuple[str, os.stat_result]]:
    """Parents first, and in an order that depends on nothing but the names' bytes."""
    pending = [("", os.fstat(folder.fd))]
    while pending:
        path, info = pending.pop()
        yield path, info
        if is_dir(info):
            children = folder.entries(path)
            names = sorted(children, key=os.fsencode, reverse=True)
            pending += [(join(path, name), children[name]) for name in names]


def scan(top: str, progress: Progress) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    first_names: dict[int, str] = {}
    with Folder(os.path.realpath(top)) as folder:
        for path, info in walk(folder):
            key, size, content = _portable(path), 0, ""
            if not is_dir(info) and info.st_nlink > 1:
                first = first_names.setdefault(info.st_ino, key)
                if first != key:
                    entries[key] = entries[first]._replace(first_name=first)
                    continue
            if stat.S_ISREG(info.st_mode):
                size, content = info.st_size, _hash(folder, path)
            elif stat.S_ISLNK(info.st_mode):
                content = _portable(folder.readlink(path))
            entries[key] = Entry(info.st_mode, size, content, None)
            progress.advance(size, 1)
    return entries


def _portable(name: str) -> str:
    return os.fsencode(name).decode(errors="surrogateescape")  # whatever the locale


def _hash(folder: Folder, path: str) -> str:
    try:
        with folder.open(path) as file:
            digest = hashlib.sha256()
            while chunk := file.read(1 << 18):
                digest.update(chunk)
    except PermissionError:  # it was readable when it was unpacked
        return "unreadable"
    return digest.hexdigest()


def encode(entries: dict[str, Entry]) -> bytes:
    return "".join(json.dumps([path, *entry]) + "\n" for path, entry in entries.items()).encode()


def check(image: str, description: Description, progress: Progress) -> list[Change]:
    """How the stored image in this folder differs from what its digest stands for."""
    try:
        with open(f"{image}/files", "rb") as file:
            content = file.read()
    except FileNotFoundError:
        content = b""
    if digest_of(content) != description.listing:
        return [Change("(the listing)", "modified")]
    listed = {path: Entry(*rest) for path, *rest in map(json.loads, content.splitlines())}
    changes = _compare(listed, _found(f"{image}/rootfs", progress))
    for top in etc.copies(image):
        copy = {f"etc/{path}".rstrip("/"): entry for path, entry in _found(top, progress).items()}
        changes += _compare(_etc_part(listed), _etc_part(copy))
        if not copy:  # not a folder, which the comparison misses in an image without /etc
            changes.append(Change("/etc", "modified"))
    return sorted(set(changes))


def _found(top: str, progress: Progress) -> dict[str, Entry]:
    return scan(top, progress) if os.path.isdir(top) and not os.path.islink(top) else {}


def _etc_part(entries: dict[str, Entry]) -> dict[str, Entry]:
    generated = etc_files.default_etc()
    return {
        path: entry._replace(first_name=None)
        for path, entry in entries.items()
        if (parts := f"{path}/".split("/"))[0] == "etc" and parts[1] not in generated
    }


def _compare(listed: dict[str, Entry], found: dict[str, Entry]) -> list[Change]:
    return [
        Change(f"/{path}", "added" if not old else "modified" if path in found else "deleted")
        for path in listed.keys() | found.keys()
        if (old := listed.get(path)) != found.get(path)
    ]
