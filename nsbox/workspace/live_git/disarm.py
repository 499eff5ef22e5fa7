"""Taking out of a new repository whatever would make the host's git run code."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator

from nsbox.git import config as git_config
from nsbox.git import dirs
from nsbox.system.folder_handle import is_dir, join
from nsbox.system.linux.paths import birth_time
from nsbox.system.paths import rebase, within
from nsbox.workspace.live_git import config, layout, objects, trees, vetting
from nsbox.workspace.live_git.index import Content
from nsbox.workspace.live_git.layout import Layout
from nsbox.workspace.live_git.runs import Run, listed
from nsbox.workspace.live_git.side import BusyError, RefusedError, Side

# A bare repository may share its folder with files that are not git's.
_GITS = re.compile(
    r"[A-Z_]*(HEAD|MSG|MERGE|BISECT|NOTES)[A-Z_]*|index|sharedindex\..*|config(\.worktree)?|shallow"
    r"|packed-refs|gc\.(log|pid)|commondir|gitdir|locked|hooks|info|objects|refs|reftable|logs|lfs"
    r"|worktrees|modules|rebase-merge|rebase-apply|sequencer|rr-cache|branches|remotes",
    re.IGNORECASE,
)
_STATE_FILES = (
    *("rebase-merge/git-rebase-todo", "rebase-merge/strategy", "rebase-apply/apply-opt"),
    *("sequencer/todo", "sequencer/opts", "BISECT_START"),
)


def search(side: Side, top: str = "") -> Iterator[str]:
    """The folders that may be or hold a repository. It opens those that the command closed."""
    trees.unlock_way(side, top)
    pending = [top]
    while pending:
        folder = pending.pop()
        try:
            trees.unlock(side, folder)
            names = side.names(folder)
        except PermissionError:  # another user's, so the command could not write there
            continue
        except OSError:  # too deep, which is then reported
            yield folder
            continue
        if {".git", "head"} & set(map(str.lower, names)):
            yield folder
        pending += [join(folder, n) for n, is_folder in names.items() if is_folder and n != ".git"]


def identity(side: Side, path: str) -> str | None:
    """It stays when the host moves the file, and no new file has it."""
    if not (info := side.stat(path)):
        return None
    with side.dir(path, os.O_PATH | os.O_NOFOLLOW) as fd:
        return f"{info.st_ino} {birth_time(fd)}"


class Disarmer:
    def __init__(
        self, run: Run, side: Side, top: str, workspace: tuple[str, str], layouts: list[Layout]
    ) -> None:
        """`top` is where the side lies, or is going to, on the host.

        `workspace` is that folder's path on the host and in the sandbox.
        """
        self._run, self._side, self._top, self._layouts = run, side, top, layouts
        self._workspace, self._dest = workspace
        self._checkouts: set[str] = set()  # the host paths to which a `.git` file may lead
        self._guarded = [each.git for each in layouts]  # no sandbox writes to these
        self._taken: list[str] = []
        self._is_over = False

    def _host_path(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._top, path))

    def disarm(
        self, folders: Iterable[str], known: set[str], checkouts: Iterable[str], is_over: bool
    ) -> None:
        """`known` are the identities of what was there before, and `checkouts` are safe."""
        self._checkouts, self._is_over = set(checkouts), is_over
        pointers: list[str] = []
        for folder in dict.fromkeys(folders):
            try:
                for each in self._opened(folder):
                    pointers += self._folder(each, known)
            except OSError as error:
                self._give_up(folder, error)
        for git in dict.fromkeys(pointers):
            try:
                self._pointer(git)
            except RefusedError:
                self._take(git)
            except OSError as error:
                self._give_up(git.rpartition("/")[0], error)
        if self._taken:
            self._run.warn(
                f"took {listed(self._taken)} out of a new repository, as that could make the "
                f"host's git run code; it is kept in {self._run.kept}",
                again=True,
            )

    def _folder(self, folder: str, known: set[str]) -> list[str]:
        """Returns its `.git`, if that is a new file."""
        side = self._side
        info = side.stat(git := join(folder, ".git"))
        found = {git: git} if is_dir(info) else {}  # each with what makes it a repository
        found |= {folder: join(folder, "HEAD")} if dirs.is_repository(folder, side) else {}
        for path, mark in found.items():
            if identity(side, path) in known:
                self._checkouts.add(self._host_path(path))
                self._guarded.append(self._host_path(path))
                continue
            try:
                self._repository(path)
            except (OSError, RefusedError, BusyError, ValueError, RecursionError):
                self._take(mark)
        return [git] if info and not is_dir(info) and identity(side, git) not in known else []

    def _give_up(self, folder: str, error: OSError) -> None:
        self._run.fail(
            f"do not run git in {self._host_path(folder)}, which cannot be disarmed: "
            f"{error.strerror}"
        )

    def _opened(self, folder: str) -> Iterable[str]:
        if os.access(os.path.join(self._side.path, folder), os.R_OK | os.X_OK):
            return [folder]
        try:
            return list(search(self._side, folder))
        except PermissionError:  # another user's
            return []

    def _name(self, path: str) -> str:
        return self._host_path(path).removeprefix(f"{self._workspace}/")

    def _take(self, path: str) -> None:
        self._run.take(self._side, path, self._name(path))
        self._taken.append(self._name(path))

    def _replace(self, path: str, new: bytes | None, what: str = "") -> None:
        self._run.take(self._side, path, self._name(path))
        self._taken.append(f"{what} in {self._name(path)}" if what else self._name(path))
        if new is not None:
            self._side.put(path, new)

    def _repository(self, top: str) -> None:
        side, pending = self._side, [(top, top)]
        while pending:
            path, repository = pending.pop()
            self._take_links(path)
            self._checkout(path, repository)
            self._checkouts.add(self._host_path(path))
            if path == repository:
                pending += [(each, path) for each in dirs.linked_checkouts(side, path)]
            folders = dirs.subfolders(side, join(path, "modules"))
            while folders:
                if side.stat(join(folder := folders.pop(), "HEAD")):
                    pending.append((folder, folder))
                else:
                    folders += dirs.subfolders(side, folder)

    def _take_links(self, checkout: str) -> None:
        """Git writes through a link, and waits at a pipe."""
        side = self._side
        trees.unlock_way(side, checkout)
        is_all_gits = ".git" in checkout.split("/")
        pending = [
            join(checkout, n) for n in side.names(checkout) if is_all_gits or _GITS.fullmatch(n)
        ]
        while pending:
            if not (info := side.stat(path := pending.pop())):
                continue
            trees.unlock(side, path)
            if not (is_dir(info) or stat.S_ISREG(info.st_mode)):
                self._take(path)
            elif is_dir(info) and not re.fullmatch(r"(.*/)?objects/[0-9a-f]{2}", path):
                pending += [join(path, name) for name in side.names(path)]

    def _checkout(self, path: str, repository: str) -> None:
        side = self._side
        for name in side.names(hooks := join(path, "hooks")):
            if not name.endswith(".sample"):
                self._take(join(hooks, name))
        for name in "config", "config.worktree":
            self._config(path, name)
        common = side.get(each := join(path, "commondir"))
        if common is not None and (path == repository or common != b"../..\n"):
            self._replace(each, None if path == repository else b"../..\n")
        if path != repository:
            self._way_back(path)
        self._alternates(path)
        for name in _STATE_FILES:
            data = side.get(each := join(path, name))
            if data is not None and (new := vetting.disarmed(name, data)) != data:
                self._replace(each, new, "a command")
        algorithm = objects.algorithm_of(side, repository)
        for name in side.names(path):
            is_index = name.lower() == "index" or name.lower().startswith("sharedindex.")
            if is_index and not Content(side.get(each := join(path, name)), algorithm).is_safe():
                self._take(each)
        conflicted = side.get(each := join(path, "MERGE_RR")) or b""
        if re.search(rb"(?i)[\t/](/|\.\.|\.git)", conflicted):  # `git rerere` rewrites those paths
            self._take(each)

    def _on_host(self, folder: str, named: str) -> str | None:
        """What a path leads to that git in the sandbox wrote in that folder. It has no link."""
        start = rebase(self._host_path(folder), self._workspace, self._dest)
        path = os.path.normpath(os.path.join(start, named))
        found = next(filter(None, (each.on_host(path) for each in self._layouts)), None)
        found = found or layout.in_workspace(path, self._workspace)
        return found if found and named.isprintable() and found == os.path.realpath(found) else None

    def _config(self, checkout: str, name: str) -> None:
        if (content := self._side.get(path := join(checkout, name))) is None:
            return

        def is_inside(named: str) -> bool:
            tree = self._on_host(checkout, named)
            as_host_sees = os.path.realpath(os.path.join(self._host_path(checkout), named))
            return tree == as_host_sees and within(as_host_sees, self._workspace)

        new, refused = config.only(content, lambda entry: git_config.is_harmless(entry, is_inside))
        if refused:
            self._replace(path, new, listed([key[:80] for key in refused]))

    def _way_back(self, checkout: str) -> None:
        """`git worktree remove` and `repair` act on the folder that this file names."""
        if (data := self._side.get(path := join(checkout, "gitdir"))) is None:
            return
        folder, name = os.path.split(dirs.line(data))
        tree = self._on_host(checkout, folder) if name == ".git" else None
        if not (tree and within(tree, self._workspace)):
            if self._is_over:
                self._side.unlink(path)  # it was in the sandbox's own folders
        elif self._is_over and os.path.isabs(folder) and folder != tree:
            self._side.put(path, os.fsencode(f"{tree}/.git\n"))

    def _alternates(self, repository: str) -> None:
        side = self._side
        if side.stat(path := join(repository, "objects/info/http-alternates")):
            self._take(path)
        if lines := objects.alternates(side, repository):
            others = objects.take_over(lines, self._layouts, side, repository)
            if others:
                self._take(join(repository, objects.ALTERNATES))
            else:
                side.unlink(join(repository, objects.ALTERNATES))

    def _pointer(self, path: str) -> None:
        folder = path.rpartition("/")[0]
        trees.unlock_way(self._side, path)
        named = layout.target_of(self._side.get(path))
        if named is None:
            self._take(path)
            return
        tree = self._host_path(folder)
        real = os.path.realpath(spelled := os.path.join(tree, named))
        is_plain = real == os.path.normpath(spelled)
        kinds = "modules", "worktrees"
        is_guarded = any(within(real, f"{git}/{kind}") for git in self._guarded for kind in kinds)
        if is_plain and is_guarded and not os.path.lexists(real):
            return  # a sandbox is making it, and it has not crossed yet
        is_hosts = is_guarded or not within(real, self._workspace)
        if is_plain and is_hosts and layout.pointing_back(real, tree):
            return
        if (target := self._on_host(folder, named)) not in self._checkouts:
            self._take(path)
        # Until the end the sandbox needs its own spelling, if that leads nowhere on the host.
        elif (not is_plain or real != target) and (self._is_over or os.path.lexists(real)):
            self._side.put(path, os.fsencode(f"gitdir: {target}\n"))
