"""SHA-256 for short texts. hashlib loads OpenSSL, which takes as long as making a sandbox."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hashlib import sha256
else:
    try:
        sha256 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
    except ImportError:
        from hashlib import sha256

__all__ = ["sha256"]
