"""The git folder of a workspace that is staged or read-only, if it lies outside that.

The sandbox has a private copy, as in a live workspace, but it crosses only with the stage.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from nsbox.system.folder_handle import remove_tree
from nsbox.system.paths import within
from nsbox.workspace.live_git import mounting, trees
from nsbox.workspace.live_git.mirror import FAULTS, Mirror, explain
from nsbox.workspace.live_git.runs import Run, listed
from nsbox.workspace.live_git.side import Owner, Side
from nsbox.workspace.live_git.watcher import Watcher

if TYPE_CHECKING:
    from nsbox.plan.binds import Binds
    from nsbox.plan.tree import Tree
    from nsbox.policy.model import Policy


class Outside:
    def __init__(self, policy: Policy, user: Owner) -> None:
        self._policy, self._user, self._mode = policy, user, policy.filesystem.workspace_mode
        self._run: Run | None = None
        self._mirror: Mirror | None = None
        self._watcher: Watcher | None = None
        self._is_used = False  # since it was filled
        self._is_unsettled = self._has_checkpoints = False

    def place(self, tree: Tree, shares: Binds, env: dict[str, str]) -> None:
        assert shares.workspace
        if not (layout := mounting.outside(shares.workspace.real, tree, shares, self._policy)):
            return
        self._run = Run(lambda message: None)
        self._mirror = mirror = Mirror(self._run, 0, [layout], self._user)
        # The stage withholds what is dangerous in a new nested repository.
        mirror.sides.is_guarded = lambda path: True
        mirror.fill()
        mounting.mount(tree, shares, layout, mirror.private, writable=self._mode != "ro")
        if self._mode == "ro":  # whose files follow the host's
            self._watcher = Watcher(self._poll)
        else:
            shares.counted.append(layout.git_dest)

    def _poll(self) -> bool:
        with suppress(*FAULTS):
            return not self._mirror or self._mirror.poll()
        return True

    def begin(self) -> None:
        """With each new stage."""
        if not (self._run and self._mirror):
            return
        if self._is_used:
            self._mirror.fill()
        layout = self._mirror.layout
        self._run.save({"mode": self._mode, "workspace": layout.workspace, "layouts": [layout]})
        self._is_used = self._is_unsettled = True

    def refresh(self) -> None:
        """Before a command on an overlay, which shows the host's latest files."""
        # A checkpoint from before would look like the sandbox's undoing of the host's commits.
        if self._mirror and not self._has_checkpoints:
            with suppress(*FAULTS):
                self._mirror.follow()

    def _checkpoints(self) -> Side:
        assert self._run
        return Side(os.path.realpath(self._run.subfolder("checkpoints")))

    def checkpoint(self, mark: int) -> None:
        if self._mirror:
            self._has_checkpoints = True
            trees.unlock_all(self._mirror.sides.inside, "")
            with self._checkpoints() as saved:
                trees.copy(self._mirror.sides.inside, "", saved, str(mark))

    def rollback(self, mark: int) -> None:
        if self._mirror:
            self._mirror.empty()
            with self._checkpoints() as saved:
                trees.copy(saved, str(mark), self._mirror.sides.inside, "")

    def drop_checkpoints(self) -> None:
        self._has_checkpoints = False
        if self._run:
            remove_tree(os.path.join(os.path.realpath(self._run.folder), "checkpoints"))

    def settle(self, withheld: str | None, hidden: list[str]) -> tuple[str | None, list[str]]:
        """`withheld` says why the stage was not applied whole. Returns an error and warnings."""
        if not (self._run and self._mirror and self._is_unsettled):
            return None, []
        is_done = self._mode == "discard" or settle(self._mirror, withheld, hidden)
        self._is_unsettled = not is_done
        errors, warnings = self._run.news()
        return "; ".join(errors) or None, warnings

    def close(self) -> None:
        if self._watcher:
            self._watcher.stop()
        if self._mirror:
            self._mirror.close()
        if self._run:
            self._run.close(remove=not self._is_unsettled or self._mode == "discard")


def settle(mirror: Mirror, withheld: str | None, hidden: list[str]) -> bool:
    """Returns whether the private copy can go."""
    try:
        trees.unlock_all(mirror.sides.inside, "")
        changes = mirror.look()
        if any(each.inside for each in changes.values()):
            if not withheld and (locks := mirror.await_locks(changes)):
                withheld = f"git on the host holds {listed(locks)}"
            if not withheld and (names := mirror.clashes(mirror.look())):
                withheld = f"both the host and the sandbox changed {listed(names)}"
            recorded = (h for path in mirror.restaged() for h in hidden if within(path, h))
            if not withheld and (path := next(recorded, None)):
                withheld = f"git has recorded the hidden {path} as changed"
            if not withheld:
                mirror.catch_up(pull=False)
        else:
            withheld = None
        mirror.report(is_over=True)
    except FAULTS as error:
        withheld = explain(error)
    why = f"withheld the state of the repository {mirror.layout.git}, as {withheld}"
    return not withheld or mirror.withhold(why)
