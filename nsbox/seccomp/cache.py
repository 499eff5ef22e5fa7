"""Compiled filters in the state folder, which spare each `nsbox exec` the loading of libseccomp.

No sandbox can see that folder. An entry that is damaged, or cannot be written, is simply not used.
"""

from __future__ import annotations

import marshal
import os
from contextlib import suppress
from functools import lru_cache

import msgspec

from nsbox import __version__, folders, state
from nsbox.digest import sha256
from nsbox.errors import SetupError
from nsbox.linux.calls import MACHINE
from nsbox.linux.paths import read_regular
from nsbox.seccomp import compiler, names
from nsbox.seccomp.compiler import Chain

_KEPT = 200
_LARGEST = 1 << 20


@lru_cache(maxsize=64)
def compiled(chain: Chain) -> tuple[bytes, bytes]:
    """The program, and the refusals for the supervisor."""
    code = [os.stat(module.__file__ or "").st_mtime_ns for module in (compiler, names)]
    key = sha256(msgspec.json.encode([__version__, MACHINE, code, chain])).hexdigest()
    folder = None
    with suppress(OSError, SetupError):
        if any(map(os.path.isdir, folders.state()[:1])):  # with --no-audit there may be none
            folder = os.path.realpath(state.folder("filters"))
            stored = read_regular(os.fsencode(f"{folder}/{key}"), _LARGEST)
            if stored[:32] == sha256(key.encode() + stored[32:]).digest():
                program, refusals = marshal.loads(stored[32:])
                return program, refusals
    made = compiler.compile_chain(chain), compiler.refusals(chain)
    with suppress(OSError):
        if folder:
            for name in os.listdir(folder)[_KEPT:]:
                os.unlink(f"{folder}/{name}")
            content = marshal.dumps(made)
            state.write(f"{folder}/{key}", sha256(key.encode() + content).digest() + content)
    return made
