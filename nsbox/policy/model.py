"""Every setting, declared once. Keywords, flags and the reference all follow from these classes."""

from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from nsbox import text
from nsbox.policy import values
from nsbox.policy.values import Kind, Share, Tmpfs

_MIB = 1 << 20


class About(NamedTuple):
    kind: Kind
    help: str
    flags: tuple[str, ...] = ()  # unless the keyword, with dashes, is the only one


class _Section(msgspec.Struct, frozen=True, kw_only=True):
    pass


def _default_tmpfs() -> dict[str, Tmpfs]:
    sizes = {"/tmp": 100, "/var/tmp": 50, "/home/sandbox": 64, "/dev/shm": 64, "/run": 16}
    return {path: Tmpfs(size * _MIB) for path, size in sizes.items()}


class Filesystem(_Section, frozen=True):
    workspace: Annotated[
        str | None,
        About(values.FOLDER, "A folder to show at /workspace and start in.", ("-w", "--workspace")),
    ] = None
    workspace_mode: Annotated[
        str,
        About(values.choice("rw", "ro"), "Whether the command may change the workspace."),
    ] = "rw"
    read_only: Annotated[
        tuple[Share, ...],
        About(values.SHARES, "A host path to show read-only.", ("--ro",)),
    ] = ()
    read_write: Annotated[
        tuple[Share, ...],
        About(values.SHARES, "A host path that the command may change.", ("--rw",)),
    ] = ()
    hidden: Annotated[
        tuple[str, ...],
        About(values.PATHS, "A host or sandbox path to show as empty.", ("--hide",)),
    ] = ()
    python: Annotated[
        str | None,
        About(values.INTERPRETER, "A Python to show, with its virtualenv, and put first on PATH."),
    ] = None
    rootfs: Annotated[
        str | None,
        About(values.FOLDER, "A folder to use as the root, in place of the host's /usr."),
    ] = None
    tmpfs: Annotated[
        dict[str, Tmpfs],
        About(values.TMPFS, "A private, writable folder in memory, or a new size for one."),
    ] = msgspec.field(default_factory=_default_tmpfs)


class Process(_Section, frozen=True):
    env: Annotated[
        dict[str, str],
        About(values.ENV, "A variable to set. A bare name passes on yours.", ("-e", "--env")),
    ] = {}
    cwd: Annotated[
        str | None,
        About(values.SANDBOX_FOLDER, "Where to start, in the sandbox."),
    ] = None


class Resources(_Section, frozen=True):
    timeout: Annotated[
        float | None,
        About(values.TIME, "Wall time. On an interactive terminal the default is none."),
    ] = 120.0
    cpu_time: Annotated[
        float | None,
        About(values.TIME, "CPU time of all processes together."),
    ] = None
    cpus: Annotated[
        float | None,
        About(values.CPUS, "The share of CPU, in cores."),
    ] = 1.0
    memory: Annotated[
        int | None,
        About(values.size(_MIB), "Memory of all processes and tmpfs files together. No swap."),
    ] = 512 * _MIB
    pids: Annotated[
        int | None,
        About(values.count(1, 1 << 22), "Processes and threads at one time."),
    ] = 100
    open_files: Annotated[
        int | None,
        About(values.count(4, 1 << 30), "Open files for each process."),
    ] = 1024
    max_output: Annotated[
        int | None,
        About(values.size(0), "Captured output for each stream. Streamed output has no limit."),
    ] = _MIB
    cgroup_parent: Annotated[
        str | None,
        About(values.CGROUP, "A delegated cgroup to make the sandbox's own below."),
    ] = None


class Policy(_Section, frozen=True):
    """Constructors do not validate: only `layers.resolve` makes one."""

    filesystem: Filesystem
    process: Process
    resources: Resources


class Setting(NamedTuple):
    section: str
    key: str
    keyword: str
    flags: tuple[str, ...]
    kind: Kind
    help: str
    default: Any

    @property
    def flag(self) -> str:
        return self.flags[-1]


SECTIONS: dict[str, type[_Section]] = dict(Policy.__annotations__)


def _settings() -> dict[str, Setting]:
    found = {}
    for section, struct in SECTIONS.items():
        defaults = struct()
        for key, annotation in struct.__annotations__.items():
            about: About = get_args(annotation)[1]
            flags = about.flags or (text.flag(key),)
            default = getattr(defaults, key)
            found[key] = Setting(section, key, key, flags, about.kind, about.help, default)
    return found


SETTINGS = _settings()
