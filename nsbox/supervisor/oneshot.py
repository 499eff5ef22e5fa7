"""A sandbox for one command, which ends with it."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from nsbox.supervisor.command import Command
from nsbox.supervisor.sandbox import Box
from nsbox.supervisor.streams import CAPTURING, drop_input

if TYPE_CHECKING:
    from nsbox.protocol import messages


class Single(Box):
    _command: Command | None = None
    _padding = False

    def abandon(self) -> None:
        if self._command:
            self._command.not_before = 0.0
        super().abandon()
        if self._padding:
            self._finish()

    def _begin(self) -> None:
        if order := self._request["order"]:
            self.witness.created(order["about"])
        elif expires := self._request["expires"]:
            self.scope.after("expire", expires, lambda: self.fail("it was not needed"))

    def _populate(self) -> None:
        order = self._request["order"]
        command = self._command = self.commands[1] = Command(self, 1, self.cgroup)
        command.prepare(order["stdio"] if order else CAPTURING, None)
        if order:
            self._accept(order)

    def _accept(self, order: messages.Order) -> None:
        assert self._command
        self._command.accept(order, self.outbox)
        # Unless there is a network to wait for, init finds the order as soon as it is ready.
        if self.is_ready or (self._init.has_job and not self.plan["network"]):
            self._command.start()

    def _on_ready(self) -> None:
        assert self._command
        self._command.start()

    def _on_request(self, message: tuple[Any, ...], fds: list[int]) -> None:
        assert self._command
        if message[0] == "order":
            self.scope.cancel("expire")
            self.witness.created(message[1]["about"], defer=True)
            self._accept(message[1])
            self.witness.publish(self.pid)
        else:
            self._command.forward(*message[1:])

    def _on_hang_up(self) -> None:
        self.fail("the run was called off")

    def _on_escape(self, violation: dict[str, Any], count: int) -> None:
        assert self._command and self._command.order
        self._command.end("violation")
        self.witness.escape(violation, count, self._command.order["argv"])

    def _on_init_lost(self) -> None:
        if self._command and self._command.ended_by and self._command.began:
            self._command.cut_short()
            self.on_outcome(self._command)
        else:
            super()._on_init_lost()

    def on_outcome(self, command: Command) -> None:
        self.settle("result", command.outcome)

    def on_lost(self, command: Command, why: str) -> None:
        command.may_have_run = False
        self.fail(why)

    def _may_answer_early(self) -> bool:
        return self.plan["shares_nothing"] and not self.plan["limits"]["pad_time"]

    def _when_clean(self) -> None:
        rest = self._command.not_before - time.monotonic() if self._command else 0
        self._padding = rest > 0
        if self._padding:
            self.scope.after("pad", rest, self._finish)
            self.scope.watch(self._caller.fileno(), self._finish)  # it was signalled
        else:
            self._finish()

    def _finish(self) -> None:
        self._padding = False
        super()._finish()

    def _conclude(self, kind: str, content: Any) -> None:
        output = self._command.streams.take_output() if self._command else {}
        if order := self._command.order if self._command else self._request["order"]:
            drop_input(order)
        if kind == "result":
            assert self._command
            self._command.record_end(defer=True)
            self.witness.destroyed(output)
            content = {**content, **output, "chain_head": self.witness.chain.head}
        else:
            self.witness.destroyed(output, error=content[0])
        self.outbox.send((kind, content))
