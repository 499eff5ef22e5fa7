"""`--toolchains`: showing what the caller's PATH leads to, found without running anything."""

from nsbox.plan.toolchains.showing import Toolchains

__all__ = ["Toolchains"]
