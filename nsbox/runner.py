"""One run from start to finish, as the library and the command line both do it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nsbox import approvals, client, folders, plan, state, verdict
from nsbox.audit import preview, quarantine
from nsbox.audit.log import Chain, Record, now
from nsbox.errors import OverlayError, PolicyError, QuarantineError, SetupError
from nsbox.plan import shares
from nsbox.policy import describe, values
from nsbox.policy.layers import Effective
from nsbox.policy.model import Policy
from nsbox.result import Result, Violation
from nsbox.text import printable

if TYPE_CHECKING:
    from nsbox import wire
    from nsbox.workspace.transaction import Settled, Transaction


class Front:
    """The caller's side of a run. This one captures; the command line's relays."""

    def __init__(self, input: bytes = b"") -> None:
        self._input = input

    def stdio(self) -> wire.Stdio:
        return {"streams": ["buffer"] * 3, "input": self._input, "terminal": None}

    def attend(self, connection: client.Connection) -> wire.Outcome:
        while (message := connection.receive())[0] != "result":
            pass
        outcome: wire.Outcome = message[1]
        return outcome

    def streamed(self) -> dict[str, bytes]:
        """The start of each relayed stream, by name, and under "last" the end of stderr."""
        return {}

    def ask(self, question: str) -> bool | None:
        """The answer of the person at the terminal, or None if there is none."""
        return None

    def say(self, message: str) -> None:
        """Tell the user something at once. It is in the result too, if it still matters then."""


@dataclass
class Request:
    argv: list[bytes]
    effective: Effective
    tool: str | None = None
    approve: Collection[str] | Callable[[str], object] = ()
    on_event: Callable[[Record], object] | None = None
    protected: Sequence[str] = ()  # host files that the command must not change


@dataclass
class Finished:
    result: Result[bytes]
    alert: str | None
    fallback: str | None


def execute(request: Request, front: Front) -> Finished:
    supervisor = client.supervisor(request.effective.policy.resources.cgroup_parent)  # starts it
    try:
        return _Run(request, front, supervisor).execute()
    except OSError as error:
        raise SetupError(f"cannot run the sandbox: {error}") from error


def audit_log(policy: Policy) -> wire.AuditLog | None:
    if not policy.audit.enabled:
        return None
    try:
        folder = state.folder("audit")
    except SetupError as error:
        raise SetupError(f"{error}, or switch the audit log off with --no-audit") from error
    return {"folder": folder, "max_size": policy.audit.max_size, "keep": policy.audit.keep}


class _Run:
    def __init__(self, request: Request, front: Front, supervisor: client.Supervisor) -> None:
        self._request, self._front, self._supervisor = request, front, supervisor
        self._policy = request.effective.policy
        self._log = audit_log(self._policy)
        self._id = os.urandom(8).hex()
        self._approved: list[dict[str, Any]] = []

    def execute(self) -> Finished:
        self._check_tool()
        self._check_approval()
        files, transaction = self._policy.filesystem, None
        with ExitStack() as stack:
            with self._auditing_planted_links():
                workspace = shares.workspace_of(files)
                staged = bool(workspace) and files.workspace_mode in shares.STAGED
                news = []
                if workspace and (staged or os.path.isdir(state.path_of("changes"))):
                    from nsbox.workspace.pending import Pending

                    work = stack.enter_context(closing(Pending(self._front.say)))
                    news = work.catch_up(workspace.real)
                prepared = plan.prepare(
                    self._request.argv, self._request.effective, self._request.protected
                )
            if prepared.hold:
                stack.enter_context(prepared.hold)
            prepared.warnings[:0] = news
            for warning in prepared.warnings:
                self._front.say(warning)
            if workspace and staged:
                from nsbox.workspace.transaction import Transaction

                user = self._supervisor.facts()["sandbox_user"]
                transaction = Transaction(work, workspace.real, files, user)
            try:
                outcome, fallback = self._launch(prepared, transaction)
            except OverlayError:
                assert transaction
                transaction.overlay, self._id = False, os.urandom(8).hex()
                outcome, fallback = self._launch(prepared, transaction)
            settled = (
                transaction.settle(outcome["ended_by"] == "violation") if transaction else None
            )
        if transaction:
            prepared.enforced["workspace"] = "overlay" if transaction.overlay else "copy"
        streamed = self._front.streamed()
        last_words = streamed.pop("last", b"")
        if outcome["alert"] and streamed:
            try:
                quarantine.add_evidence(state.path_of("quarantine"), self._id, streamed)
            except (OSError, SetupError) as error:
                outcome["warnings"].append(f"cannot quarantine the run's output: {error}")
        more = self._link_violations(settled, outcome) if settled else []
        result = verdict.judge(prepared, outcome, fallback, settled, more, last_words)
        return Finished(result, outcome["alert"], fallback)

    def _launch(
        self, prepared: plan.Prepared, transaction: Transaction | None
    ) -> tuple[wire.Outcome, str | None]:
        prepared.plan["id"] = self._id
        connection = None
        try:
            prepared.plan["stage"] = transaction.begin(self._id) if transaction else None
            request = prepared.plan, self._front.stdio(), self._witness(prepared)
            parent = self._policy.resources.cgroup_parent
            connection = client.Connection(request, parent, self._request.on_event)
            with connection:
                return self._front.attend(connection), connection.fallback
        except BaseException as error:
            if transaction:
                refused = isinstance(error, SetupError) and not (
                    connection and connection.may_have_run
                )
                transaction.abort(started=connection is not None and not refused)
            if connection and connection.supervisor_died and self._log:
                self._close_chain(self._log, str(error))
            raise

    def _close_chain(self, log: wire.AuditLog, error: str) -> None:
        from nsbox.audit import reading

        with suppress(SetupError, OSError):
            if head := reading.head_of(log["folder"], self._id):
                Chain(log, self._id, head).add("SANDBOX_DESTROYED", {"error": error})

    def _witness(self, prepared: plan.Prepared) -> wire.Witness:
        request, policy = self._request, self._policy
        document = describe.as_document(request.effective)
        document["process"]["env"] = dict.fromkeys(policy.process.env, "***")
        return {
            "log": self._log,
            "syslog": policy.audit.syslog and os.path.abspath(policy.audit.syslog),
            "quarantine": state.path_of("quarantine") if folders.state() else None,
            "tell_caller": request.on_event is not None,
            "about": {
                **preview.describe(request.argv, prepared.secrets),
                "tool": request.tool,
                "level": policy.level,
                "image": prepared.enforced["image"],
                "workspace": prepared.workspace,
                "user": os.geteuid(),
                "caller": os.getpid(),
            },
            "secrets": prepared.secrets,
            "approved": self._approved,
            "policy": document,
        }

    def _record(self, event: str, details: dict[str, Any], head: str = "") -> str:
        """An event that the supervisor does not see."""
        record = Chain(self._log, self._id, head).add(event, details)
        if self._request.on_event:
            self._request.on_event(record)
        return str(record["event_id"])

    def _check_tool(self) -> None:
        if (tool := self._request.tool) is None:
            return
        if not isinstance(tool, str) or not (tool.isprintable() and 0 < len(tool) <= 200):
            raise PolicyError(f"tool: {values.expected('a name of up to 200 characters', tool)}")
        if runs := quarantine.barred_by(state.folder("quarantine"), tool):
            raise QuarantineError(
                f"the tool {tool} is barred after an escape attempt; see `nsbox quarantine show "
                f"{runs[0]}`, and lift the bar with `nsbox quarantine release {tool}`"
            )

    def _check_approval(self) -> None:
        request = self._request
        self._approved = approvals.check(
            request.effective,
            request.approve,
            self._front.ask,
            lambda details: self._record("APPROVAL", {**details, "tool": request.tool}),
        )

    @contextmanager
    def _auditing_planted_links(self) -> Iterator[None]:
        try:
            yield
        except shares.PlantedLinkError as error:
            facts = {"type": "FILESYSTEM", "severity": "HIGH", "description": str(error)}
            self._record("POLICY_VIOLATION", facts)
            raise

    def _link_violations(self, settled: Settled, outcome: wire.Outcome) -> list[Violation]:
        found, head = [], outcome["chain_head"]
        for path in map(printable, settled.through_links[:10]):
            facts = {"type": "FILESYSTEM", "severity": "HIGH"}
            facts["description"] = f"{path} was not written, as the way to it is now a link"
            facts["hint"] = "look at what replaced its folder in the workspace"
            found.append(Violation(**facts, timestamp=now(), details={"path": path}))
            try:
                head = self._record("POLICY_VIOLATION", {**facts, "path": path}, head)
            except SetupError as error:
                outcome["warnings"].append(str(error))
        return found
