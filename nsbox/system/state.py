"""The state folder: the audit log, withheld changes and the quarantine."""

from __future__ import annotations

import errno
import json
import os
from contextlib import suppress
from typing import Any, BinaryIO

from nsbox.errors import SetupError
from nsbox.system import folders

VERSION = 1


def path_of(name: str) -> str:
    if not (places := folders.state()):
        raise SetupError("there is no home folder to keep state in; set NSBOX_STATE_DIR")
    return os.path.join(places[0], name)


def folder(name: str) -> str:
    """Make a private folder in it. The state folder itself may exist, and keeps its mode."""
    path = path_of(name)
    try:
        try:
            info = os.stat(path)
        except FileNotFoundError:
            make_private(path)
            info = os.stat(path)
    except OSError as error:
        remedy = "set NSBOX_STATE_DIR to a folder that you can write to"
        raise SetupError(f"cannot create {path}: {error.strerror}; {remedy}") from error
    if info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise SetupError(f"{path} must belong to user {os.geteuid()} and have mode 700")
    return path


def make_private(path: str) -> None:
    if not os.path.isdir(parent := os.path.dirname(path)):
        make_private(parent)
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        return
    os.chmod(path, 0o700)  # whatever the umask


def write(path: str, content: bytes, sync: bool = False) -> None:
    """Replace a file in one step, so that a crash leaves the old or the new one.

    With `sync` so does a power cut, and after the return it leaves the new one.
    """
    parent, name = os.path.split(path)
    folder = os.open(parent or ".", (os.O_RDONLY if sync else os.O_PATH) | os.O_DIRECTORY)
    try:
        if (fd := nameless_file(folder)) is None:
            _write_by_draft(path, content, sync)
        else:
            with open(fd, "wb") as file:
                _fill(file, content, sync)
                _name(fd, folder, name)
                if sync:  # its link count, where the file system has no journal
                    sync_file(fd)
        if sync:
            sync_file(folder)
    finally:
        os.close(folder)


def _fill(file: BinaryIO, content: bytes, sync: bool) -> None:
    os.fchmod(file.fileno(), 0o600)
    file.write(content)
    file.flush()
    if sync:
        sync_file(file.fileno())


def sync_file(fd: int) -> None:
    """Some file systems cannot, at least for a folder."""
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise


def nameless_file(folder: int) -> int | None:
    """One that a kill does not leave behind. None if the file system has none."""
    try:
        return os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR):
            return None
        raise


def _name(fd: int, folder: int, name: str) -> None:
    """A link cannot replace. Any draft is whole, so one that a kill has left is moved on too."""
    source, draft = f"/proc/self/fd/{fd}", f"{name}.new"
    with suppress(FileExistsError):
        os.link(source, name, dst_dir_fd=folder)
        return
    linked = False
    while not linked:
        with suppress(FileExistsError):
            os.link(source, draft, dst_dir_fd=folder)
            linked = True
        with suppress(FileNotFoundError):  # another writer has moved it
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _write_by_draft(path: str, content: bytes, sync: bool) -> None:
    draft = f"{path}.{os.urandom(4).hex()}.new"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            _fill(file, content, sync)
        os.replace(draft, path)
    except BaseException:
        if os.path.exists(draft):
            os.unlink(draft)
        raise


def save(path: str, record: dict[str, Any], sync: bool = False) -> None:
    write(path, json.dumps({"version": VERSION, **record}).encode(), sync)


def load(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            record = json.load(file)
        except ValueError as error:
            raise SetupError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict) or record.pop("version", None) != VERSION:
        raise SetupError(f"{path} is not of version {VERSION}; a newer nsbox may have written it")
    return record
