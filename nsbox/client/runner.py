"""One run in a fresh sandbox from start to finish, as the library and the command line both do it.

`steps` does no waiting for the command: it yields the connection and is sent the outcome. So one
sequence serves a blocking call, asyncio, and many runs in one thread.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from nsbox.audit import quarantine
from nsbox.client import result_builder, warm_pool
from nsbox.client.connection import Connection
from nsbox.client.run_config import RunConfig, new_id
from nsbox.errors import OverlayError, SetupError, trying_to
from nsbox.plan import Prepared, binds
from nsbox.result import Result
from nsbox.system import interrupts, notices, state
from nsbox.system.linux import clock

if TYPE_CHECKING:
    from nsbox.protocol import messages
    from nsbox.workspace.live import Live
    from nsbox.workspace.live_git.outside import Outside
    from nsbox.workspace.transaction import Transaction


class Line(Protocol):
    """What a front needs of a `Connection`."""

    def fileno(self) -> int: ...

    def receive(self) -> tuple[str, Any, list[int]]: ...

    def signal(self, number: int, reach: str) -> None: ...


class StdioHandler:
    """The caller's side of a command. This one captures; the command line's relays."""

    captures = True

    def __init__(self, input: bytes = b"") -> None:
        self._input = input

    def stdio(self) -> messages.Stdio:
        return {"streams": ["buffer"] * 3, "input": self._input, "terminal": None}

    def attend(self, connection: Line) -> messages.Outcome:
        while (message := connection.receive())[0] != "result":
            pass
        outcome: messages.Outcome = message[1]
        return outcome

    def streamed(self) -> dict[str, bytes]:
        """The start of each relayed stream, by name, and under "last" the end of stderr."""
        return {}

    def ask(self, question: str) -> bool | None:
        """The answer of the person at the terminal, or None if there is none."""
        return None

    def say(self, message: str) -> None:
        """Tell the user something at once. It is in the result too, if it still matters then."""

    def warn(self, message: str) -> None:
        """The same for what a program has to hear before its command starts."""
        notices.warn(message)


class Finished(NamedTuple):
    result: Result[bytes]
    alert: str | None
    fallback: str | None


Steps = Generator[Connection, "messages.Outcome", Finished]


def execute(blueprint: RunConfig, argv: list[bytes], front: StdioHandler) -> Finished:
    return drive(steps(blueprint, argv, front), front)


@interrupts.deferred
def drive(run: Steps, front: StdioHandler) -> Finished:
    try:
        connection = next(run)
        while True:
            try:
                outcome = front.attend(connection)
            except BaseException as error:
                connection = run.throw(error)
            else:
                connection = run.send(outcome)
    except StopIteration as done:
        finished: Finished = done.value
        return finished


def steps(
    blueprint: RunConfig,
    argv: list[bytes],
    front: StdioHandler,
    own: Mapping[str, Any] | None = None,
    shelf: warm_pool.Shelf | None = None,
) -> Steps:
    """`own` are this command's settings, and `shelf` has a pool's prepared sandboxes."""
    with trying_to("run the sandbox"):
        return (yield from _Run(blueprint, argv, front, own or {}, shelf).steps())


def plan_with_workspace(
    blueprint: RunConfig, front: StdioHandler, stack: ExitStack
) -> tuple[Prepared, Transaction | None, Live | None]:
    """Finishes what earlier runs left to do in the workspace first, as that can change the plan."""
    files, news, transaction = blueprint.policy.filesystem, [], None
    with blueprint.auditing_planted_links():
        workspace = binds.workspace_of(files)
    staged = workspace is not None and files.workspace_mode in binds.STAGED
    if workspace and (staged or _has_any("changes", besides="locks")):
        from nsbox.workspace.pending import Pending

        with trying_to(f"look for earlier stages of {workspace.real}"):
            work = stack.enter_context(closing(Pending(front.say)))
            news = work.catch_up(workspace.real)
    live = outside = None
    if workspace:
        news += _catch_up_with_git(workspace.real)
        live, outside = _with_git(blueprint, workspace.real, front, stack)
    prepared = blueprint.prepare(live.place if live else outside.place if outside else None)
    if prepared.hold:
        stack.enter_context(prepared.hold)
    if live:
        live.timeline.guard(prepared.plan)
    prepared.warnings[:0] = news
    for warning in prepared.warnings:
        front.say(warning)
    if workspace and staged:
        from nsbox.workspace.transaction import Transaction

        user = blueprint.supervisor().facts()["sandbox_user"]
        with trying_to(f"stage {workspace.real}"):
            transaction = Transaction(work, workspace.real, files, user, outside)
    return prepared, transaction, live


def _has_any(folder: str, besides: str = "") -> bool:
    """Whether that part of the state folder holds work, for which much would be imported."""
    path = state.path_of(folder)
    return os.path.isdir(path) and any(name != besides for name in os.listdir(path))


def _catch_up_with_git(workspace: str) -> list[str]:
    if not _has_any("git/runs"):
        return []
    from nsbox.workspace.live_git import recovery

    with trying_to(f"finish the work of a killed run on the git repositories in {workspace}"):
        return recovery.catch_up(workspace)


def _with_git(
    blueprint: RunConfig, workspace: str, front: StdioHandler, stack: ExitStack
) -> tuple[Live | None, Outside | None]:
    """What gives the sandbox its git folders, if the workspace's own mount does not."""
    policy, mode = blueprint.policy, blueprint.policy.filesystem.workspace_mode
    if mode == "direct" or not (mode == "live" or os.path.isfile(f"{workspace}/.git")):
        return None, None
    user = blueprint.supervisor().facts()["sandbox_user"]
    if mode == "live":
        from nsbox.workspace.live import Live

        return stack.enter_context(closing(Live(workspace, policy, front.say, user))), None
    from nsbox.workspace.live_git.outside import Outside

    return None, stack.enter_context(closing(Outside(policy, user)))


class _Cleanup(ExitStack):
    """Does nothing in a fork, which may unwind a copy of a run that its parent goes on with."""

    def __init__(self) -> None:
        super().__init__()
        self._owner = os.getpid()

    def __exit__(self, *error: Any) -> None:
        if self._owner == os.getpid():
            super().__exit__(*error)


class _Run:
    def __init__(
        self,
        blueprint: RunConfig,
        argv: list[bytes],
        front: StdioHandler,
        own: Mapping[str, Any],
        shelf: warm_pool.Shelf | None,
    ) -> None:
        self._blueprint, self._argv, self._front = blueprint, argv, front
        self._own, self._shelf = own, shelf
        self._id, self._owner = "", os.getpid()

    def steps(self) -> Steps:
        blueprint, front = self._blueprint, self._front
        supervisor, began = blueprint.supervisor(), clock.of_files()
        blueprint.authorize(front.ask)
        with _Cleanup() as stack:
            transaction = live = None
            if known := (self._shelf or warm_pool.recent).unchanged(blueprint):
                prepared, request = known
                if prepared.hold:
                    stack.enter_context(prepared.hold)
            else:
                prepared, transaction, live = plan_with_workspace(blueprint, front, stack)
                request = blueprint.request(prepared)
            for warning in prepared.urgent:
                front.warn(warning)
            order = blueprint.order(prepared, self._argv, front.stdio(), self._own)
            shelf = self._shelf or (warm_pool.recent if prepared.plan["shares_nothing"] else None)
            stock = shelf.stock(supervisor, prepared, request) if shelf and front.captures else None
            interrupts.check()
            outcome = (yield from self._use_prepared(stock, order)) if stock else None
            if outcome is None:
                try:
                    outcome = yield from self._launch(request, order, transaction, live)
                except OverlayError:
                    assert transaction
                    transaction.overlay = False
                    outcome = yield from self._launch(request, order, transaction, live)
            if stock:
                stock.blueprint = blueprint
                stock.fill()
            violation = outcome["ended_by"] == "violation"
            settled = transaction.settle(violation) if transaction else None
            settled = live.finish(violation) if live else settled
        if transaction:
            prepared.enforced["workspace"] = "overlay" if transaction.overlay else "copy"
        if prepared.workspace:
            from nsbox.workspace import virtualenvs

            changes = settled.changes if settled else []
            outcome["warnings"] += virtualenvs.warnings(blueprint.policy, changes, began)
        streamed = front.streamed()
        stderr_tail = streamed.pop("last", b"")
        if outcome["alert"] and streamed:
            try:
                quarantine.add_evidence(state.path_of("quarantine"), self._id, streamed)
            except (OSError, SetupError) as error:
                outcome["warnings"].append(f"cannot quarantine the run's output: {error}")
        linked, head = settled.through_links if settled else (), outcome["chain_head"]
        more = blueprint.link_violations(self._id, linked, head, outcome["warnings"])
        result = result_builder.judge(
            self._id, self._argv, prepared, outcome, settled, more, stderr_tail
        )
        return Finished(result, outcome["alert"], outcome["fallback"])

    def _use_prepared(
        self, stock: warm_pool.Stock, order: messages.Order
    ) -> Generator[Connection, messages.Outcome, messages.Outcome | None]:
        """None if there was none to be had after all."""
        if (taken := stock.take()) is None:
            return None
        self._id, connection = taken
        connection.on_event = self._blueprint.on_event
        try:
            with connection:
                if not connection.send(("order", order)):
                    return None
                if self._shelf and self._shelf.eager:
                    stock.fill()
                return (yield connection)
        except SetupError:
            if connection.may_have_run:
                raise
        return None

    def _launch(
        self,
        request: messages.Request,
        order: messages.Order,
        transaction: Transaction | None,
        live: Live | None,
    ) -> Generator[Connection, messages.Outcome, messages.Outcome]:
        blueprint, connection = self._blueprint, None
        self._id = new_id()
        if live:
            live.start(self._id, order["about"])
        try:
            stage = transaction.begin(self._id) if transaction else None
            interrupts.check()
            plan: messages.Plan = {**request["plan"], "id": self._id, "stage": stage}
            parent = blueprint.policy.resources.cgroup_parent
            connection = Connection.to_new({**request, "plan": plan, "order": order}, parent)
            connection.on_event = blueprint.on_event
            with connection:
                return (yield connection)
        except BaseException as error:
            if transaction and self._owner == os.getpid():
                ran = connection and (connection.may_have_run or not isinstance(error, SetupError))
                transaction.abort(started=bool(ran))
            raise
