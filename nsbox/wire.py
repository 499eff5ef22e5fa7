"""The plain data that passes between the caller, the supervisor and init. Types only.

Paths and arguments are bytes, so that no process depends on another's locale.
"""

from typing import Any, Literal, TypeAlias, TypedDict

# One step in building the root: (kind, path in the sandbox, *arguments).
#   ("file", path, content)             ("link", path, target)
#   ("tmpfs", path, flags, options)     ("proc", path)               ("devpts", path)
#   ("bind", path, source, flags, opener)
#   ("pin", path)        cannot be renamed or removed
#   ("freeze", path)     read-only
#   ("mask", path)       empty and read-only, links followed, skipped if absent
Op: TypeAlias = tuple[Any, ...]

# Who opens a bind's source when the caller is root: init, or the supervisor, which can reach into
# other users' folders ("plain") and can also show the owner's files as the sandbox user's ("map").
Opener: TypeAlias = Literal["init", "plain", "map"]

# "buffer" is fed or captured by the supervisor; "stdout" makes stderr share that pipe.
Stream: TypeAlias = Literal["buffer", "pipe", "terminal", "stdout"]


class Command(TypedDict):
    argv: list[bytes]
    env: list[bytes]
    cwd: bytes
    umask: int
    filters: list[bytes]


class Limits(TypedDict):
    timeout: float | None
    cpu_time: float | None
    cpus: float | None
    memory: int | None
    pids: int | None
    open_files: int | None
    max_output: int | None


class Plan(TypedDict):
    """What the caller asks of the supervisor."""

    id: str
    namespaces: list[str]
    uid: int
    gid: int
    hostname: str
    root: list[Op]
    masks: list[Op]
    show_cgroup: bool
    command: Command
    limits: Limits
    required: list[str]  # the limits that were asked for, and so have no fall-back


class Stdio(TypedDict):
    streams: list[Stream]
    input: bytes
    terminal: tuple[bytes, bytes] | None  # struct termios, struct winsize


class Job(TypedDict):
    """What the supervisor asks of init. The descriptors follow in the order of these counts."""

    uid: int
    gid: int
    hostname: str
    root: list[Op]
    command: Command
    rlimits: list[tuple[int, int, int]]
    affinity: list[int] | None
    terminal: tuple[bytes, bytes] | None
    stdio: list[int | None]  # an index into the pipes, or None for the terminal
    pipes: int
    cgroups: int
    trees: int


class Outcome(TypedDict):
    """What the supervisor tells the caller."""

    wait_status: int
    ended_by: str | None  # the limit that ended the run
    exec_error: tuple[int, str] | None  # exit status, reason
    stdout: bytes
    stderr: bytes
    hit: list[str]  # the limits that the command ran into and survived
    full: list[str]  # the tmpfs mounts that were full at the end
    usage: dict[str, float | None]
    enforced: dict[str, tuple[float | None, str | None]]  # limit: (value, mechanism)
    fallback: str | None  # why some default limits are not enforced by a cgroup
