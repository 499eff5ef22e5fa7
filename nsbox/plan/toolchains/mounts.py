"""The toolchains' part of a plan: variables first, and mounts once the user's own are placed."""

from __future__ import annotations

import os

from nsbox.plan.binds import Bind, Binds
from nsbox.plan.toolchains import locales, virtualenvs
from nsbox.plan.toolchains.choices import Choices
from nsbox.plan.toolchains.discovery import Survey
from nsbox.plan.tree import Tree
from nsbox.policy.environment import HOME, PATH
from nsbox.policy.host_paths import untrusted_folders
from nsbox.policy.model import Policy
from nsbox.system import folders
from nsbox.system.paths import host_link, rebase, trace, within

# Launchers use these before PATH, so they are followed too.
_LEADING = "JAVA_HOME", "GOROOT"
_PREFIXES = (
    *(*_LEADING, "VIRTUAL_ENV", "CONDA_PREFIX", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME"),
    *("KOTLIN_HOME", "SCALA_HOME", "GROOVY_HOME", "CUDA_HOME"),
)
_INSTALLED_INSIDE = ".local/bin", ".cargo/bin", "go/bin"


class Toolchains:
    def __init__(self, policy: Policy, shares: Binds) -> None:
        self.env = locales.variables(hosts_usr=not shares.rootfs)
        self._shares = shares
        self._files: dict[str, bytes] = {}
        self._survey = survey = Survey(untrusted_folders(shares.files))
        if shares.rootfs:  # the host's programs are built for the host's libraries
            return
        path = [entry for entry in os.environ.get("PATH", "").split(":") if entry]
        prefixes = {n: value for n in _PREFIXES if os.path.isabs(value := os.environ.get(n, ""))}
        for entry in *path, *(f"{prefixes[name]}/bin" for name in _LEADING if name in prefixes):
            if os.path.isabs(entry):
                survey.add_folder(entry)
        workspace = shares.workspace.real if shares.workspace else None
        if workspace:
            named = [os.path.realpath(share.source) for share in shares.files.read_only]
            for venv, home in virtualenvs.add(survey, workspace, path):
                if not (shares.files.python or any(within(home, top) for top in named)):
                    shares.warnings.append(
                        f"the interpreter of {venv} is none of your toolchains, so it is not "
                        "shown; if you trust it, put its folder on PATH"
                    )
        choices = Choices(survey, workspace)
        self._files = choices.files
        self.env |= choices.env | {n: os.environ[n] for n in ["GOTOOLCHAIN"] if n in os.environ}
        for name, prefix in prefixes.items():
            way = survey.trace(f"{prefix}/bin")
            if way and (survey.covers(way.real) or survey.is_untrusted(way.real)):
                survey.links |= way.links
                self.env[name] = self._inside(prefix)
        path = [*map(self._inside, path), *PATH.split(":")]
        if not policy.process.executables:  # whose names must not lead to what a sandbox wrote
            path += (f"{HOME}/{folder}" for folder in _INSTALLED_INSIDE)
        self.env["PATH"] = ":".join(dict.fromkeys(path))

    def _inside(self, path: str) -> str:
        workspace, dest = self._shares.workspace, self._shares.workspace_dest
        moved = workspace and within(path, workspace.real)
        return rebase(path, workspace.real, dest) if workspace and moved else path

    def place(self, tree: Tree) -> None:
        shares, links = self._shares, self._survey.links
        own = *folders.state(), *folders.user_config(), folders.SYSTEM_CONFIG
        closed = tuple(f"{os.path.realpath(path)}/" for path in (*own, *shares.files.hidden))
        for path in self._survey.entries():
            if f"{path}/".startswith(closed) or not self._is_vacant(tree, path):
                continue
            if (target := host_link(path)) is not None:
                links[path] = target
            elif os.path.isdir(path) or os.path.isfile(path):  # never a socket
                # Not resolved again: opening it refuses a link that has come since.
                shares.show(tree, Bind(trace(path, lambda entry: None), path, writable=False))
        if links and (home := os.path.expanduser("~")) != self._survey.home and home[0] == "/":
            links.setdefault(home, self._survey.home)  # in case the link is /home, which is taken
        for path, target in links.items():
            if self._is_vacant(tree, path) and tree.is_free(path):
                tree.add("link", path, os.fsencode(target))
        for path, content in self._files.items():
            if tree.is_free(path):
                tree.add("file", path, content)

    def _is_vacant(self, tree: Tree, path: str) -> bool:
        """What the policy has put at a path wins."""
        if path.startswith(("/proc/", "/sys/", "/dev/")) or tree.in_base(path):
            return False
        over = tree.mount_over(path)
        scratch = over in self._shares.files.tmpfs and over != path
        return (not over or (scratch and not self._shares.on_host(over))) and tree.resolve(
            path
        ) == path
