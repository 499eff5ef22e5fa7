"""The git repositories of one sandbox on a live workspace."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from nsbox.git import paths
from nsbox.system.folder_handle import is_dir, join
from nsbox.system.paths import rebase, trace, within
from nsbox.workspace.live_git import disarm, mounting, survey, trees
from nsbox.workspace.live_git.layout import Layout
from nsbox.workspace.live_git.mirror import FAULTS, Mirror, explain
from nsbox.workspace.live_git.runs import Run
from nsbox.workspace.live_git.sentry import Sentry
from nsbox.workspace.live_git.side import BusyError, Owner, Side, owner_of
from nsbox.workspace.live_git.watcher import Watcher

if TYPE_CHECKING:
    from nsbox.plan.binds import Binds
    from nsbox.plan.tree import Tree
    from nsbox.policy.model import Policy

_PASSING = errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM
Search = Callable[[], Iterable[str]]  # gives the folders that have an entry `.git` or `HEAD`


class Repositories:
    def __init__(self, workspace: str, run: Run) -> None:
        self._workspace, self._run = workspace, run
        self._stack, self._lock = ExitStack(), threading.RLock()
        self._is_done = True  # nothing is left for the next run to finish
        self._stack.callback(lambda: run.close(remove=self._is_done))
        self._record: dict[str, Any] = {}
        self._mirrors: list[Mirror] = []
        self._watcher: Watcher | None = None
        self._is_running = False
        try:
            self._side = self._stack.enter_context(Side(workspace, owner_of(workspace)))
            self._sentry = Sentry(run, self._side)
        except BaseException:
            run.close(remove=False)
            raise

    def place(
        self, found: list[str], tree: Tree, shares: Binds, policy: Policy, user: Owner
    ) -> None:
        """`user` is the sandbox user on the host, if that is not the caller."""
        plan = survey.Survey(self._side, self._sentry, tree, shares, policy)
        plan.take(found)
        guarded = {*plan.trees, *plan.vacant}
        for number, layout in enumerate(plan.layouts):
            mirror = self._open(number, plan.layouts, user)
            mirror.sides.is_guarded = guarded.__contains__
            mirror.fill()
            mounting.mount(tree, shares, layout, mirror.private)
        for number, path in enumerate(plan.vacant):
            private = os.path.realpath(self._run.subfolder(f"submodules/{number}"))
            os.chmod(private, os.stat(path).st_mode & 0o777 | 0o700)
            if user:
                os.chown(private, *user)
            dest = rebase(path, self._workspace, shares.workspace_dest)
            mounting.stand_in(tree, shares, path, dest, private)
        self._record = {
            "mode": "live",
            "workspace": self._workspace,
            "dest": shares.workspace_dest,
            "layouts": plan.layouts,
            "known": sorted(plan.known),
            "trees": plan.trees,
            "bare": plan.bare,
            "vacant": plan.vacant,
        }

    def _open(self, number: int, layouts: list[Layout], user: Owner) -> Mirror:
        self._mirrors.append(mirror := Mirror(self._run, number, layouts, user))
        self._stack.callback(mirror.close)
        return mirror

    def start(self) -> None:
        if self._record and not self._is_running:
            self._sentry.save()
            self._run.save(self._record)
            self._is_running, self._is_done = True, False
            self._watcher = Watcher(self.poll)

    def watched(self) -> list[str]:
        return self._sentry.watched()

    def resume(self, record: dict[str, Any]) -> None:
        """Take over from a caller that was killed."""
        layouts = [Layout(*fields) for fields in record["layouts"]]
        self._record = {**record, "layouts": layouts}
        self._is_running, self._is_done = True, False
        for number in range(len(layouts)):
            with suppress(FileNotFoundError, NotADirectoryError):
                self._open(number, layouts, None).sides.host.break_own_locks()

    def poll(self) -> bool:
        """Returns whether there was nothing to do. What fails here is reported by `catch_up`."""
        is_idle = True
        with self._lock:
            for mirror in self._mirrors if self._is_running else ():
                with suppress(*FAULTS):
                    is_idle &= mirror.poll()
            with suppress(*FAULTS):
                if self._is_running:
                    self._sentry.watch(is_pause=False)
                if not is_idle:
                    self._follow_settings()
        return is_idle

    def _follow_settings(self) -> None:
        """The host may have named a new folder of hooks, say."""
        top, record = self._workspace, self._record
        for path in map(os.path.realpath, survey.obeyed(top, record["trees"], record["bare"])):
            is_private = any(within(path, layout.git) for layout in record["layouts"])
            if path.startswith(f"{top}/") and not is_private and "/.git/" not in path:
                self._sentry.adopt(path[len(top) + 1 :])

    def catch_up(self, found: Search) -> list[str]:
        """After a command of a lasting sandbox. Returns warnings."""
        with self._lock:
            if self._is_running:
                self._cross(is_over=False)
                self._disarm(found, is_over=False)
        errors, warnings = self._run.news()
        return errors + warnings

    def finish(self, found: Search | None = None) -> tuple[str | None, list[str]]:
        """Returns why something did not take effect on the host, if so, and warnings."""
        if self._watcher:
            self._watcher.stop()
        with self._lock:
            if self._is_running:
                self._is_running = False
                try:
                    is_done = self._cross(is_over=True)
                finally:
                    self._disarm(found or (lambda: disarm.search(self._side)), is_over=True)
                self._is_done = self._link_submodules() and is_done
        errors, warnings = self._run.news()
        return "; ".join(errors) or None, warnings

    def _cross(self, is_over: bool) -> bool:
        """Returns whether nothing is left to try again."""
        is_done = True
        for mirror in self._mirrors:
            try:
                mirror.catch_up(pull=not is_over)
                mirror.report(is_over)
            except FAULTS as error:
                why = (
                    f"{mirror.layout.git} lacks some of the sandbox's changes, as {explain(error)}"
                )
                may_pass = isinstance(error, BusyError) or getattr(error, "errno", 0) in _PASSING
                if is_over and not may_pass and mirror.withhold(why):
                    continue
                self._run.fail(f"{why}; the next command there tries again")
                is_done = False
        return is_done

    def _link_submodules(self) -> bool:
        """Only now that they are disarmed may the host's index lead to new ones."""
        for mirror in self._mirrors:
            if mirror.holds_submodules():
                mirror.sides.is_guarded = lambda path: True
                try:
                    mirror.catch_up(pull=False)
                except FAULTS as error:
                    self._run.fail(f"{mirror.layout.git} lacks a submodule, as {explain(error)}")
                    return False
        return True

    def _disarm(self, found: Search, is_over: bool) -> None:
        record, run = self._record, self._run
        trees.unlock_way(self._side, "")
        checkouts = [path for mirror in self._mirrors for path in mirror.checkouts()]
        places, layouts = (self._workspace, record["dest"]), record["layouts"]
        disarmer = disarm.Disarmer(run, self._side, self._workspace, places, layouts)
        with ExitStack() as steps:  # each is taken, whatever becomes of those before it
            steps.callback(self._sentry.watch, is_pause=True)
            disarmer.disarm(folders := list(found()), set(record["known"]), checkouts, is_over)
            steps.callback(self._take_new_hooks, folders)
            folders += self._bring_submodules(checkouts) if is_over else []

    def _take_new_hooks(self, folders: list[str]) -> None:
        for top in (os.path.normpath(f"{self._workspace}/{folder}") for folder in folders):
            try:
                if top not in self._record["trees"]:
                    self._take_hooks(top)
            except FAULTS as error:
                self._run.fail(f"do not run git in {top}, whose hooks are unchecked: {error}")

    def _take_hooks(self, top: str) -> None:
        """A new worktree has its own copy of a folder such as .husky, which no mount guards."""
        side, named = self._side, map(os.path.normpath, paths.run_by_git(top))
        originals = [tree[len(self._workspace) + 1 :] for tree in self._record["trees"]]
        for path in (path for path in named if path.startswith(f"{top}/")):
            trees.unlock_all(side, start := path[len(self._workspace) + 1 :])
            links = (link for link in trace(path).links if within(link, top))
            suspects = [link[len(self._workspace) + 1 :] for link in links][:1]
            suspects = suspects or (side.files(start) if is_dir(side.stat(start)) else [start])
            for each in filter(side.stat, suspects):
                rest = f"{self._workspace}/{each}"[len(top) + 1 :]
                if not any(trees.are_equal(side, each, side, join(o, rest)) for o in originals):
                    self._run.take(side, each, each)
                    self._run.warn(
                        f"took {each} out of a new working tree, as the host's git would obey "
                        f"it; it is kept in {self._run.kept}",
                        again=True,
                    )

    def _bring_submodules(self, checkouts: list[str]) -> list[str]:
        """Give the host what was checked out in their empty folders, once that is disarmed."""
        record, run, found = self._record, self._run, []
        for number, path in enumerate(record["vacant"]):
            name = path[len(self._workspace) + 1 :]
            with Side(os.path.realpath(run.subfolder(f"submodules/{number}"))) as private:
                trees.unlock_all(private, "")
                if not (entries := sorted(private.names(""), key=lambda entry: entry == ".git")):
                    continue
                places = self._workspace, record["dest"]
                disarmer = disarm.Disarmer(run, private, path, places, record["layouts"])
                disarmer.disarm(folders := list(disarm.search(private)), set(), checkouts, True)
                found += [join(name, folder).rstrip("/") for folder in folders]
                if self._side.stat(f"{name}/.git") or not is_dir(self._side.stat(name)):
                    with Side(os.path.dirname(private.path)) as above:
                        run.take(above, str(number), name)
                    run.fail(f"the host has changed {name} too; the sandbox's is in {run.kept}")
                    continue
                for entry in entries:
                    trees.copy(private, entry, self._side, f"{name}/{entry}")
                for entry in entries:
                    private.remove(entry)
        return found

    def close(self) -> list[str]:
        """Always. Without `finish` it does that too, and returns what there is to say."""
        with self._stack:
            if not self._is_running:
                return []
            try:
                error, warnings = self.finish()
            except FAULTS:  # the next run tries again
                return []
            return [*filter(None, [error]), *warnings]
