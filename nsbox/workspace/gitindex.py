"""What a git index says, apart from the file times that `git status` keeps refreshing."""

from __future__ import annotations

import hashlib
import os

PATH = ".git/index"
_LARGEST = 1 << 28
_HEAD = 62  # of an entry: 40 bytes of stat data, a SHA-1 and the flags
_EXTENDED = 0x40


def digest(fd: int) -> str | None:
    """None unless it is the usual kind: version 2 or 3, SHA-1, and not split."""
    data = os.pread(fd, min(os.fstat(fd).st_size, _LARGEST), 0)
    if data[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3"):
        return None
    if hashlib.sha1(data[:-20], usedforsecurity=False).digest() != data[-20:]:
        return None
    total, at = hashlib.sha256(), 12
    for _ in range(int.from_bytes(data[8:12])):
        if at + _HEAD >= len(data):
            return None
        end = data.find(b"\0", at + _HEAD + (2 if data[at + _HEAD - 2] & _EXTENDED else 0))
        if end < 0:
            return None
        total.update(data[at + 24 : at + 28] + data[at + 40 : end + 1])  # mode; id, flags, name
        at += (end - at + 8) & ~7
    return None if data[at : at + 4] == b"link" else total.hexdigest()
