"""`--toolchains`: showing what the caller's PATH leads to, found without running anything."""

from nsbox.plan.toolchains.mounts import Toolchains

__all__ = ["Toolchains"]
