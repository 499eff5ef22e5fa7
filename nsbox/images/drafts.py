"""Changing the store. An image is made in a draft and appears by one rename, then gets its name.

Every change happens under one lock. A draft is locked by its maker, so whatever is not locked or
named was left by a process that died, and the next change sweeps it away.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import msgspec

from nsbox.audit.log import now
from nsbox.errors import PolicyError, SetupError
from nsbox.images import etc, listing
from nsbox.images.progress import Progress
from nsbox.images.store import FORMAT, DamagedError, Description, Store, Version, digest_of, parse
from nsbox.system import forks, programs, state, waiting
from nsbox.system.folder_handle import remove_tree

_SCRATCH = "nsbox-build-"


class Origin(NamedTuple):
    """What a source says about the files that it gave."""

    source: str
    env: dict[str, str] = {}  # noqa: RUF012
    cwd: str | None = None
    digests: Sequence[str] = ()
    recipe: str | None = None


class Draft:
    def __init__(self, store: Store, path: str) -> None:
        self._store, self.path = store, path
        self._image = f"{path}/image"
        self.rootfs = f"{self._image}/rootfs"
        state.make_private(self._image)

    def scratch(self) -> str:
        """A folder that goes with the draft, but lies where sandboxes can be given it."""
        path = tempfile.mkdtemp(prefix=_SCRATCH, dir=os.environ.get("TMPDIR") or "/var/tmp")
        os.symlink(path := os.path.realpath(path), f"{self.path}/{os.path.basename(path)}")
        return path

    def publish(self, name: str, origin: Origin, progress: Progress) -> Version:
        progress.begin("computing the digest")
        entries = listing.scan(self.rootfs, progress)
        state.write(f"{self._image}/files", files := listing.encode(entries))
        description = Description(
            listing=digest_of(files),
            files=len(entries) - 1,
            size=sum(entry.size for entry in entries.values() if entry.first_name is None),
            env=dict(sorted(origin.env.items())),
            cwd=origin.cwd,
        )
        state.write(f"{self._image}/image.json", document := msgspec.json.encode(description))
        state.make_private(f"{self._image}/signatures")
        etc.prepare(self._image)
        store, digest = self._store, digest_of(document)
        with _locked(store):
            earlier = store.versions(name)
            self._move_in(name, digest, description, progress)
            known = [d for v in earlier if v.digest == digest for d in v.source_digests]
            version = Version(
                digest=digest,
                created=now(),
                source=origin.source,
                source_digests=sorted({*known, *origin.digests}),
                recipe=origin.recipe,
            )
            self.record(name, [*(v for v in earlier if v.digest != digest), version])
        if earlier and earlier[-1].digest != digest:
            progress.note(f"the earlier version stays until removed: {name}@{earlier[-1].digest}")
        if os.listdir(self.path):
            progress.begin("clearing up")
        return version

    def _move_in(self, name: str, digest: str, made: Description, progress: Progress) -> None:
        folder = self._store.folder_of(digest)
        if os.path.exists(folder):
            progress.begin("checking the stored copy")
            with suppress(OSError), open(f"{folder}/image.json", "rb") as file:
                intact = digest_of(file.read()) == digest
                if intact and not listing.check(folder, made, progress):
                    return
            with _unused(folder, f"the damaged copy of {name}"):
                with suppress(FileNotFoundError):
                    os.rename(f"{folder}/signatures", f"{self._image}/signatures")
                self.discard(folder)
            progress.note("the stored copy was damaged, and is replaced")
        os.rename(self._image, folder)

    def discard(self, path: str) -> None:
        os.rename(path, f"{self.path}/{os.urandom(8).hex()}")

    def record(self, name: str, versions: list[Version]) -> None:
        if not versions:
            os.unlink(self._store.record_of(name))
            return
        state.write(f"{self.path}/record", msgspec.json.encode(versions))
        os.rename(f"{self.path}/record", self._store.record_of(name))

    def sweep(self) -> None:
        """Take over the images without a name. The store has to be locked."""
        store = self._store
        try:
            named = {version.digest for name in store.names() for version in store.versions(name)}
        except DamagedError:  # any of them might be that name's
            return
        for digest in {f"sha256:{each}" for each in os.listdir(f"{store.path}/sha256")} - named:
            with suppress(PolicyError), _unused(store.folder_of(digest), digest):
                self.discard(store.folder_of(digest))


@contextmanager
def _flock(path: str, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    with forks.Descriptor(path, os.O_RDONLY) as file:
        if operation & fcntl.LOCK_NB:
            fcntl.flock(file, operation)
        else:
            waiting.flock(file, operation, "changing the stored images")
        yield


@contextmanager
def _locked(store: Store) -> Iterator[None]:
    with _flock(store.path):
        if not os.path.exists(f"{store.path}/format"):
            state.write(f"{store.path}/format", FORMAT)
        for name in "names", "sha256", "drafts":
            state.make_private(f"{store.path}/{name}")
        yield


@contextmanager
def _unused(folder: str, label: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(_flock(f"{folder}/image.json", fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise PolicyError(f"{label} is in use; end its sandboxes first") from None
        except FileNotFoundError:
            pass
        yield


def _remove_draft(path: str) -> None:
    for name in os.listdir(path):
        if name.startswith(_SCRATCH):
            with suppress(OSError):
                _remove_scratch(os.readlink(f"{path}/{name}"))
    remove_tree(path)


def _remove_scratch(path: str) -> None:
    if os.lstat(path).st_uid != os.geteuid():  # ours is gone, and another user took the name
        return
    try:
        remove_tree(path)
    except PermissionError:  # a killed mmdebstrap leaves files of the user's subordinate ids
        as_owner = "unshare", "--map-root-user", "--map-auto"
        command = *as_owner, "rm", "-rf", "--one-file-system", path
        programs.run(command)


@contextmanager
def new(store: Store) -> Iterator[Draft]:
    with ExitStack() as stack:
        with ExitStack() as abandoned, _locked(store):
            top = os.path.realpath(f"{store.path}/drafts")
            for name in os.listdir(top):
                with suppress(BlockingIOError, FileNotFoundError):
                    abandoned.enter_context(_flock(f"{top}/{name}", fcntl.LOCK_EX | fcntl.LOCK_NB))
                    if os.path.exists(f"{top}/{name}"):  # or its maker has just finished
                        abandoned.callback(_remove_draft, f"{top}/{name}")
            state.make_private(path := f"{top}/{os.urandom(8).hex()}")
            stack.enter_context(_flock(path))
            stack.callback(_remove_draft, path)
            draft = Draft(store, path)
            draft.sweep()
        try:
            yield draft
        except OSError as error:
            raise SetupError(f"cannot change the image store: {error}") from error


def remove(store: Store, references: Sequence[str], progress: Progress) -> list[str]:
    """All of them or none. A bare name means every version. Returns their labels."""
    with new(store) as draft, _locked(store):
        doomed: dict[str, set[str]] = {}
        for reference in map(parse, references):
            try:
                found = {version.digest for version in store.matching(reference)}
            except DamagedError:
                if reference.pin:
                    raise
                found = set()
            doomed.setdefault(reference.name, set()).update(found)
        with ExitStack() as stack:
            owners = {digest: name for name in doomed for digest in doomed[name]}
            for digest, name in owners.items():
                stack.enter_context(_unused(store.folder_of(digest), f"the image {name}"))
            for name, digests in doomed.items():
                versions = store.versions(name) if digests else []
                draft.record(name, [v for v in versions if v.digest not in digests])
        draft.sweep()
        progress.begin("deleting the files")
    return [f"{name}@{d}" if d else name for name in doomed for d in sorted(doomed[name]) or [""]]
