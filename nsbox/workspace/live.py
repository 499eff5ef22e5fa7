"""A live workspace's part in a sandbox: the command writes to the folder itself.

Before it starts, `undo` takes a snapshot. Meanwhile `gitlive` keeps it from planting code for the
host's git. Afterwards nothing is applied or rolled back, as someone may be editing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nsbox.errors import trying_to
from nsbox.policy.model import Policy
from nsbox.workspace.apply_result import ApplyResult
from nsbox.workspace.live_git.repositories import Repositories
from nsbox.workspace.live_git.runs import Run
from nsbox.workspace.undo import Timeline

if TYPE_CHECKING:
    from nsbox.plan.binds import Binds
    from nsbox.plan.tree import Tree


class Live:
    def __init__(
        self,
        workspace: str,
        policy: Policy,
        say: Callable[[str], None],
        sandbox_user: tuple[int, int] | None,
    ) -> None:
        self._workspace, self._policy, self._say, self._user = workspace, policy, say, sandbox_user
        with trying_to(f"take a snapshot of {workspace}"):
            self.timeline = Timeline(workspace, policy, say)
        try:
            with trying_to(f"protect the git repositories in {workspace}"):
                self._git = Repositories(workspace, Run(say))
        except BaseException:
            self.timeline.close()
            raise

    def place(self, tree: Tree, shares: Binds, env: dict[str, str]) -> None:
        """Its part of the plan, once the workspace and the binds are in the tree."""
        shares.warnings += self.timeline.warnings
        shares.privileged[self._workspace] = self.timeline.found.privileged
        with trying_to(f"protect the git repositories in {self._workspace}"):
            found = self.timeline.found.repositories
            self._git.place(found, tree, shares, self._policy, self._user)

    def start(self, run_id: str, about: dict[str, Any]) -> None:
        """Just before the sandbox is made. `about` describes its command, with secrets masked."""
        with trying_to(f"take a snapshot of {self._workspace}"):
            self.timeline.start(run_id, about, self._git.watched)
        with trying_to(f"protect the git repositories in {self._workspace}"):
            self._git.start()

    def refresh(self, may_write: bool) -> None:
        """In a lasting sandbox, before each command. That then has the host's commits."""
        if may_write:
            self.timeline.before_command()
        self._git.poll()

    def news(self) -> list[str]:
        """In a lasting sandbox, after each command. The host then has its commits."""
        with trying_to(f"protect the git repositories in {self._workspace}"):
            return self._git.catch_up(self.timeline.repositories_now)

    def finish(self, violation: bool) -> ApplyResult:
        """Once the sandbox is gone."""
        with trying_to(f"protect the git repositories in {self._workspace}"):
            error, warnings = self._git.finish(self.timeline.repositories_now)
        with trying_to(f"record the end of the run in {self._workspace}"):
            changes, offer = self.timeline.finish()
        warnings += self.timeline.last_warnings
        if violation and offer:
            warnings.append(f"nothing was rolled back, as someone may be editing; {offer}")
        return ApplyResult(changes, error, tuple(warnings))

    def close(self) -> None:
        """Always, also without `start` or `finish`."""
        try:
            for message in self._git.close():
                self._say(message)
        finally:
            self.timeline.close()
