"""Moulds: launchers that have built the part of a root that is the same for each sandbox.

A sandbox that shares nothing is cloned from one, and mounts only the rest. A mould is made once a
sandbox is prepared ahead, or is like one that was asked for just before.
"""

from __future__ import annotations

import marshal
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from nsbox.errors import SetupError
from nsbox.protocol.channel import MAX_FDS, Channel, close_all
from nsbox.supervisor.identity import Identity
from nsbox.supervisor.loop import Loop, Scope
from nsbox.supervisor.openers import Openers, Opening
from nsbox.system.linux.process import NAMESPACES

if TYPE_CHECKING:
    from nsbox.protocol.messages import Op, Plan

_LIFE = 5.0  # it keeps the host's mounts busy, and shows its files as they were bound
_OWN_MOUNTS = "tmpfs", "proc", "devpts"


def split(root: list[Op], view: list[Op]) -> tuple[list[Op], list[Op]]:
    """The operations for the mould, and those for each sandbox."""
    shared: list[Op] = []
    own: list[Op] = []
    tops: tuple[bytes, ...] = ()
    for op in *root, *view:
        if op[1].startswith(tops):
            own.append(op)
        elif op[0] in _OWN_MOUNTS or (op[0] == "bind" and op in view):
            shared.append(("folder", op[1]))
            own.append(op)
            tops += (op[1] + b"/",)
        else:
            shared.append(op)
    return shared, own


class Moulds:
    def __init__(self, identity: Identity, openers: Openers, clone: Callable[..., object]) -> None:
        self._identity, self._openers, self._clone = identity, openers, clone
        self._begun: dict[bytes, Opening] = {}  # whether or not they have a channel yet
        self._channels: dict[bytes, Channel] = {}
        self._asked: set[bytes] = set()

    def clone(
        self, loop: Loop, plan: Plan, shared: list[Op], flags: int, end: Channel, ahead: bool
    ) -> Channel | None:
        """Returns the channel of the mould that has taken the request, if one has."""
        ids = plan["uid"], plan["gid"]
        key = marshal.dumps((ids, plan["stamp"], shared), 2)
        with suppress(OSError, SetupError):  # the launcher is asked instead
            if mould := self._channels.get(key):
                mould.send((flags, (ids[0],) * 2, (ids[1],) * 2), [end.fileno()], False)
                return mould
            if key in self._begun:
                return None
            if ahead or key in self._asked:
                self._make(loop, key, ids, shared)  # this sandbox does not wait for it
            else:
                self._asked.add(key)
                loop.after(_LIFE, lambda: self._asked.discard(key))
        return None

    def _make(self, loop: Loop, key: bytes, ids: tuple[int, int], shared: list[Op]) -> None:
        def start(trees: list[int]) -> None:
            try:
                if len(trees) <= MAX_FDS:
                    ours, theirs = Channel.pair()
                    self._channels[key] = ours
                    with closing(theirs):
                        ours.send((ids, shared), trees)
                        self._clone(NAMESPACES["user"] | NAMESPACES["mount"], *ids, theirs)
            finally:
                close_all(trees)

        # After a failure, sandboxes are made the usual way.
        scope = Scope(loop, on_error=lambda _: opening.cancel())
        opening = self._begun[key] = Opening(loop, scope, self._openers)
        loop.after(_LIFE, lambda: self._end(key))
        scope.call(lambda: opening.start(self._identity.binds_to_open(shared), None, start))

    def _end(self, key: bytes) -> None:
        self._begun.pop(key).cancel()
        if mould := self._channels.pop(key, None):
            mould.close()
