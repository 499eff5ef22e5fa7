"""A git folder of the host's, and the private copy that the sandbox has in its place."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from nsbox.git import dirs
from nsbox.git.objects import UnreadableError
from nsbox.system.folder_handle import is_dir, join
from nsbox.system.paths import within
from nsbox.workspace.live_git import files, objects, trees, vetting
from nsbox.workspace.live_git.checkout import Changes, Checkout, Part, Sides
from nsbox.workspace.live_git.config import Config
from nsbox.workspace.live_git.index import Index
from nsbox.workspace.live_git.layout import Layout
from nsbox.workspace.live_git.logs import Logs
from nsbox.workspace.live_git.refs import Refs
from nsbox.workspace.live_git.runs import Run, listed
from nsbox.workspace.live_git.side import BusyError, Owner, RefusedError, Side, owner_of

_HOSTS, _NEW, _PARTED = "the host's", "new", "parted"  # what a checkout is
_PLAIN = "HEAD", "config", "index", "packed-refs", "objects", "refs", "logs", "worktrees", "modules"
_MOST_CHECKOUTS = 2000
_SETTLING = 0.4  # seconds in which `rm -rf .git` shows that it is not `git branch -D`
_PATIENCE = 3.0  # for the locks of the host's git


FAULTS = OSError, BusyError, RefusedError, UnreadableError
# Two runs of git each write these, and the later one's stand.
_PASSING = "FETCH_HEAD", "COMMIT_EDITMSG", "ORIG_HEAD", "AUTO_MERGE", "refs/remotes/"


def explain(error: Exception) -> str:
    if isinstance(error, BusyError):
        return f"git on the host is at work on {error}"
    return f"it cannot be copied: {getattr(error, 'strerror', None) or error}"


def is_plain(side: Side, repository: str) -> bool:
    """Whether all of its state lies in its own folder."""
    infos = (side.stat(join(repository, name)) for name in _PLAIN)
    has_links = any(info and stat.S_ISLNK(info.st_mode) for info in infos)
    return not (has_links or side.stat(join(repository, "commondir")))


class _Parts(NamedTuple):
    checkout: Checkout
    files: files.Files
    staged: Index | None
    all: list[Part]  # in the order in which they cross: what is named, before what names it


class Mirror:
    def __init__(self, run: Run, number: int, layouts: list[Layout], user: Owner) -> None:
        """`user` is the sandbox user on the host, if that is not the caller."""
        self.layout, self._layouts, self._run = layouts[number], layouts, run
        self.private = os.path.realpath(run.subfolder(f"{number}/git"))
        os.chmod(self.private, 0o755)
        if user:
            os.chown(self.private, *user)
        with ExitStack() as stack:
            host = stack.enter_context(Side(self.layout.git, owner_of(self.layout.git)))
            inside = stack.enter_context(Side(self.private, user))
            memory = stack.enter_context(Side(os.path.realpath(run.subfolder(f"{number}/base"))))
            self.sides = Sides(self.layout, host, inside, memory, run)
            self._stack = stack.pop_all()
        self._forget()

    def _forget(self) -> None:
        self._parts: dict[str, _Parts] = {}
        self._objects: dict[tuple[str, bool], objects.Objects] = {}
        self._found: list[_Parts] = []
        self._removed: list[str] = []
        self._times: object = None
        self._doubted_since: float | None = None

    def close(self) -> None:
        self._stack.close()

    def fill(self) -> None:
        """Make it a copy of the host's. Nothing in the sandbox may be using it."""
        sides = self.sides
        self.empty()
        for name in sides.memory.names(""):
            sides.memory.unlink(name)
        sides.base.clear()
        self._forget()
        sides.inside.is_unseen = True
        try:
            self._insist(self.look, self._pull)
        finally:
            sides.inside.is_unseen = False
        self.sides.save()

    def empty(self) -> None:
        inside, mount_point = self.sides.inside, self.layout.mount_point or ""
        trees.unlock_way(inside, "")
        for name in inside.names("").keys() - {mount_point.partition("/")[0]}:
            trees.unlock(inside, name)
            inside.remove(name)
        inside.make_folder(mount_point)

    # Crossing

    def poll(self) -> bool:
        """Bring both sides up to date, as far as can be done now. Returns whether it was idle."""
        sides = self.sides
        times = [side.stamp(path) for path in sides.watched for side in (sides.host, sides.inside)]
        if times == self._times:
            return True
        self._times = None
        changes = self.look().values()
        if any(each.removes for each in changes):
            self._doubted_since = self._doubted_since or time.monotonic()
            if time.monotonic() < self._doubted_since + _SETTLING:
                return False
        self._doubted_since = None
        with suppress(BusyError):
            try:
                self._push(with_objects=any(each.inside for each in changes))
                self._pull()
            finally:
                self.sides.save()
            self._times = times
        return False

    def follow(self) -> None:
        """Take on the host's changes, if the sandbox has none."""
        if not any(each.inside for each in self.look().values()):
            try:
                self._pull()
            finally:
                self.sides.save()

    def catch_up(self, pull: bool = True) -> None:
        """Raises BusyError if the host does not have everything."""
        trees.unlock_way(self.sides.inside, "")
        try:
            try:
                self._insist(self.look, self._push)
            except PermissionError:
                trees.unlock_all(self.sides.inside, "")
                self._insist(self.look, self._push)
            with suppress(BusyError):  # a killed git's lock must not hold up the next command
                if pull:
                    self._pull()
        finally:
            self.sides.save()

    def _insist(self, look: Callable[[], object], act: Callable[[], None]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                look()
                return act()
            except (BusyError, FileNotFoundError):  # the latter if git has just removed it
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.01)

    def look(self) -> dict[str, Changes]:
        """By checkout."""
        self.sides.watched, self._removed = set(), []
        self._found = [self._parts_of(checkout) for checkout in self._checkouts()]
        found = {path: Changes(set(), {""}, removes=True) for path in self._removed}
        for parts in self._found:
            changes = [part.look() for part in parts.all]
            theirs = {name for each in changes for name in each.host}
            ours = {name for each in changes for name in each.inside}
            found[parts.checkout.path] = Changes(theirs, ours, any(c.removes for c in changes))
        return found

    def restaged(self) -> set[str]:
        """The host paths whose entries in an index `look` found changed inside."""
        return {
            path for parts in self._found if parts.staged for path in parts.staged.changed_paths()
        }

    def holds_submodules(self) -> bool:
        return any(parts.staged and parts.staged.holds_submodules for parts in self._found)

    def clashes(self, changes: dict[str, Changes]) -> list[str]:
        """What both sides have changed, or one has changed and the other has built on."""
        found: set[str] = set()
        for checkout in (parts.checkout for parts in self._found):
            own, shared = changes[checkout.path], changes[checkout.repository]
            found |= {name for name in own.host & own.inside if not name.startswith(_PASSING)}
            heads = (side.get(checkout.at("HEAD")) for side in (self.sides.host, self.sides.inside))
            branches = {dirs.line(head).removeprefix("ref: ") for head in heads}
            theirs = own.host & {"HEAD", "index"} | shared.host & branches
            ours = own.inside & {"HEAD", "index"} | shared.inside & branches
            found |= theirs | ours if theirs and ours else set()
        return sorted(found)

    def await_locks(self, changes: dict[str, Changes]) -> list[str]:
        """Returns those that git on the host still holds on what the sandbox has changed."""
        deadline = time.monotonic() + _PATIENCE
        names = [
            (path, n.rpartition(" ")[2]) for path, each in changes.items() for n in each.inside
        ]
        locks = [f"{join(path, name)}.lock" for path, name in names]
        while (locks := list(filter(self.sides.host.stat, locks))) and time.monotonic() < deadline:
            time.sleep(0.01)
        return locks

    def _push(self, with_objects: bool = True) -> None:
        host, busy = self.sides.host, None
        for checkout, _, _, parts in self._found:
            if checkout.is_new and self._kind(checkout.path) is None:
                self._make_on_host(checkout)
            elif not self._is_intact(checkout.repository):  # `rm -rf` has begun since `look`
                continue
            if with_objects and checkout.path == checkout.repository:
                for why in self._copier(checkout, outward=True).copy():
                    self._run.fail(f"in {checkout.shown('')}, {why}, so the host does not get it")
            for part in parts:
                try:
                    part.push()
                except BusyError as error:  # an editor's lock on the index must not hold up a ref
                    busy = error
                    if not isinstance(part, Index):
                        raise
        for path in self._removed:
            host.remove(path)
            host.prune(path.rpartition("/")[0], path.rpartition("/worktrees/")[0])
            self._drop(path)
        if busy:
            raise busy

    def _pull(self) -> None:
        inside = self.sides.inside
        for checkout, plain, _, parts in self._found:
            if self._kind(checkout.path) is None:
                self._make_inside(checkout)
                plain.lock_if_foreign()
            is_repository = checkout.path == checkout.repository
            if is_repository and not self.layout.lent_at(checkout.path):
                self._copier(checkout, outward=False).copy()
            for part in parts:
                part.pull()
            if is_repository and inside.is_unseen:
                for name in "hooks", "info", "refs/heads", "refs/tags":
                    if not inside.stat(checkout.at(name)):
                        inside.make_folder(checkout.at(name))

    def _copier(self, checkout: Checkout, outward: bool) -> objects.Objects:
        if (key := (checkout.path, outward)) not in self._objects:
            source, target = self.sides.host, self.sides.inside
            source, target = (target, source) if outward else (source, target)
            made = objects.Objects(source, key[0], target, key[0], checkout.algorithm)
            made.is_trusted = not outward
            self._objects[key] = made
        return self._objects[key]

    # The checkouts

    def _kind(self, path: str) -> str | None:
        kind: str | None = self.sides.base.get(f"checkout:{path}")
        return kind

    def _is_intact(self, repository: str) -> bool:
        needed = (join(repository, name) for name in (files.MARKER, "objects", "refs"))
        return self._kind(repository) is None or all(map(self.sides.inside.stat, needed))

    def _make_inside(self, checkout: Checkout) -> None:
        self.sides.inside.make_folder(checkout.path)
        if checkout.path == checkout.repository:
            self._furnish(checkout, [])
        self.sides.remember(f"checkout:{checkout.path}", _HOSTS)

    def _furnish(self, checkout: Checkout, alternates: list[str]) -> None:
        inside = self.sides.inside
        for name in "objects/pack", "refs":
            inside.make_folder(checkout.at(name))
        if lent := self.layout.lent_at(checkout.path):
            text = "".join(f"{line}\n" for line in [*alternates, f"{lent}/objects"])
            inside.put(checkout.at(objects.ALTERNATES), os.fsencode(text))
        inside.put(checkout.at(files.MARKER), b"This is the sandbox's copy of the repository.\n")

    def _make_on_host(self, checkout: Checkout) -> None:
        host = self.sides.host
        if checkout.path == checkout.repository:
            for name in "objects", "refs":
                host.make_folder(checkout.at(name))
            borrowed = objects.alternates(self.sides.inside, checkout.path)
            objects.take_over(borrowed, self._layouts, host, checkout.path)
            self._furnish(checkout, borrowed)
        else:
            host.put(checkout.at("commondir"), b"../..\n")
        self.sides.remember(f"checkout:{checkout.path}", _NEW)
        self.sides.save()

    def _drop(self, path: str) -> None:
        """Forget a linked checkout, as another may get its name."""
        for key in [key for key in self.sides.base if within(key.rpartition(":")[2], path)]:
            self.sides.remember(key, None)
        self.sides.memory.unlink(Index.base_of(path))
        self._parts = {p: parts for p, parts in self._parts.items() if not within(p, path)}
        self._objects = {k: made for k, made in self._objects.items() if not within(k[0], path)}

    def _parts_of(self, checkout: Checkout) -> _Parts:
        if known := self._parts.get(checkout.path):
            known.checkout.tree = checkout.tree
            return known
        is_main, sides = checkout.path == checkout.repository, self.sides
        parts: list[Part] = [Config(checkout, "config")] if is_main else []
        parts += [Config(checkout, "config.worktree")] if checkout.is_own else []
        side, refs = sides.inside if checkout.is_new and is_main else sides.host, None
        if side.stat(join(checkout.repository, "reftable")) or self._is_new_with_tables(checkout):
            from nsbox.workspace.live_git.tables import Tables

            parts.append(Tables(checkout, lambda why: self.give_up(checkout.repository, why)))
        elif is_main or checkout.is_own:
            refs = Refs(checkout)
            parts += refs, Logs(checkout, refs)
        plain, index = files.Files(checkout, refs), Index(checkout) if checkout.is_own else None
        parts += [plain, index] if index else [plain]
        return self._parts.setdefault(checkout.path, _Parts(checkout, plain, index, parts))

    def _is_new_with_tables(self, checkout: Checkout) -> bool:
        is_new = self._kind(checkout.repository) != _HOSTS and checkout.is_new
        return is_new and bool(self.sides.inside.stat(join(checkout.repository, "reftable")))

    def _checkouts(self) -> list[Checkout]:
        found: list[Checkout] = []
        pending = [""]
        while pending and len(found) < _MOST_CHECKOUTS:
            if main := self._repository(pending.pop()):
                for checkout in main, *self._linked(main):
                    found.append(checkout)
                    pending += self._modules(checkout) if checkout.is_own else ()
        return found

    def _repository(self, path: str) -> Checkout | None:
        sides, kind = self.sides, self._kind(path)
        sides.watched.add(path)
        is_on_host = dirs.is_repository(path, sides.host)
        if kind is None and is_on_host:
            if not is_plain(sides.host, path):
                return None
            kind = _PARTED if path and sides.inside.stat(path) else None
        elif kind is None:
            if not self._may_adopt(path):
                return None
        elif not (sides.host.stat(join(path, "objects")) and self._is_intact(path)):
            kind = _PARTED
        if kind == _PARTED:
            sides.remember(f"checkout:{path}", _PARTED)
            return None
        is_new = kind == _NEW or (kind is None and not is_on_host)
        algorithm = objects.algorithm_of(sides.inside if is_new else sides.host, path)
        checkout = Checkout(sides, path, path, algorithm)
        checkout.tree, checkout.is_new = self._main_tree(path), is_new
        checkout.is_own = bool(path or checkout.tree) or not self.layout.is_outside
        return checkout

    def _may_adopt(self, path: str) -> bool:
        """Not over any folder of the host's, and not while it is being cloned."""
        inside = self.sides.inside
        self.sides.watched.update(join(path, name) for name in ("HEAD", "index"))
        is_ready = dirs.is_repository(path, inside) and inside.stat(join(path, "index"))
        is_sound = path.isprintable() and is_plain(inside, path) and self._has_head(path)
        return bool(path and is_ready and is_sound) and not self.sides.host.stat(path)

    def _has_head(self, path: str) -> bool:
        return vetting.is_head(dirs.line(self.sides.inside.get(join(path, "HEAD"))))

    def _main_tree(self, path: str) -> str | None:
        git = os.path.normpath(os.path.join(self.layout.git, path))
        named = dirs.setting(self.sides.host.get(join(path, "config")), "core.worktree")
        if named is None and os.path.basename(git) != ".git":
            return None
        return self._in_workspace(os.path.join(git, named or ".."))

    def _in_workspace(self, path: str) -> str | None:
        real = os.path.realpath(path) if "\0" not in path else ""
        return real if within(real, self.layout.workspace) else None

    def _linked(self, main: Checkout) -> Iterator[Checkout]:
        sides = self.sides
        sides.watched.add(top := main.at("worktrees"))
        paths = {path for side in (sides.host, sides.inside) for path in dirs.subfolders(side, top)}
        for path in sorted(paths)[:_MOST_CHECKOUTS]:
            kind, on_host = self._kind(path), bool(sides.host.stat(path))
            sides.watched.add(path)
            checkout = Checkout(sides, path, main.path, main.algorithm)
            checkout.is_new = kind == _NEW
            if on_host:
                back = dirs.line(sides.host.get(join(path, "gitdir")))
                folder = os.path.join(self.layout.git, path, os.path.dirname(back))
                checkout.tree = self._in_workspace(folder) if back else None
                checkout.is_own = kind == _NEW or checkout.tree is not None
            if kind is None and not on_host:
                checkout.is_new = True
                if self._is_new_worktree(checkout):
                    yield checkout
            elif kind is None:  # unless it is being made, or both sides have taken the name
                if sides.host.stat(join(path, "commondir")) and not sides.inside.stat(path):
                    yield checkout
            elif not on_host:
                sides.inside.remove(path)
                self._drop(path)
            elif sides.inside.stat(join(path, "HEAD")) or not sides.base.get(f"files:{path}"):
                if kind == _NEW and not checkout.tree:
                    checkout.tree = files.working_tree(
                        checkout, sides.inside.get(join(path, "gitdir"))
                    )
                yield checkout
            elif checkout.tree and not os.path.lexists(f"{checkout.tree}/.git"):
                self._removed += [] if sides.inside.stat(path) else [path]

    def _is_new_worktree(self, checkout: Checkout) -> bool:
        """One outside the workspace is gone with the sandbox."""
        inside = self.sides.inside
        checkout.tree = files.working_tree(checkout, inside.get(checkout.at("gitdir")))
        is_ready = inside.stat(checkout.at("commondir")) and self._has_head(checkout.path)
        is_ready = is_ready and inside.get(checkout.at("locked")) != b"initializing\n"
        return bool(checkout.tree and is_ready and checkout.path.isprintable())

    def _modules(self, checkout: Checkout) -> Iterator[str]:
        """A submodule's name can have slashes. No repository lies within another's own files."""
        sides, pending = self.sides, [checkout.at("modules")]
        for _ in range(_MOST_CHECKOUTS):
            if not pending:
                break
            sides.watched.add(folder := pending.pop())
            below = {
                p for side in (sides.host, sides.inside) for p in dirs.subfolders(side, folder)
            }
            for path in sorted(below):
                if self._kind(path) or any(
                    side.stat(join(path, "HEAD")) for side in (sides.host, sides.inside)
                ):
                    yield path
                else:
                    pending.append(path)

    # The end

    def give_up(self, repository: str, why: str) -> None:
        from nsbox.workspace.live_git import export

        advice = export.advice(self.sides, repository)
        self._run.fail("; ".join(filter(None, [why, advice])))

    def withhold(self, why: str) -> bool:
        """Leave the host as it is, and keep the commits. Returns whether they are safe."""
        from nsbox.workspace.live_git import export

        found = sorted({parts.checkout.repository for parts in self._found} | {""})
        try:
            trees.unlock_all(self.sides.inside, "")
            advice = [export.advice(self.sides, repository) for repository in found]
        except FAULTS:
            try:
                os.rename(self.private, kept := self._run.place_for("repository"))
            except OSError:
                self._run.fail(f"{why}; the sandbox's copy is in {self.private}")
                return False
            advice = [f"the sandbox's copy, in which git is not safe to run, is kept in {kept}"]
        self._run.fail("; ".join(filter(None, [why, *advice])))
        return True

    def report(self, is_over: bool) -> None:
        """On what has not crossed. Once the sandbox is over, that is kept."""
        run, inside = self._run, self.sides.inside
        for key, kind in self.sides.base.items():
            if kind == _PARTED and key.startswith("checkout:"):
                path = key.partition(":")[2]
                name = os.path.join(self.layout.git, path).rstrip("/")
                run.warn(
                    f"the repository {name} was removed or replaced on one side, so nothing "
                    "crosses any more; the host's is as the host left it"
                )
                if is_over and is_dir(inside.stat(join(path, "objects"))):
                    from nsbox.workspace.live_git import export

                    if advice := export.advice(self.sides, path):
                        run.fail(f"the sandbox's {name} has commits that the host lacks; {advice}")
        for tree in self._strays():
            run.warn(
                f"the worktree {tree} is outside the workspace, so the host gets only its "
                "branch; add it within the workspace, or on the host"
            )
        for checkout, plain, _, _ in self._found:
            if names := plain.left_inside():
                for name in names if is_over else ():
                    run.take(inside, checkout.at(name), checkout.shown(name))
                run.warn(
                    f"the host does not get {listed([checkout.shown(name) for name in names])}, "
                    f"as that could make its git run code; at the end it is kept in {run.kept}"
                )

    def _strays(self) -> Iterator[str]:
        """The working trees of the checkouts that exist only inside, as the sandbox names them."""
        inside, found = self.sides.inside, {parts.checkout.path for parts in self._found}
        for repository in sorted({parts.checkout.repository for parts in self._found}):
            for path in dirs.subfolders(inside, join(repository, "worktrees")):
                if path not in found and not self.sides.host.stat(path):
                    tree = os.path.dirname(dirs.line(inside.get(join(path, "gitdir"))))
                    if os.path.isabs(tree) and tree.isprintable() and not self.layout.on_host(tree):
                        yield tree[:200]

    def checkouts(self) -> list[str]:
        """The host paths of those that `look` found, and that belong to the workspace."""
        paths = (parts.checkout.path for parts in self._found if parts.checkout.is_own)
        return [os.path.normpath(os.path.join(self.layout.git, path)) for path in paths]
