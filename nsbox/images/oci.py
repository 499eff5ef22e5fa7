"""Container images in a folder: an OCI layout, what `docker save` writes, or skopeo's `dir`."""

from __future__ import annotations

import hashlib
import io
import os
import re
from collections.abc import Iterator
from typing import Annotated, BinaryIO, NamedTuple, TypeVar

import msgspec

from nsbox.errors import PolicyError
from nsbox.images import archive
from nsbox.images.store import digest_of
from nsbox.images.writer import Writer, resolve
from nsbox.system.folder_handle import Folder

_T = TypeVar("_T")
_LARGEST = 8 << 20  # of a JSON document
_MOST_MANIFESTS = _MOST_LAYERS = 1000
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_TAGS = "org.opencontainers.image.ref.name", "io.containerd.image.name"
_DIGEST = r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})\Z"
# The image specification has a reader pass over any other type, such as a signature's or a chart's.
_MANIFEST_TYPES = (
    *("", "application/vnd.oci.image.manifest.v1+json", "application/vnd.oci.image.index.v1+json"),
    *(f"application/vnd.docker.distribution.manifest.{v}+json" for v in ("v1", "v2", "list.v2")),
    "application/vnd.docker.distribution.manifest.v1+prettyjws",
)
_CONFIG_TYPES = (
    *("", "application/vnd.oci.image.config.v1+json"),
    *("application/vnd.docker.container.image.v1+json", "application/octet-stream"),
)

Digest = Annotated[str, msgspec.Meta(pattern=_DIGEST)]


class _MissingError(PolicyError):
    """A layout may list what it does not hold."""


class _Platform(msgspec.Struct):
    os: str = "linux"
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, [self.os, self.architecture, self.variant]))

    def runs_here(self) -> bool:
        machine = os.uname().machine
        return self.os == "linux" and self.architecture in (machine, _ARCHITECTURES.get(machine))


class _Descriptor(msgspec.Struct, rename="camel"):
    digest: str  # checked only if it is used
    size: int
    media_type: str | None = None
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None


class _Manifest(msgspec.Struct):
    """Or an index, which has `manifests`."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class _Saved(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str] | None
    repo_tags: list[str] | None = None


class _Process(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    working_dir: str | None = None


class _Layers(msgspec.Struct):
    diff_ids: list[Digest] | None = None


class _Config(_Platform):
    config: _Process | None = None
    rootfs: _Layers | None = None


class _Blob(NamedTuple):
    path: str
    digest: str | None = None
    size: int | None = None


class Candidate(NamedTuple):
    tags: list[str]
    platform: _Platform
    config: _Config | None = None  # None if it is for another machine, or was not read
    layers: tuple[_Blob, ...] = ()
    digests: tuple[str, ...] = ()  # of its manifest and the indexes above
    missing: _MissingError | None = None

    @property
    def env(self) -> dict[str, str]:
        process = self.config and self.config.config
        entries = (process.env if process else None) or []
        if bad := [entry for entry in entries if "\0" in entry or entry.find("=") < 1]:
            raise PolicyError(f"the image's variable {bad[0][:80]!r} is not NAME=VALUE")
        return dict(entry.split("=", 1) for entry in entries)

    @property
    def cwd(self) -> str | None:
        process = self.config and self.config.config
        if not (process and process.working_dir):
            return None
        if "\0" in process.working_dir:
            raise PolicyError("the image's working directory has a NUL character")
        return os.path.normpath("/" + process.working_dir.lstrip("/"))


class Layout:
    def __init__(self, folder: Folder, label: str) -> None:
        self._folder, self._label = folder, label
        self._is_oci = self._has("oci-layout")
        self._is_skopeos = self._starts("version", rb"Directory Transport Version")
        self._is_dockers = self._starts("manifest.json", rb'(?s)\s*\[\s*\{.*"(Config|Layers)"')
        self._seen = 0

    def holds_images(self) -> bool:
        """If not, the folder is a root file system itself."""
        return self._is_oci or self._is_skopeos or self._is_dockers

    def choose(self, tag: str | None) -> Candidate:
        found = list(self._saved(tag)) if self._is_dockers else []
        if self._is_skopeos:
            content = self._read(_Blob("manifest.json"))
            manifest = self._decode("manifest.json", content, _Manifest)
            found += self._below(manifest, tag, [], (digest_of(content),))
        # Newer Dockers write both, and only the index has every architecture.
        if self._is_oci and not any(each.config for each in found):
            found += self._below(self._load(_Blob("index.json"), _Manifest), tag, [], ())
        tagged = [each for each in found if _has_tag(each.tags, tag)]
        usable = [each for each in tagged if each.config]
        tags = ", ".join(sorted({tag for each in found for tag in each.tags})[:20]) or "none"
        if not tagged:
            wanted = f"tagged {tag}; its tags: {tags}" if tag else "at all"
            raise PolicyError(f"{self._label} has no image {wanted}")
        if not usable:
            for error in filter(None, (each.missing for each in tagged)):
                raise error
            others = ", ".join(sorted({str(each.platform) for each in tagged}))
            raise PolicyError(f"{self._label} is for {others}, not for this {os.uname().machine}")
        # The lowest variant runs on every such processor.
        first = min(usable, key=lambda each: each.platform.variant or "")
        for other in (each for each in tagged if each.config or each.missing):
            a_variant = other.tags == first.tags and other.platform != first.platform
            if not a_variant and other.config != first.config:
                raise PolicyError(f"{self._label} has several images; pick with --tag: {tags}")
        return first

    def unpack(self, image: Candidate, writer: Writer) -> None:
        assert image.config and image.config.rootfs
        digests = image.config.rootfs.diff_ids or []
        if len(digests) != len(image.layers):
            counts = f"{len(image.layers)} layers, but digests for {len(digests)}"
            raise PolicyError(f"{self._label} has {counts}")
        if len(digests) > _MOST_LAYERS:
            raise PolicyError(f"{self._label} has over {_MOST_LAYERS} layers")
        for number, (blob, digest) in enumerate(zip(image.layers, digests, strict=True), 1):
            writer.progress.begin(f"unpacking layer {number} of {len(digests)}")
            writer.next_layer()
            with self._open(blob) as file:
                writer.limits.check(os.fstat(file.fileno()).st_size)
                self._check(blob, file)
                archive.unpack(file, f"{self._label}: layer {number}", writer, digest)

    def _saved(self, tag: str | None) -> Iterator[Candidate]:
        for saved in self._load(_Blob("manifest.json"), list[_Saved])[:_MOST_MANIFESTS]:
            if not _has_tag(tags := saved.repo_tags or [], tag):
                yield Candidate(tags, _Platform())
                continue
            # Its name is its digest. A layer's need not be: the configuration has those.
            named = re.search(r"([0-9a-f]{64})(\.json)?\Z", saved.config)
            config = self._load(_Blob(saved.config, named and f"sha256:{named[1]}"), _Config)
            layers = tuple(map(_Blob, saved.layers or ()))
            yield _candidate(tags, config, config, layers, ())

    def _below(
        self,
        manifest: _Manifest,
        wanted: str | None,
        tags: list[str],
        digests: tuple[str, ...],
        platform: _Platform | None = None,
    ) -> Iterator[Candidate]:
        """Only what may have the `wanted` tag is read."""
        if manifest.config:
            if (manifest.config.media_type or "") not in _CONFIG_TYPES or not _has_tag(
                tags, wanted
            ):
                return
            config = self._load(self._blob(manifest.config), _Config)
            layers = tuple(map(self._blob, manifest.layers or ()))
            yield _candidate(tags, platform or config, config, layers, digests)
        elif manifest.manifests is None and digests:
            raise PolicyError(f"{self._label} has a manifest in an old or unknown format")
        for entry in manifest.manifests or ():
            if (entry.media_type or "") in _MANIFEST_TYPES:
                yield from self._of_entry(entry, wanted, tags, digests)

    def _of_entry(
        self, entry: _Descriptor, wanted: str | None, tags: list[str], digests: tuple[str, ...]
    ) -> Iterator[Candidate]:
        self._seen += 1
        if self._seen > _MOST_MANIFESTS or len(digests) > 8:
            raise PolicyError(f"{self._label} has too many manifests")
        tags = tags or [value for key, value in (entry.annotations or {}).items() if key in _TAGS]
        unread = Candidate(tags, entry.platform or _Platform())
        is_foreign = entry.platform and not entry.platform.runs_here()
        if is_foreign or (tags and not _has_tag(tags, wanted)):
            yield unread
            return
        try:
            inner = self._load(self._blob(entry, ".manifest.json"), _Manifest)
            yield from self._below(inner, wanted, tags, (*digests, entry.digest), entry.platform)
        except _MissingError as error:
            yield unread._replace(missing=error)

    def _blob(self, descriptor: _Descriptor, skopeos_ending: str = "") -> _Blob:
        if not re.match(_DIGEST, descriptor.digest):
            digest = ascii(descriptor.digest[:80])
            raise PolicyError(f"{self._label}: the digest {digest} is malformed or not SHA-2")
        algorithm, _, value = descriptor.digest.partition(":")
        path = value + skopeos_ending if self._is_skopeos else f"blobs/{algorithm}/{value}"
        return _Blob(path, descriptor.digest, descriptor.size)

    def _has(self, path: str) -> bool:
        return self._folder.stat(path) is not None

    def _starts(self, path: str, pattern: bytes) -> bool:
        try:
            return bool(re.match(pattern, self._folder.read(path, 65536)))
        except OSError:
            return False

    def _open(self, blob: _Blob) -> BinaryIO:
        """`docker save` links layers that repeat."""
        try:
            return self._folder.open(resolve(self._folder, blob.path).real)
        except (OSError, ValueError) as error:
            kind = _MissingError if isinstance(error, FileNotFoundError) else PolicyError
            raise kind(f"{self._where(blob)}: {getattr(error, 'strerror', error)}") from None

    def _where(self, blob: _Blob) -> str:
        return f"{self._label}: {blob.path[:200]}"

    def _check(self, blob: _Blob, file: BinaryIO) -> None:
        """This reads all of it, so its size has to be within bounds already."""
        if blob.digest:
            algorithm, _, value = blob.digest.partition(":")
            found = hashlib.file_digest(file, algorithm).hexdigest()  # type: ignore[call-overload]
            if found != value or blob.size not in (None, file.seek(0, io.SEEK_END)):
                raise PolicyError(f"{self._where(blob)} does not match its digest or size")
            file.seek(0)

    def _read(self, blob: _Blob) -> bytes:
        with self._open(blob) as file:
            content = file.read(_LARGEST + 1)
        if len(content) > _LARGEST:
            raise PolicyError(f"{self._where(blob)} is too large for a manifest")
        self._check(blob, io.BytesIO(content))  # the very bytes that are used
        return content

    def _load(self, blob: _Blob, kind: type[_T]) -> _T:
        return self._decode(blob.path, self._read(blob), kind)

    def _decode(self, path: str, content: bytes, kind: type[_T]) -> _T:
        try:
            return msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PolicyError(f"{self._label}: {path[:200]} is malformed: {error}") from None


def _candidate(
    tags: list[str],
    claimed: _Platform,
    config: _Config,
    layers: tuple[_Blob, ...],
    digests: tuple[str, ...],
) -> Candidate:
    platform = _Platform(config.os, config.architecture, claimed.variant)
    usable = platform.runs_here() and config.rootfs is not None
    return Candidate(tags, platform, config if usable else None, layers, digests)


def _has_tag(tags: list[str], tag: str | None) -> bool:
    """`app:1` and `1` both match `host/team/app:1`."""
    return tag is None or any(f"/{each}".endswith((f"/{tag}", f":{tag}")) for each in tags)
