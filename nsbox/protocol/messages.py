"""The plain data that passes between the caller, the supervisor and init. Types only.

Paths and arguments for the sandbox are bytes, so that no process depends on another's locale.
"""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

# One step in building the root: (kind, path in the sandbox, *arguments).
#   ("file", path, content[, mode])     ("link", path, target)
#   ("folder", path)     for a mount to come
#   ("tmpfs", path, flags, options)     ("proc", path)               ("devpts", path)
#   ("bind", path, source, flags, opener)
#   ("pin", path)        cannot be renamed or removed
#   ("freeze", path)     read-only
#   ("mask", path)       empty and read-only, links followed, skipped if absent
Op: TypeAlias = tuple[Any, ...]

# Who opens a bind's source when the caller is root: init, or the supervisor, which can reach into
# other users' folders ("plain") and can also show the owner's files as the sandbox user's ("map").
# "own" is "map" where the file system allows it, and else "plain".
# "guest" is "map", unless the source has come to be root's since the plan was made.
# "stage" is the workspace, whose changes go to the plan's `Stage`.
Opener: TypeAlias = Literal["init", "plain", "map", "own", "guest", "stage"]

# "buffer" is fed or captured by the supervisor; "stdout" makes stderr share that pipe.
Stream: TypeAlias = Literal["buffer", "pipe", "terminal", "stdout"]

# "read" or "write", the working directory, a path, and the most bytes to copy.
Task: TypeAlias = tuple[str, bytes, bytes, int]

Label: TypeAlias = tuple[Literal["apparmor", "selinux"], bytes]

# How to answer the calls that reach the supervisor: for each number its rules, as (conditions,
# errno, type, severity, why, hint, whether it is the policy's own and not an always-blocked one);
# the errno for a call that matches none; each number's name.
RefusalRule: TypeAlias = tuple[list[tuple[int, str, int, int]], int, str, str, str, str, bool]
Refusals: TypeAlias = tuple[dict[int, list[RefusalRule]], int, dict[int, str]]


class Runtime(TypedDict):
    """How to run the command under gVisor. See `nsbox.plan.gvisor`."""

    source: bytes  # of a module whose `main` takes the place of the exec
    program: str
    flags: list[str]
    bundles: str
    state: str
    memory: int | None
    filter: bytes  # the command's own, where `Command` has the one on runsc
    guest: dict[str, Any]  # the rest of what confines it within gVisor


class Command(TypedDict):
    """What holds for each command in a sandbox, unless its order says otherwise."""

    env: list[bytes]
    cwd: bytes
    umask: int
    filter: bytes | None
    task_filter: NotRequired[bytes]  # in a lasting sandbox, for reading and writing files
    executables: list[bytes] | None
    label: Label | None
    runtime: NotRequired[Runtime]


class Limits(TypedDict):
    timeout: float | None
    cpu_time: float | None
    cpus: float | None
    cpuset: tuple[int, ...] | None
    memory: int | None
    memory_reservation: int | None
    pids: int | None
    open_files: int | None
    open_files_hard: int | None
    stack: int | None
    stack_hard: int | None
    io_bandwidth: int | None
    iops: int | None
    max_output: int | None
    pad_time: float | None
    max_file_size: int | None
    max_total_size: int | None
    max_inodes: int | None


class Stage(TypedDict):
    """Where the workspace's changes go: `folder`/files, an overlay's upper layer or a copy."""

    folder: bytes
    overlay: bool
    baseline: tuple[int, int]  # the bytes and entries that are there at the start
    since: int  # the wall clock in ns: anything changed later has a later ctime


class Response(TypedDict):
    refusals: bytes  # a marshalled Refusals, which most runs never need
    max_violations: int | None
    rules: list[tuple[str, str | None, str | None, int | None]]  # action, type, severity, threshold
    distinct: bool  # whether a command's repeats of an always-blocked call count once
    chmods: list[str]  # the calls by which a folder may be made setgid: see supervisor.setgid
    learning: NotRequired[bytes]  # only from `nsbox learn`: see supervisor.recorder


class AuditLog(TypedDict):
    folder: str
    max_size: int | None
    keep: int | None


class Witness(TypedDict):
    """What to record of a run, and whom to tell."""

    log: AuditLog | None
    syslog: str | None
    quarantine: str | None
    state: str | None
    tell_caller: bool
    about: dict[str, Any]  # the details of SANDBOX_CREATED
    secrets: list[str]  # the values of variables, which no record may hold
    approved: list[dict[str, Any]]
    policy: dict[str, Any]


class Plan(TypedDict):
    """A sandbox."""

    id: str
    namespaces: list[str]  # none at level 0
    network: Any  # see plan.network
    uid: int
    gid: int
    hostname: str
    root: list[Op]
    masks: list[Op]
    hidden: list[bytes]  # in a staged workspace, whether or not they exist
    watched: list[bytes]  # live binds whose disks the command must not fill
    counted: list[bytes]  # folders whose growth counts towards the quota, like a stage's
    show_cgroup: bool
    shares_nothing: bool  # no file or port of the user's, so its teardown concerns nobody
    stamp: str  # differs if the files that its binds show may have been replaced
    stage: Stage | None
    command: Command
    limits: Limits
    inner_limits: NotRequired[dict[str, tuple[Any, str | None]]]  # the runtime's, as in Outcome
    required: list[str]  # the limits that have no fall-back
    chosen: list[str]  # those that have one only with `limit_fallback`
    limit_fallback: bool
    response: Response


class Stdio(TypedDict):
    streams: list[Stream]
    input: bytes  # in the supervisor a large one is a `Spool`
    terminal: tuple[bytes | None, bytes] | None  # struct termios, struct winsize


class Order(TypedDict):
    """A command to run in a sandbox."""

    argv: list[bytes]
    env: list[bytes]
    cwd: bytes
    task: Task | None  # in place of `argv`
    sweep: bool  # in a lasting sandbox: what it leaves running ends with it
    stdio: Stdio
    timeout: float | None
    max_output: int | None
    about: dict[str, Any]  # for the audit log
    secrets: list[str]  # beyond the sandbox's


class Request(TypedDict):
    """What the caller asks of the supervisor."""

    plan: Plan
    witness: Witness
    lasting: bool
    order: Order | None  # for one that is not lasting, unless it is prepared ahead
    expires: float | None  # how long it then waits for its order, or how long a lasting one lasts


class Job(TypedDict):
    """What the supervisor asks of init. The descriptors follow in the order of these counts."""

    isolated: bool
    lasting: bool
    hidden: list[bytes]
    watched: list[bytes]
    counted: list[bytes]
    moulded: bool  # then `root` is only what the mould has left to do
    own_network: bool
    network: Any
    uid: int
    gid: int
    hostname: str
    root: list[Op]
    stage: Stage | None
    quota: tuple[int | None, int | None]  # bytes, entries
    command: Command
    rlimits: list[tuple[int, int, int]]
    affinity: list[int] | None
    cgroups: int
    trees: int


class Berth(TypedDict):
    """What init needs to fork a command's process. Its pipes and then its cgroups come with it."""

    number: int
    tag: bytes  # see launcher.trees
    task: Task | None
    terminal: tuple[bytes | None, bytes] | None
    stdio: list[int | None]  # an index into the pipes, or None for the terminal
    pipes: int


class Outcome(TypedDict):
    """What the supervisor tells the caller."""

    wait_status: int
    ended_by: str | None  # a key of endings.ENDINGS
    exec_status: int  # 126 or 127 if the exec failed, else 0
    exec_error: str
    stdout: bytes
    stderr: bytes
    hit: list[str]  # the limits that the command ran into and survived
    tmpfs: dict[str, tuple[int, int]]  # how full each was at most and at the end, in percent
    usage: dict[str, float | None]
    enforced: dict[str, tuple[Any, str | None]]  # limit: (value, mechanism)
    violations: list[dict[str, Any]]
    unlisted_violations: dict[str, int]  # by severity
    not_on_whitelist: list[str]  # the refused calls that allow_syscalls would allow
    alert: str | None
    warnings: list[str]
    chain_head: str
    fallback: str | None  # why some limits are weaker than usual
    idle_after: int | None  # if a lasting sandbox has no process left: how many orders it has had
    network: dict[str, Any]
