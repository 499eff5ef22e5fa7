"""`image pull`: skopeo does the transport, the credentials and the registries' settings."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from nsbox.errors import PolicyError, SetupError
from nsbox.images import drafts, importing, programs
from nsbox.images.progress import Progress
from nsbox.images.store import Store, Version, check_name
from nsbox.images.writer import Limits
from nsbox.system.copying import check_room
from nsbox.system.folder_handle import Folder
from nsbox.system.linux.process import die_with_parent

_TRANSPORTS = "docker://", "docker-daemon:", "containers-storage:"
_ROOM_AHEAD = 16 << 20


def _split(reference: str) -> tuple[str, str, str]:
    """The transport, the name and the digest."""
    transport = next((each for each in _TRANSPORTS if reference.startswith(each)), "")
    name, at, digest = reference.removeprefix(transport).partition("@")
    if "://" in name or (at and not re.fullmatch(r"sha256:[0-9a-f]{64}", digest)):
        # Not repeated, as it may be a URL with a password.
        raise PolicyError(
            "a reference is [HOST/]NAME[:TAG][@sha256:DIGEST], with no scheme or user"
        )
    return transport or _TRANSPORTS[0], name, digest


def default_name(reference: str) -> str:
    return _split(reference)[1]


def pull(
    reference: str, name: str, options: Sequence[str], limits: Limits, progress: Progress
) -> Version:
    """`options` are for `skopeo copy`."""
    transport, remote, digest = _split(reference)
    check_name(name)
    if digest:  # skopeo takes a tag or a digest, not both
        remote = re.sub(r":[^/:]*\Z", "", remote) + f"@{digest}"
    skopeo, source = programs.find("skopeo"), transport + remote
    with drafts.new(Store()) as draft:
        os.mkdir(folder := f"{draft.path}/source", 0o700)
        progress.begin(f"downloading {remote}")
        command = [skopeo, "copy", "--quiet", *options, "--", source, f"dir:{folder}"]
        with open(f"{draft.path}/log", "w+b") as log:
            if _download(command, log.fileno(), folder, limits, progress):
                log.seek(0)
                said = programs.complaint(log.read())
                said = re.sub(r'^time=.* msg="(.*)"$', r"\1", said).replace('\\"', '"')
                raise SetupError(f"cannot pull {remote}: {said}")
        origin = importing.from_folder(folder, source, None, draft, limits, progress)
        digests = [*origin.digests, *filter(None, [digest])]  # skopeo has checked that one
        return draft.publish(name, origin._replace(digests=digests), progress)


def _download(command: list[str], log: int, folder: str, limits: Limits, progress: Progress) -> int:
    shown = 0
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=die_with_parent
    ) as skopeo:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return skopeo.wait(0.2)
                with suppress(FileNotFoundError):  # it renames each blob when that is whole
                    size = sum(entry.stat().st_size for entry in os.scandir(folder))
                    limits.check(size)
                    with Folder(folder) as opened:
                        check_room(opened.fd, _ROOM_AHEAD)
                    progress.advance(size - shown)
                    shown = size
        finally:
            skopeo.kill()
