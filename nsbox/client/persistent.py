"""The caller's side of a sandbox that lasts for many commands. Safe to use from many threads."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from nsbox.client import result_builder, runner
from nsbox.client.connection import AFTER_A_FORK, Connection
from nsbox.client.run_config import RunConfig, new_id
from nsbox.errors import OverlayError, PolicyError, SandboxError, SetupError, trying_to
from nsbox.policy import values
from nsbox.result import Change, Commit
from nsbox.system import interrupts, notices
from nsbox.system.linux import clock
from nsbox.text import printable

if TYPE_CHECKING:
    from nsbox.protocol import messages
    from nsbox.workspace.apply_result import ApplyResult
    from nsbox.workspace.history import History
    from nsbox.workspace.transaction import Transaction
    from nsbox.workspace.undo import Timeline

CLOSED = "the sandbox is closed"
_CUT_OFF = "its last commit was cut off; `nsbox changes list` has what is not applied yet"


class Lasting:
    def __init__(
        self, blueprint: RunConfig, front: runner.StdioHandler, lifetime: object = None
    ) -> None:
        try:
            self._lifetime = values.TIME.parse(lifetime, "")
        except ValueError as error:
            raise PolicyError(f"lifetime: {error}") from None
        if not blueprint.policy.level:
            raise PolicyError("level 0 has no sandbox that could last; use nsbox.run or nsbox exec")
        self.blueprint = blueprint
        self.lock = threading.RLock()
        self.ended: str | None = None  # why it takes no more commands
        self._details: list[str] = []  # on that, and on where its changes are
        self.last_commit: Commit | None = None  # once it has ended
        self._rolled_back: ApplyResult | None = None
        self._owner, self._orders = os.getpid(), 0
        self._history: History | None = None
        self._keep: str | None = None  # why its changes are withheld, should it end in order
        self._watching, self._since = False, clock.of_files()
        blueprint.supervisor()
        with ExitStack() as stack, trying_to("run the sandbox"):
            blueprint.authorize(front.ask)
            self.prepared, transaction, self._live = runner.plan_with_workspace(
                blueprint, front, stack
            )
            try:
                self._open(transaction)
            except OverlayError:
                assert transaction
                transaction.overlay = False
                self._open(transaction)
            if transaction:
                from nsbox.workspace.history import History

                self.prepared.enforced["workspace"] = "overlay" if transaction.overlay else "copy"
                try:
                    with trying_to("lock the stage"):
                        self._history = History(transaction, self.id, self._unmount, self._mount)
                except BaseException:
                    self._box.close(wait=True)
                    transaction.abort(started=False)
                    raise
            self._resources = stack.pop_all()
        self.warnings = [*self.prepared.warnings, *filter(None, [self.fallback])]
        self.prepared.warnings.clear()  # or each result would repeat them

    def _open(self, transaction: Transaction | None) -> None:
        self.id, request = new_id(), self.blueprint.request(self.prepared, lasting=True)
        if self._live:
            self._live.start(self.id, {})
        try:
            stage = transaction.begin(self.id) if transaction else None
            request["plan"] = {**request["plan"], "id": self.id, "stage": stage}
            request["expires"] = self._lifetime
            parent = self.blueprint.policy.resources.cgroup_parent
            self._box = Connection.to_new(request, parent)
            self._box.on_event = self.blueprint.on_event
            try:
                while (message := self._box.receive())[0] != "ready":
                    pass
            except BaseException:
                self._box.close(wait=True)
                raise
        except BaseException:
            if transaction:
                transaction.abort(started=False)
            raise
        self.fallback: str | None = message[1]["fallback"]

    def fileno(self) -> int:
        """Readable when `check` has something to do."""
        return self._box.fileno()

    def check(self) -> None:
        """Pass on the events so far. Raises SandboxError if the sandbox has ended."""
        with self._locked():
            self._listen(until_closed=False)
            if self.ended:
                raise SandboxError("; ".join([self.ended, *self._details]))

    @property
    def is_inherited(self) -> bool:
        """Whether this is a fork's copy, whose lock another thread may have been holding."""
        return self._owner != os.getpid()

    def _locked(self) -> threading.RLock:
        if self.is_inherited:
            raise SandboxError(AFTER_A_FORK)
        return self.lock

    def _listen(self, until_closed: bool) -> None:
        while not self.ended and (until_closed or self._box.readable()):
            try:
                with interrupts.shielded():  # a sandbox that is closing has to be seen to its end
                    kind, content, _ = self._box.receive()
            except SetupError as error:
                self._conclude(f"the sandbox has failed: {error}", "its sandbox failed")
                return
            if kind == "closed" and content["violation"]:
                notices.log(content["alert"], critical=True)
                what = content["violation"]["description"]
                why = "its sandbox ended in a violation"
                self._conclude(f"the sandbox was ended for a violation: {what}", why, content)
            elif kind == "closed":
                expired = "the sandbox has reached the end of its lifetime"
                self._conclude(expired if content["cause"] else CLOSED, self._keep, content)

    def _conclude(self, ended: str, keep: str | None, facts: Mapping[str, Any] = {}) -> None:
        self.ended = ended
        self._box.close()
        warnings, cause = list(facts.get("warnings", [ended])), self._details
        if self._history:  # in case of an exception
            self._details, self.last_commit = [*cause, _CUT_OFF], Commit([], _CUT_OFF, warnings)
        with trying_to("settle the stage's changes"), self._resources:
            settled = None
            if self._history:
                settled = self._history.close(keep, evidence=bool(facts.get("violation")))
            elif self._live:
                settled = self._live.finish(bool(facts.get("violation")))
            if settled and facts:
                linked, head = settled.through_links, facts["chain_head"]
                self.blueprint.link_violations(self.id, linked, head, warnings)
        warnings += self._of_virtualenvs(settled.changes if settled else [])
        self._rolled_back = settled if keep else None
        self.last_commit = _commit_of(settled, warnings, keep is not None and not self._live)
        self._details = [*cause, *filter(None, [self._whereabouts(self.last_commit, keep)])]

    def _whereabouts(self, commit: Commit, keep: str | None) -> str | None:
        """Says where the changes of a sandbox that has ended are."""
        workspace, mode = self.prepared.workspace, self.blueprint.policy.filesystem.workspace_mode
        if commit.apply_error or not workspace:
            return commit.apply_error
        if mode == "discard":
            return "its changes were discarded"
        if keep and self._history:
            return f"{workspace} is as of its last commit, and it had changed nothing since"
        return f"its changes are in {workspace}"

    def close(self, keep: str | None = None) -> Commit:
        """Kill what still runs, and commit. With `keep`, withhold the changes for that reason."""
        if not self.is_inherited:
            with self.lock:
                if not self.ended:
                    self._keep = self._keep or keep
                    self._details = [self._keep or "its block has ended, or close() was called"]
                    self._box.cancel()
                    self._listen(until_closed=True)
        return self.last_commit or Commit([], None, [])

    @interrupts.deferred
    def abandon(self) -> None:
        """Without waiting. The next run on its workspace finds the changes, and withholds them."""
        if not self.ended and not self.is_inherited:
            self.ended, self._details = CLOSED, ["it was dropped without close()"]
            if self._history:
                self._details.append("its changes are withheld; see `nsbox changes list`")
            self._box.close(wait=True)
            if self._history:
                self._history.abandon()
            self._resources.close()

    # Commands

    def order(
        self, argv: list[bytes], stdio: messages.Stdio, own: Mapping[str, Any]
    ) -> messages.Order:
        return self.blueprint.order(self.prepared, argv, stdio, own)

    def without_timeout(self) -> dict[str, Any]:
        """The setting for a command that runs for as long as it may."""
        ceiling = self.blueprint.effective.ceilings.get("timeout")
        return {"timeout": ceiling.value if ceiling else None}

    def may_wait(self) -> bool:
        """Whether `begin` could take long. Call it with the lock held."""
        return bool(self._history and not self._history.hold_at_once())

    def begin(self, order: messages.Order) -> Connection:
        with self._locked(), trying_to("send the command"):
            self.check()
            if self._history:
                with self._ending_if_unmounted():
                    self._history.hold()
            if self._live:
                self._live.refresh(may_write=not _only_reads(order))
            connection = self._box.ask(("order", order))
            self._orders += 1
            return connection

    def end(self, connection: Connection, outcome: messages.Outcome | None) -> None:
        """With no outcome, it was cut off: its whole tree is killed first."""
        if self.is_inherited:
            return
        connection.close(wait=outcome is None)
        with self.lock, interrupts.shielded():
            violation = outcome is not None and outcome["ended_by"] == "violation"
            self._listen(until_closed=violation or connection.supervisor_died)
            idle = outcome and outcome["idle_after"] == self._orders and not self.ended
            if idle and self._history:
                self._history.release()
            else:
                self.release_when_idle()

    def release_when_idle(self) -> None:
        """For processes that nobody waits for, whose end must still free the workspace."""
        with self.lock, suppress(OSError):
            if self._history and self._history.is_held and not (self._watching or self.ended):
                answer = self._box.ask(("await_idleness",))
                threading.Thread(target=self._await_idleness, args=[answer], daemon=True).start()
                self._watching = True

    def _await_idleness(self, answer: Connection) -> None:
        with suppress(SetupError), closing(answer):  # the sandbox has ended
            orders = answer.receive()[1]
            with self.lock:
                self._watching = False
                if orders != self._orders:
                    self.release_when_idle()
                elif self._history and not self.ended:
                    self._history.release()

    def judge(self, order: messages.Order, outcome: messages.Outcome) -> runner.Finished:
        settled = self._rolled_back if outcome["ended_by"] == "violation" else None
        outcome["fallback"] = None
        with self.lock:
            if self._live and not self.ended and not _only_reads(order):
                outcome["warnings"] += self._live.news()
        result = result_builder.judge(
            self.id, order["argv"], self.prepared, outcome, settled, [], b""
        )
        return runner.Finished(result, None, None)

    def steps(self, order: messages.Order) -> runner.Steps:
        connection, outcome = self.begin(order), None
        try:
            outcome = yield connection
        except SetupError:
            self.end(connection, None)
            self.check()
            raise
        except BaseException:
            self.end(connection, None)
            raise
        self.end(connection, outcome)
        return self.judge(order, outcome)

    def file_order(self, action: str, path: object, data: bytes, limit: int) -> messages.Order:
        try:
            name = os.fsencode(values.string(path))
        except ValueError as error:
            raise PolicyError(f"path: {error}") from None
        order = self.order([f"{action}_file".encode(), name], runner.StdioHandler(data).stdio(), {})
        task = action, order["cwd"], name, limit
        return {**order, "argv": [], "task": task, "max_output": None}

    def discard(self, pipes: list[int]) -> None:
        """Have the supervisor read these until their end."""
        with suppress(OSError):  # it has ended
            self._box.send(("discard",), pipes)

    def allow(self, hosts: list[str]) -> None:
        """Add to the network's allowlist, on the word of a person."""
        from nsbox.policy import layers

        if self.prepared.enforced.get("network") not in ("proxy", "bridge"):
            raise PolicyError("this sandbox has no gateway that could allow a host")
        layers.direct_layer({"allow_hosts": hosts}, flags=False)
        if any(host.lstrip().startswith("@") for host in hosts):
            raise PolicyError("a preset cannot be added to a running sandbox")
        self._ask("allow", hosts)

    # The workspace

    @contextmanager
    def _staged(self, action: str) -> Iterator[History]:
        with self._locked(), trying_to(f"work on the stage for the {action}"):
            self.check()
            if self._history is None:
                raise PolicyError(
                    f"{action} needs a workspace in the mode rw, copy, live or discard"
                )
            with self._ending_if_unmounted():
                yield self._history

    @contextmanager
    def _snapshots(self, action: str) -> Iterator[Timeline]:
        """Those of a live workspace, which work while commands run."""
        assert self._live
        with self._locked(), trying_to(f"work on the snapshots for the {action}"):
            self.check()
            yield self._live.timeline

    def diff(self, text: bool) -> list[Change] | str:
        with self._snapshots("diff") if self._live else self._staged("diff") as history:
            changes, lines = history.diff(text)
        return "".join(f"{line}\n" for line in lines) if text else changes

    def checkpoint(self, kill: bool) -> int:
        if self._live:
            with self._snapshots("checkpoint") as timeline:
                return timeline.checkpoint()
        with self._staged("checkpoint") as history:
            return history.checkpoint(kill)

    def rollback(self, mark: int | None, kill: bool) -> None:
        if self._live:
            with self._snapshots("rollback") as timeline:
                # It can bring back a `.git` file that has been taken out.
                notes = timeline.rollback(mark) + self._live.news()
            for note in notes:
                runner.StdioHandler().warn(note)
        else:
            with self._staged("rollback") as history:
                history.rollback(mark, kill)

    def commit(self, kill: bool) -> Commit:
        if self._live:
            with self._snapshots("commit") as timeline:
                return Commit(timeline.commit(), None, [*map(printable, self._live.news())])
        if self._history is None:
            self.check()
            return Commit([], None, [])
        with self._staged("commit") as history:
            settled = history.commit(kill)
            return _commit_of(settled, self._of_virtualenvs(settled.changes), False)

    def _of_virtualenvs(self, changes: list[Change]) -> list[str]:
        if not self.prepared.workspace:
            return []
        from nsbox.workspace import virtualenvs

        return virtualenvs.warnings(self.blueprint.policy, changes, self._since)

    @contextmanager
    def _ending_if_unmounted(self) -> Iterator[None]:
        """A failure between the two mounts leaves no workspace to go on with."""
        try:
            yield
        except BaseException as error:
            if self._history and not self._history.mounted:
                cause = printable(str(error)) or type(error).__name__
                self.close(keep=f"its sandbox could not mount the workspace again ({cause})")
            raise

    def _unmount(self, kill: bool) -> None:
        kind, holders = self._ask("unmount", kill)
        if kind == "held" and kill:
            raise SandboxError(
                f"the workspace is in use by {', '.join(holders) or 'the kernel'}, which cannot be "
                "killed and most likely waits for a stalled mount or disk; try again later"
            )
        if kind == "held":
            raise SandboxError(
                f"the workspace is in use by {', '.join(holders)}; end that first, or have it "
                "killed with kill=True"
            )

    def _mount(self, stage: messages.Stage) -> None:
        self._ask("mount", stage)

    def _ask(self, *request: object) -> tuple[str, Any]:
        connection = self._box.ask(request)
        try:
            return connection.receive()[:2]
        finally:
            connection.close()


def _only_reads(order: messages.Order) -> bool:
    return order["task"] is not None and order["task"][0] == "read"


def file_error(finished: runner.Finished, path: object) -> OSError | None:
    """What went wrong in the task of a `file_order`."""
    result, name = finished.result, os.fsdecode(values.string(path))
    if result.ok:
        return None
    if result.status != "exited":
        code = errno.ENOSPC if result.status == "disk_limit" else errno.EIO
        return OSError(code, result.reason, name)
    causes = {errno.EINVAL: "Not a regular file", errno.ELOOP: "A link loops, or leads into /proc"}
    return OSError(
        result.exit_code, causes.get(result.exit_code) or os.strerror(result.exit_code), name
    )


def _commit_of(settled: ApplyResult | None, warnings: list[str], withheld: bool) -> Commit:
    if settled is None:
        return Commit([], None, warnings)
    notes = [printable(note) for note in (*warnings, *settled.warnings)]
    error = settled.error
    if withheld and settled.warnings:
        error = error or "; ".join(settled.warnings)
    return Commit(settled.changes, error and printable(error), notes)
