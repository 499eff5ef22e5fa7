"""Keeping the limits of the caller's shell from deciding how a command fares."""

from __future__ import annotations

import resource

UNLIMITED = 2**62
_COUNT = 16  # Python has no name for some
# What Linux starts with. Every other soft limit is raised to the hard one.
_SOFT = {
    resource.RLIMIT_STACK: 8 << 20,
    resource.RLIMIT_CORE: 0,
    resource.RLIMIT_NICE: 0,
    resource.RLIMIT_RTPRIO: 0,
}


def hard(kind: int) -> int:
    limit = resource.getrlimit(kind)[1]
    return UNLIMITED if limit == resource.RLIM_INFINITY else limit


def for_kernel(limit: int) -> int:
    return resource.RLIM_INFINITY if limit == UNLIMITED else limit


def reset_soft() -> None:
    """In the supervisor, from which the other helpers and every command inherit theirs."""
    for kind in range(_COUNT):
        soft = min(_SOFT.get(kind, UNLIMITED), most := hard(kind))
        resource.setrlimit(kind, (for_kernel(soft), for_kernel(most)))
