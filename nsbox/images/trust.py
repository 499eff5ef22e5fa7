"""Signatures, made and checked by `ssh-keygen -Y`. What is signed is image.json."""

from __future__ import annotations

import hashlib
import os
import pwd
import subprocess
import tempfile
import time
from functools import lru_cache

from nsbox.errors import PolicyError, SetupError
from nsbox.images import programs
from nsbox.images.store import Image
from nsbox.policy import documents
from nsbox.system import state
from nsbox.system.programs import find as system_program

NAMESPACE = "nsbox-image"  # so that no signature made for git or a file counts
NO_SIGNERS = "signed images are required, but images.allowed_signers is not set"
_RECHECK = 60  # seconds, since a signer can expire with no file changing


def _keygen(*arguments: str, message: bytes | None = b"") -> subprocess.CompletedProcess[bytes]:
    # It is started for a mere run, so it has to be the system's.
    command = [programs.find("ssh-keygen", system_program), "-Y", *arguments]
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # its failure would look like a bad signature
        why = f"user {os.getuid()} has no account, and ssh-keygen does not run without one"
        raise SetupError(f"cannot make or check signatures: {why}") from None
    return subprocess.run(command, input=message, capture_output=True, check=False)


def sign(image: Image, key: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        # From a file, which leaves the terminal free for a passphrase.
        state.write(path := f"{folder}/image.json", image.document)
        done = _keygen("sign", "-f", os.path.abspath(key), "-n", NAMESPACE, path, message=None)
        if done.returncode:
            raise PolicyError(f"cannot sign with {key}: {programs.complaint(done.stderr)}")
        return attach(image, f"{path}.sig")


def attach(image: Image, path: str) -> bytes:
    """Keep a signature, by whomever, if it is one of this image."""
    signature = documents.read(path)
    with tempfile.NamedTemporaryFile() as copy:  # the original may be a pipe
        copy.write(signature)
        copy.flush()
        done = _keygen("check-novalidate", "-n", NAMESPACE, "-s", copy.name, message=image.document)
    if done.returncode:
        raise PolicyError(f"{path} is not a signature of {image.label}")
    state.make_private(folder := f"{image.folder}/signatures")
    state.write(f"{folder}/{hashlib.sha256(signature).hexdigest()}.sig", signature)
    return signature


def signatures(folder: str) -> list[str]:
    """Those of the image in this folder of the store."""
    top = f"{folder}/signatures"
    names = sorted(os.listdir(top)) if os.path.isdir(top) else []
    return [f"{top}/{name}" for name in names if name.endswith(".sig")]


def signers(image: Image, allowed_signers: str) -> list[str]:
    """The allowed signers who have signed it."""
    try:
        allowed = documents.read(allowed_signers)
    except PolicyError as error:
        raise PolicyError(f"allowed signers {error}") from None
    period = int(time.time() // _RECHECK)
    paths = signatures(image.folder)
    return sorted({who for path in paths for who in _check(image.document, path, allowed, period)})


@lru_cache(maxsize=64)
def _check(document: bytes, signature: str, allowed: bytes, period: int) -> list[str]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(allowed)
        file.flush()
        common = "-f", file.name, "-s", signature
        claimed = os.fsdecode(_keygen("find-principals", *common).stdout).splitlines()
        verify = "verify", *common, "-n", NAMESPACE, "-I"
        return [who for who in claimed if not _keygen(*verify, who, message=document).returncode]


def why_untrusted(image: Image, allowed_signers: str) -> str:
    if signatures(image.folder):
        return f"no signer in {allowed_signers} has signed {image.label}"
    return f"{image.label} is not signed; see `nsbox image sign`"
