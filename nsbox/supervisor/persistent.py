"""A sandbox for many commands.

A request is a tuple: the name of a method after `on_`, and arguments. Each but "discard" comes with
a channel of its own for the answer, which is that of a command, or else "done", "held" or "error".
"""

from __future__ import annotations

import itertools
import os
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from nsbox.errors import SetupError
from nsbox.protocol.channel import Channel, close_all
from nsbox.supervisor import survivors
from nsbox.supervisor.command import Command
from nsbox.supervisor.outbox import Outbox
from nsbox.supervisor.sandbox import SETUP_DEADLINE, UNMOUNT_DEADLINE, Box, explain
from nsbox.supervisor.setup_errors import step
from nsbox.supervisor.streams import CAPTURING, drop_input

if TYPE_CHECKING:
    from nsbox.protocol import messages
    from nsbox.protocol.spool import Spool

_BUSY = 1.0  # while commands come this often, the next one's process is made ahead
_REMOVAL_RETRY, _REMOVAL_TRIES = 0.05, 20


class Lasting(Box):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers = itertools.count(1)
        self._spare: Command | None = None
        self._orders, self._last_order = 0, 0.0
        self._asking: list[Channel] = []  # those who wait for init to mount or unmount
        self._awaiting: list[Channel] = []
        self._discarding: set[int] = set()
        self._violation: dict[str, Any] | None = None

    def _begin(self) -> None:
        self.witness.created({"lasting": True})

    def _on_ready(self) -> None:
        with step("set up the cgroup"):
            for member in self.cgroup.members:
                member.subdivide()
        self.witness.standing = len(self.witness.warnings)
        self.outbox.send(("ready", {"fallback": self.limits.fallback_warning()}))
        if lifetime := self._request["expires"]:
            self.scope.after("expire", lifetime, lambda: self._close("lifetime"))

    def _on_request(self, message: tuple[Any, ...], fds: list[int]) -> None:
        if message[0] == "discard":
            self.discard(fds)
        else:
            getattr(self, f"on_{message[0]}")(Channel(fds[0]), *message[1:])

    # Commands

    def on_order(self, channel: Channel, order: messages.Order) -> None:
        stdio, outbox = order["stdio"], Outbox(self.loop, channel)
        self._orders += 1
        # Once the caller has a command's streams, it could not be tried again in another process.
        usual = not order["task"] and stdio["streams"] == CAPTURING["streams"]
        spare, self._spare = (self._spare, None) if usual else (None, self._spare)
        if not (command := spare or self._prepare_for(order, outbox)):
            return
        command.accept(order, outbox)
        command.listen(channel)
        command.start()
        if usual:
            if (now := time.monotonic()) < self._last_order + _BUSY:
                self.scope.after("spare", 0, self._make_spare)
            self._last_order = now

    def _prepare_for(self, order: messages.Order, outbox: Outbox) -> Command | None:
        try:
            return self._prepare(order["stdio"], order["task"])
        except (OSError, SetupError) as error:
            drop_input(order)
            outbox.send(("error", (explain(error), False)))
            outbox.close(then=lambda: None)
            return None

    def _prepare(self, stdio: messages.Stdio, task: messages.Task | None) -> Command:
        number = next(self._numbers)
        command = self.commands[number] = Command(self, number, self.cgroup.child(f"c{number}"))
        try:
            self.limits.repeat_in(command.cgroup)
            command.prepare(stdio, task)
        except BaseException:
            self._forget(command)
            raise
        return command

    def _make_spare(self) -> None:
        try:
            self._spare = self._spare or self._prepare(CAPTURING, None)
        except (OSError, SetupError):  # the next order will meet that, and report it
            return
        self.scope.after("spare", _BUSY, self._drop_spare)

    def _drop_spare(self) -> None:
        self.scope.cancel("spare")
        if self._spare:
            self._spare.dismiss()
            self._spare = None

    def on_lost(self, command: Command, why: str) -> None:
        self._spare = None if command is self._spare else self._spare
        order, outbox, channel = command.order, command.outbox, command.channel
        self._forget(command)
        if order and outbox and channel:
            if not command.was_spare:  # which another command may have killed
                drop_input(order)
                outbox.send(("error", (why, False)))
                outbox.close(then=lambda: None)
            elif again := self._prepare_for(order, outbox):
                again.accept(order, outbox)
                again.listen(channel)
                again.start()

    def on_outcome(self, command: Command) -> None:
        if command.was_killed:  # so "ended" has to mean that its whole tree has
            command.scope.after("kill", survivors.PATIENCE, self.give_up)
            command.when_gone(partial(self._answer_for, command))
        else:
            self._answer_for(command)

    def _answer_for(self, command: Command) -> None:
        command.scope.cancel("kill")
        if (rest := command.not_before - time.monotonic()) > 0:
            command.scope.after("pad", rest, partial(self._answer_for, command))
            return
        assert command.outcome
        command.record_end()
        idle = command.is_gone() and self._is_idle(apart_from=command)
        command.outcome["idle_after"] = self._orders if idle else None
        self._send(command, ("result", {**command.outcome, **command.streams.take_output()}))
        self.discard(command.streams.release())
        command.when_gone(partial(self._forget, command))

    def _send(self, command: Command, answer: tuple[str, Any]) -> None:
        if command.order:
            drop_input(command.order)
        if outbox := command.hang_up():
            outbox.send(answer)
            outbox.close(then=lambda: None)

    def _forget(self, command: Command, tries: int = _REMOVAL_TRIES) -> None:
        self.commands.pop(command.number, None)
        command.close()
        if self._awaiting:  # not at once, as a lost command may be about to get another try
            self.scope.after("idle", 0, self._tell_of_idleness)
        if not command.cgroup.remove() and tries:  # or else it goes with the sandbox's
            again = partial(self._forget, command, tries - 1)
            self.scope.after(f"remove {command.number}", _REMOVAL_RETRY, again)

    def _is_idle(self, apart_from: Command | None = None) -> bool:
        return not any(
            each.may_have_run for each in self.commands.values() if each is not apart_from
        )

    def on_await_idleness(self, channel: Channel) -> None:
        self._awaiting.append(channel)
        self._tell_of_idleness()

    def _tell_of_idleness(self) -> None:
        while self._awaiting and self._is_idle():
            self._reply(self._awaiting.pop(), ("done", self._orders))

    def discard(self, pipes: list[int]) -> None:
        """Keep reading what a background process writes, or it would die of SIGPIPE."""
        for fd in pipes:
            os.set_blocking(fd, False)
            self._discarding.add(fd)
            self.scope.watch(fd, partial(self._read_away, fd))

    def _read_away(self, fd: int) -> None:
        try:
            if os.read(fd, 1 << 16):
                return
        except BlockingIOError:
            return
        self.scope.unwatch(fd)
        self._discarding.remove(fd)
        os.close(fd)

    # The workspace and the network

    def on_unmount(self, channel: Channel, kill: bool) -> None:
        self._drop_spare()
        self._asking.append(channel)
        self.tell_init(("unmount", 0, kill))
        self.scope.after("asking", UNMOUNT_DEADLINE, self.give_up)

    def on_mount(self, channel: Channel, stage: messages.Stage) -> None:
        self._asking.append(channel)
        self.plan["stage"] = stage
        bind = next(op for op in self.plan["root"] if op[0] == "bind" and op[4] == "stage")
        self.scope.after("asking", SETUP_DEADLINE, self._on_slow_setup)
        self._opening.start([bind], stage, partial(self.tell_init, ("mount", 0, stage)), True)

    def _on_report(self, kind: str, fields: list[str]) -> None:
        self.scope.cancel("asking")
        self._reply(self._asking.pop(0), ("held" if kind == "held" else "done", fields))

    def on_allow(self, channel: Channel, hosts: list[str]) -> None:
        self._asking.append(channel)
        self.witness.record("APPROVAL", what="network", hosts=hosts, granted=True)
        if self.link:
            self.link.allow(hosts)
        self._reply(self._asking.pop(), ("done", []))

    # The end

    def _on_hang_up(self) -> None:
        self._close(None)

    def _on_escape(self, violation: dict[str, Any], count: int) -> None:
        orders = [each.order for each in self.commands.values() if each.order]
        culprit = (c.order for c in self.commands.values() if violation in c.findings.listed)
        order = next(culprit, None) or (orders[-1] if orders else None)
        self._violation = violation
        self.kill_init()
        self.witness.escape(violation, count, order["argv"] if order else [])
        self._close("violation")

    def _close(self, cause: str | None) -> None:
        for command in self.commands.values():
            if command.outbox and command.may_have_run:
                if self._violation and self._violation not in command.findings.listed:
                    command.findings.listed.append(self._violation)
                command.ended_by = cause or command.ended_by
                command.cut_short()
        self.settle("closed", cause)

    def _conclude(self, kind: str, content: Any) -> None:
        outputs: dict[Command, dict[str, Spool]] = {}
        why = "the sandbox has been closed" if kind == "closed" else content[0]
        for command in self.commands.values():
            if command.outbox and command.outcome:
                command.record_end()
                if not (self._has_given_up and command.was_killed):  # its tree may live on
                    outputs[command] = command.streams.take_output()
        # Before the answers, as a caller frees the output that it reads.
        last = next(reversed(outputs.values()), {})
        self.witness.destroyed(last, **({} if kind == "closed" else {"error": why}))
        for command in self.commands.values():
            if command.outcome and command in outputs:
                self._send(command, ("result", {**command.outcome, **outputs[command]}))
            self._send(command, ("error", (why, command.may_have_run)))
        for channel in *self._asking, *self._awaiting, *self._unheard():
            self._reply(channel, ("error", (why, False)))
        close_all(list(self._discarding))
        if kind == "closed":
            content = {"cause": content, "violation": self._violation, "alert": self.witness.alert}
            content |= {"warnings": self.witness.warnings, "chain_head": self.witness.chain.head}
        self.outbox.send((kind, content))

    def _unheard(self) -> list[Channel]:
        """The channels of the requests that came too late."""
        found = []
        with suppress(EOFError, OSError):
            while self._caller.readable(0):
                message, fds = self._caller.receive_spooled()
                found += [] if message[0] == "discard" else [Channel(fds.pop())]
                close_all(fds)
        return found

    def _reply(self, channel: Channel, answer: object) -> None:
        outbox = Outbox(self.loop, channel)
        outbox.send(answer)
        outbox.close(then=lambda: None)
