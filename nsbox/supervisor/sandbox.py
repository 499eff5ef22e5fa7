"""One sandbox, from the caller's request until nothing is left of it.

The caller sends a `messages.Request` and gets any number of "event". A one-shot sandbox shares
its channel with that command (see `command`), and takes ("order", order) if it was prepared ahead.
A lasting one says "ready", takes the requests of `Lasting`, and says "closed" at its end. The last
message can also be "error" or "no overlay". Unless the plan shares nothing, it is sent only when
init has exited and the cgroup is gone, or else is an error that names what could not be killed.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from nsbox.cgroups.group import Cgroup
from nsbox.errors import OverlayError, SetupError
from nsbox.launcher.steps import OVERLAY_STEP
from nsbox.protocol.channel import MAX_FDS, Channel, close_all
from nsbox.supervisor import setup_errors, survivors, templates, usage_polling
from nsbox.supervisor.audit_recorder import Witness
from nsbox.supervisor.command import KILL_DEADLINE, Command
from nsbox.supervisor.gateway import Link
from nsbox.supervisor.host import Host
from nsbox.supervisor.init_connection import InitConnection, Letter
from nsbox.supervisor.limits import Limits
from nsbox.supervisor.loop import Loop, Scope
from nsbox.supervisor.openers import Opening
from nsbox.supervisor.outbox import Outbox
from nsbox.supervisor.setup_errors import step
from nsbox.supervisor.violations import Violations
from nsbox.system.linux.descriptors import pidfd_send_signal
from nsbox.system.linux.process import NAMESPACES

if TYPE_CHECKING:
    from nsbox.protocol import messages

SETUP_DEADLINE = 60.0
UNMOUNT_DEADLINE = 300.0  # unmounting an overlay can write out all that is cached for its disk
_REMOVAL_RETRY, _REMOVAL_TRIES = 0.01, 500
_LATE_REMOVAL_RETRY = 2.0
_MEMORY_POLL = 0.02
_YIELD = 0.001


class Box:
    """What both kinds of sandbox do. The subclasses in `oneshot` and `persistent` do the rest."""

    def __init__(
        self,
        loop: Loop,
        host: Host,
        caller: Channel,
        done: Callable[[Box], None],
        request: messages.Request,
    ) -> None:
        self.loop, self.host, self.plan = loop, host, request["plan"]
        self._caller, self._done, self._request = caller, done, request
        self._isolated = bool(self.plan["namespaces"])
        self.scope = Scope(loop, self.on_error)
        self.outbox = Outbox(loop, caller)
        keep = partial(host.backlog.add, loop)
        self.witness = Witness(self.plan, request["witness"], self._tell_of, keep)
        self.cgroup = Cgroup.of_sandbox(host.layout, self.plan["id"])
        self.limits = Limits(self.plan, host.layout, self.cgroup)
        self.violations = Violations(self.plan["response"], self.witness, self._on_escape)
        self.link: Link | None = None
        self.commands: dict[int, Command] = {}  # until their last process is gone
        self.is_ready = False
        self._network_is_up = not self.plan["network"]
        self._init = InitConnection(
            loop, self.scope, self._on_init, self._on_init_lost, lambda: host.launcher_failure
        )
        self._opening = Opening(loop, self.scope, host.openers)
        self._moulded = False
        self.pid: int | None = None  # init's
        self._pidfd: int | None = None
        self.proc: int | None = None
        self._answer: tuple[str, Any] | None = None
        self._answered = self._has_given_up = False
        self._orphans: list[int] = []  # without namespaces, what outlives a killed init

    def start(self) -> None:
        self.scope.call(self._launch)

    def abandon(self) -> None:
        """The caller is gone."""
        self.fail("the caller is exiting")
        self.outbox.give_up()

    def fail(self, message: str, kind: str = "error") -> None:
        ordered = (each.number for each in self.commands.values() if each.may_have_run)
        self.settle(kind, (message, any(map(self._init.may_have_started, ordered))))

    def give_up(self, stuck: dict[int, str] | None = None) -> None:
        """End in an error, as a process has not died or init has not answered."""
        self._has_given_up = True
        self.fail(survivors.explain(stuck or self.find_stuck()))

    def find_stuck(self) -> dict[int, str]:
        return survivors.dying(survivors.below(self.pid))

    def on_error(self, error: Exception) -> None:
        self.fail(explain(error), "no overlay" if isinstance(error, OverlayError) else "error")

    def _tell_of(self, record: object) -> None:
        self.outbox.send(("event", record))

    # What the two kinds differ in

    def _begin(self) -> None:
        """While init is being cloned, and before the cgroup exists."""

    def _populate(self) -> None:
        """The cgroup exists, so commands can be prepared."""

    def _on_ready(self) -> None:
        """Commands can start."""

    def _on_request(self, message: tuple[Any, ...], fds: list[int]) -> None:
        raise NotImplementedError

    def _on_hang_up(self) -> None:
        raise NotImplementedError

    def _on_report(self, kind: str, fields: list[str]) -> None:
        raise NotImplementedError

    def _on_escape(self, violation: dict[str, Any], count: int) -> None:
        raise NotImplementedError

    def on_outcome(self, command: Command) -> None:
        """A command has ended."""
        raise NotImplementedError

    def on_lost(self, command: Command, why: str) -> None:
        """A command's process has ended without running the command."""
        raise NotImplementedError

    def _conclude(self, kind: str, content: Any) -> None:
        """Record the end, and send the last message."""
        raise NotImplementedError

    # Setting up

    def _launch(self) -> None:
        plan = self.plan
        self.scope.watch(self._caller.fileno(), self._on_caller)
        self.scope.after("setup", SETUP_DEADLINE, self._on_slow_setup)
        # A command makes the cgroup namespace itself, once it is in its cgroup.
        self._flags = sum(NAMESPACES[name] for name in plan["namespaces"] if name != "cgroup")
        self._view = self.limits.view() if plan["show_cgroup"] else []
        self._root = [*plan["root"], *self._view]  # what is left for init to build
        may_mould = plan["shares_nothing"] and not self._request["lasting"]
        self._init.open(self._clone_in_mould if may_mould else self._clone, self._clone_again)

        # The launcher is cloning meanwhile.
        self._begin()
        if plan["network"]:
            self.link = Link(self.host.gateways, plan["network"], self.scope, self.violations)
        self.host.renew_parent()
        self.limits.apply(self._isolated, self._request["lasting"])
        for warning in self.limits.warnings():
            self.violations.warn(warning)
        self._open_trees()
        self._populate()

    def _on_slow_setup(self) -> None:
        if path := self._opening.awaited:
            cause = f"{path} does not open, and is most likely on a stalled mount"
        elif self.pid is None:
            cause = "the namespaces have not been created"
        elif self.proc is not None and not self._network_is_up:
            cause = "the network gateway does not answer"
        else:
            cause = survivors.explain({})
        self.fail(f"the set-up timed out after {SETUP_DEADLINE:.0f}s: {cause}")

    def _clone(self, end: Channel) -> Channel:
        return self.host.clone(self._flags, self.plan["uid"], self.plan["gid"], end)

    def _clone_in_mould(self, end: Channel) -> Channel:
        shared, own = templates.split(self.plan["root"], self._view)
        ahead = not self._request["order"]
        if mould := self.host.moulds.clone(self.loop, self.plan, shared, self._flags, end, ahead):
            self._root, self._moulded = own, True
        return mould or self._clone(end)

    def _clone_again(self) -> None:
        self._init.open(self._clone, self._clone_again)
        if self._moulded:
            self._root, self._moulded = [*self.plan["root"], *self._view], False
            self._init.withdraw_job()
            self._open_trees()

    def _open_trees(self) -> None:
        binds = self.host.identity.binds_to_open(self._root)
        self._opening.start(binds, self.plan["stage"], self._give_job)

    def _give_job(self, trees: list[int]) -> None:
        cgroups: list[int] = []
        try:
            if self._request["lasting"]:
                with step("open the cgroup"):
                    self.cgroup.open_entries(cgroups)
        except BaseException:
            close_all([*cgroups, *trees])
            raise
        job, fds = self._job(self._root, len(cgroups), len(trees)), [*cgroups, *trees]
        more: list[Letter] = [
            (None, fds[first : first + MAX_FDS]) for first in range(MAX_FDS, len(fds), MAX_FDS)
        ]
        self._init.give_job([(job, fds[:MAX_FDS]), *more])

    def _job(self, root: list[messages.Op], cgroups: int, trees: int) -> messages.Job:
        plan, limits = self.plan, self.limits
        return {
            "isolated": self._isolated,
            "lasting": self._request["lasting"],
            "own_network": "network" in plan["namespaces"],
            # Not the rest, which can have a proxy's password.
            "network": plan["network"] and {k: plan["network"][k] for k in ("mode", "inside")},
            "uid": plan["uid"],
            "gid": plan["gid"],
            "hostname": plan["hostname"],
            "root": [*root, *plan["masks"]],
            "moulded": self._moulded,
            "hidden": plan["hidden"],
            "watched": plan["watched"],
            "counted": plan["counted"],
            "stage": plan["stage"],
            "quota": (plan["limits"]["max_total_size"], plan["limits"]["max_inodes"]),
            "command": plan["command"],
            "rlimits": limits.rlimits,
            "affinity": limits.affinity,
            "cgroups": cgroups,
            "trees": trees,
        }

    def tell_init(self, message: object, fds: list[int] | None = None) -> None:
        """Takes over `fds`."""
        self._init.send(message, fds or [])

    # Running

    def _on_caller(self) -> None:
        try:
            with step("hear the caller"):
                message, fds = self._caller.receive_spooled()
        except EOFError:
            self._on_hang_up()
        else:
            self._on_request(message, fds)

    def _on_init(self, report: list[str], fds: list[int]) -> None:
        kind, number, *fields = report
        if number != "0":
            if command := self.commands.get(int(number)):
                command.on_report(kind, fields, fds)
            else:
                close_all(fds)
        elif kind == "cloned":  # and so has its user's ids mapped
            (self._pidfd,), self.pid = fds, int(fields[0])
            self._init.on_cloned()
            self.witness.publish(self.pid)
        elif kind == "network" and self.link:
            self.link.start(fields, fds, self._on_network)
        elif kind == "ready":
            (self.proc,) = fds
            self._check_readiness()
        elif kind == "limit":
            self.end_all(fields[0])
        elif kind == "failed":
            for command in self.commands.values():
                command.may_have_run &= command.began is not None
            name, subject, code, cause = fields
            failure = OverlayError if name == OVERLAY_STEP else SetupError
            raise failure(setup_errors.explain(name, subject, int(code), cause))
        else:
            self._on_report(kind, fields)

    def _on_network(self) -> None:
        self._network_is_up = True
        self._check_readiness()

    def _check_readiness(self) -> None:
        if self.proc is not None and self._network_is_up and not self.is_ready:
            self.is_ready = True
            self.scope.cancel("setup")
            self._on_ready()

    def _on_init_lost(self) -> None:
        self.fail("the sandbox's init was killed from outside")

    def is_behind(self) -> bool:
        return self._init.has_news()

    def end_all(self, cause: str) -> None:
        for command in list(self.commands.values()):
            command.end(cause)

    def poll_memory(self) -> None:
        """Where no cgroup limits it, for as long as a command has processes."""
        size, proc = self.plan["limits"]["memory"], self.proc
        live = [command for command in self.commands.values() if command.may_have_run]
        if size and proc is not None and live and not self.cgroup.get("memory"):
            self.scope.after("memory", _MEMORY_POLL, partial(self._check_memory, proc, size, live))

    def _check_memory(self, proc: int, size: int, live: list[Command]) -> None:
        if largest := usage_polling.largest_if_over(proc, size):
            for command in [each for each in live if each.owns(proc, largest)] or live:
                command.end("memory")
        self.poll_memory()

    # Taking down

    def settle(self, kind: str, content: object) -> None:
        """Fix the answer, unless there is one, and take everything down."""
        if self._answer is not None:
            return
        self._answer = kind, content
        self.scope.close()
        for command in self.commands.values():
            command.scope.close()
        if kind == "result" and self._may_answer_early():
            self._answer_caller()
            # After a pause, as the caller has most likely been woken on this CPU.
            self.scope.after("take down", _YIELD, partial(self._take_down, kind))
        else:
            self._take_down(kind)

    def _take_down(self, kind: str) -> None:
        if self._isolated:
            self.kill_init()
        else:  # there, killing init would leave the command's children behind
            self.scope.after("kill", KILL_DEADLINE, self.kill_init)
        self._init.close()
        if self.proc is not None:
            os.close(self.proc)
        if kind == "result":  # the command's tree is gone, so this need not wait for init's exit
            self.cgroup.remove()
        if self._pidfd is None:
            self._clean_up(_REMOVAL_TRIES)
        else:
            self.scope.watch(self._pidfd, lambda: self._clean_up(_REMOVAL_TRIES))
            patience = KILL_DEADLINE * 1.5 if self._has_given_up else survivors.PATIENCE
            self.scope.after("death", patience, partial(self._on_undead_init, patience))

    def _on_undead_init(self, waited: float) -> None:
        """Init cannot exit before each process of its sandbox has."""
        assert self._answer
        stuck, succeeded = self.find_stuck(), self._answer[0] in ("result", "closed")
        if succeeded and not stuck and waited < UNMOUNT_DEADLINE:
            again = partial(self._on_undead_init, waited + survivors.PATIENCE)
            self.scope.after("death", survivors.PATIENCE, again)
            return
        self._answer_with(survivors.explain(stuck))
        self._clean_up(0)

    def _answer_with(self, cause: str) -> None:
        """Make the answer an error, so that nothing is applied which a process may yet write to."""
        assert self._answer
        kind, content = self._answer
        said, may_have_run = (None, True) if kind in ("result", "closed") else content
        causes = self.witness.alert, None if cause in (said or "") else said, cause
        self._answer = "error", ("; ".join(filter(None, causes)), may_have_run)

    def _may_answer_early(self) -> bool:
        return False

    def _clean_up(self, tries: int) -> None:
        self.scope.close()
        for command in self.commands.values():
            command.close()
        if link := self.link:
            self.link = None
            link.close(lambda: self._clean_up(tries))
        elif self._opening.is_busy:
            self._opening.wind_down(lambda: self._clean_up(tries))
        elif not self.cgroup.remove() and tries:
            self.scope.after("remove", _REMOVAL_RETRY, lambda: self._clean_up(tries - 1))
        else:
            if self._pidfd is not None:
                os.close(self._pidfd)
                self._pidfd = None
            if self.cgroup.members:
                self._leave_cgroup()
            self._when_clean()

    def _leave_cgroup(self) -> None:
        """A process holds it. If that outlasts this supervisor, the next one removes the cgroup."""
        if stuck := survivors.dying(self._orphans):
            self._answer_with(survivors.explain(stuck))
        _remove_in_the_end(self.loop, self.cgroup)

    def _when_clean(self) -> None:
        self._finish()

    def _finish(self) -> None:
        self.scope.close()
        self._answer_caller()
        self.outbox.close(then=lambda: self._done(self))

    def _answer_caller(self) -> None:
        assert self._answer
        if not self._answered:
            self._answered = True
            self._conclude(*self._answer)

    def kill_init(self) -> None:
        if self._pidfd is not None:
            if not self._isolated:
                self._orphans += survivors.below(self.pid)
            with suppress(ProcessLookupError):
                pidfd_send_signal(self._pidfd, signal.SIGKILL)


def _remove_in_the_end(loop: Loop, cgroup: Cgroup) -> None:
    if not cgroup.remove():
        loop.after(_LATE_REMOVAL_RETRY, lambda: _remove_in_the_end(loop, cgroup))


def explain(error: Exception) -> str:
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, OSError):
        return f"the supervisor failed: {error}"
    return f"the supervisor failed, which is a bug in nsbox: {error!r}"
