"""Every setting, declared once. Keywords, flags, files, the schema and the reference follow."""

from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from nsbox import text
from nsbox.policy import network as kinds
from nsbox.policy import values
from nsbox.policy.values import Kind, ResponseRule, Share, Tmpfs

_MIB = 1 << 20


class About(NamedTuple):
    kind: Kind
    help: str
    flags: tuple[str, ...] = ()  # unless the keyword, with dashes, is the only one
    keyword: str | None = None  # unless it is the key
    level_0: bool = False  # whether it means anything without isolation


class _Section(msgspec.Struct, frozen=True, kw_only=True):
    pass


def _default_tmpfs() -> dict[str, Tmpfs]:
    sizes = {"/tmp": 100, "/var/tmp": 50, "/home/sandbox": 64, "/dev/shm": 64, "/run": 16}
    return {path: Tmpfs(size * _MIB) for path, size in sizes.items()}


class Filesystem(_Section, frozen=True):
    workspace: Annotated[
        str | None,
        About(
            values.FOLDER,
            "A folder to show at /workspace and start in.",
            ("-w", "--workspace"),
            level_0=True,
        ),
    ] = None
    workspace_mode: Annotated[
        str,
        About(
            values.choice("rw", "copy", "live", "direct", "ro", "discard"),
            "Changes reach the folder at the end (rw, copy), at once (live, direct) or never.",
        ),
    ] = "rw"
    same_path: Annotated[
        bool | None,
        About(
            values.OPTIONAL_BOOLEAN,
            "Show the workspace at its host path. Unset, that is a link; false, it is not there.",
        ),
    ] = None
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
    protected: Annotated[
        tuple[str, ...],
        About(
            values.PROTECTED, "A path in the workspace whose changes are withheld.", ("--protect",)
        ),
    ] = ()
    sync: Annotated[
        bool,
        About(
            values.BOOLEAN, "Have the workspace's changes on the disk before they count as applied."
        ),
    ] = True
    undo_size: Annotated[
        int | None,
        About(values.size(0), "The room for a live workspace's snapshots. 0 takes none."),
    ] = 2048 * _MIB
    toolchains: Annotated[
        bool,
        About(values.BOOLEAN, "Show what your PATH leads to, read-only, and your locale."),
    ] = False
    keep_home: Annotated[
        bool,
        About(values.BOOLEAN, "Keep the sandbox's home on disk, one for each workspace."),
    ] = False
    python: Annotated[
        str | None,
        About(values.INTERPRETER, "A Python to show, with its virtualenv, and put first on PATH."),
    ] = None
    image: Annotated[
        str | None,
        About(values.IMAGE, "An image to use as the root, in place of the host's /usr."),
    ] = None
    rootfs: Annotated[
        str | None,
        About(values.FOLDER, "A folder to use as the root, in place of the host's /usr."),
    ] = None
    tmpfs: Annotated[
        dict[str, Tmpfs],
        About(values.TMPFS, "A private, writable folder in memory, or a new size for one."),
    ] = msgspec.field(default_factory=_default_tmpfs)
    noexec: Annotated[
        bool,
        About(values.BOOLEAN, "Make every tmpfs noexec."),
    ] = False
    max_file_size: Annotated[
        int | None,
        About(values.size(0), "The size of any one file that the command writes."),
    ] = None
    max_total_size: Annotated[
        int | None,
        About(values.size(4096), "All that the command writes, in tmpfs and the workspace."),
    ] = 4096 * _MIB
    max_inodes: Annotated[
        int | None,
        About(values.count(1, 1 << 31), "The files and folders that the command makes."),
    ] = None

    @property
    def has_live_bind(self) -> bool:
        live = self.workspace and (self.keep_home or self.workspace_mode in ("live", "direct"))
        return bool(self.read_write or live)


class Process(_Section, frozen=True):
    env: Annotated[
        dict[str, str],
        About(
            values.ENV,
            "A variable to set. A bare name passes on yours.",
            ("-e", "--env"),
            level_0=True,
        ),
    ] = {}
    env_file: Annotated[
        tuple[str, ...],
        About(values.FILES, "A file of variables, as Docker or dotenv reads it.", level_0=True),
    ] = ()
    env_mode: Annotated[
        str,
        About(
            values.choice("clean", "explicit", "inherit"),
            "Which of the caller's variables pass: none, those of pass_env, or all.",
            level_0=True,
        ),
    ] = "clean"
    pass_env: Annotated[
        tuple[str, ...],
        About(
            values.NAMES,
            "A variable of the caller's to pass on, or a pattern such as LC_*.",
            level_0=True,
        ),
    ] = ()
    git_identity: Annotated[
        bool,
        About(values.BOOLEAN, "Give git your name, e-mail and global ignore file."),
    ] = False
    cwd: Annotated[
        str | None,
        About(values.SANDBOX_FOLDER, "Where to start, in the sandbox.", level_0=True),
    ] = None
    uid: Annotated[int, About(values.ID, "The user id inside the sandbox.")] = 1000
    gid: Annotated[int, About(values.ID, "The group id inside the sandbox.")] = 1000
    hostname: Annotated[str, About(values.HOSTNAME, "The sandbox's host name.")] = "sandbox"
    allow_fork: Annotated[
        bool,
        About(values.BOOLEAN, "Whether the command may start processes. Threads always work."),
    ] = True
    allow_exec: Annotated[
        bool,
        About(values.BOOLEAN, "Whether any exec but the command's own works."),
    ] = True
    allow_debug: Annotated[
        bool,
        About(values.BOOLEAN, "Let commands trace each other, as gdb, strace and sanitizers do."),
    ] = False
    executables: Annotated[
        tuple[str, ...] | None,
        About(
            values.EXECUTABLES,
            "A program or folder in the sandbox that may be executed. Then nothing else may.",
            ("--executable",),
        ),
    ] = None
    apparmor: Annotated[
        str | None,
        About(values.APPARMOR, "A loaded AppArmor profile to put the command under."),
    ] = None
    selinux: Annotated[
        str | None,
        About(values.SELINUX, "An SELinux label to give the command."),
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
    cpuset: Annotated[
        tuple[int, ...] | None,
        About(values.CPUSET, "The CPUs to run on, such as 0-3,8."),
    ] = None
    memory: Annotated[
        int | None,
        About(values.MEMORY, "Memory of all processes and tmpfs files together. No swap."),
    ] = 512 * _MIB
    memory_reservation: Annotated[
        int | None,
        About(values.size(4096), "Memory that the kernel takes back last when it is short."),
    ] = None
    pids: Annotated[
        int | None,
        About(values.count(1, 1 << 22), "Processes and threads at one time."),
    ] = 100
    open_files: Annotated[
        int | None,
        About(values.count(4, 1 << 30), "Open files for each process."),
    ] = 1024
    stack: Annotated[
        int | str | None,
        About(values.STACK, "The stack of each process. `memory` means as large as that limit."),
    ] = 8 * _MIB
    io_bandwidth: Annotated[
        int | None,
        About(values.size(4096), "Bytes a second, for each disk and direction."),
    ] = None
    iops: Annotated[
        int | None,
        About(values.count(2, 1 << 31), "Operations a second, for each disk and direction."),
    ] = None
    max_output: Annotated[
        int | None,
        About(values.size(0), "Captured output for each stream. Streamed output has no limit."),
    ] = _MIB
    pad_time: Annotated[
        float | None,
        About(
            values.TIME, "Delay the end, and round the reported times up, to a multiple of this."
        ),
    ] = None
    limit_fallback: Annotated[
        bool,
        About(values.BOOLEAN, "Without a cgroup, keep your limits by weaker means and warn."),
    ] = False
    cgroup_parent: Annotated[
        str | None,
        About(values.CGROUP, "A delegated cgroup to make the sandbox's own below."),
    ] = None


class Network(_Section, frozen=True):
    mode: Annotated[
        str,
        About(
            kinds.MODE,
            "No network, the allowlist (proxy), every public host (bridge), or the host's own.",
            keyword="network",
        ),
    ] = "none"
    allow_hosts: Annotated[
        tuple[str, ...],
        About(
            kinds.ALLOWED_HOSTS,
            "A host, *.name, or a preset such as @pip, that may be reached. Implies proxy.",
            ("--allow-host",),
        ),
    ] = ()
    deny_hosts: Annotated[
        tuple[str, ...],
        About(kinds.DENIED_HOSTS, "A host to refuse, whatever allows it.", ("--deny-host",)),
    ] = ()
    allow_ports: Annotated[
        tuple[int, ...],
        About(
            kinds.PORTS,
            "A port for hosts without their own, in place of 80 and 443 (with bridge, of all).",
            ("--allow-port",),
        ),
    ] = ()
    deny_ports: Annotated[
        tuple[int, ...],
        About(kinds.PORTS, "A port to refuse, whatever allows it.", ("--deny-port",)),
    ] = ()
    allow_private: Annotated[
        tuple[str, ...],
        About(kinds.OPENED_RANGES, "A private range that allowed hosts may be in."),
    ] = ()
    deny_ranges: Annotated[
        tuple[str, ...],
        About(kinds.RANGES, "A range to refuse, whatever allows it.", ("--deny-range",)),
    ] = ()
    max_connections: Annotated[
        int | None,
        About(values.count(1, 10**6), "Connections through the gateway at one time."),
    ] = 256
    max_dns_queries: Annotated[
        int | None,
        About(values.count(0, 10**6), "How many different names may be looked up in an hour."),
    ] = 1000
    dns_servers: Annotated[
        tuple[str, ...],
        About(kinds.DNS_SERVERS, "A name server to ask in place of the host's.", ("--dns-server",)),
    ] = ()
    upstream_proxy: Annotated[
        str | None,
        About(kinds.UPSTREAM, "An HTTP proxy for the gateway to go through."),
    ] = None
    upstream_by_name: Annotated[
        bool,
        About(values.BOOLEAN, "Give the upstream proxy the name, not the checked address."),
    ] = False
    forward: Annotated[
        tuple[int, ...],
        About(kinds.PORTS, "A port of the host's loopback to bring into the sandbox's."),
    ] = ()
    publish: Annotated[
        tuple[int, ...],
        About(kinds.BINDABLE_PORTS, "A port of the sandbox's loopback to offer on the host's."),
    ] = ()


class Syscalls(_Section, frozen=True):
    profile: Annotated[
        str,
        About(
            values.SYSCALL_PROFILE,
            "The whitelist: default, strict, none, or a file in nsbox's, Docker's or OCI's format.",
            keyword="seccomp",
        ),
    ] = "default"
    mode: Annotated[
        str,
        About(
            values.choice("whitelist", "blacklist"),
            "Allow only the listed calls, or all but the denied ones.",
            keyword="syscall_mode",
        ),
    ] = "whitelist"
    allow: Annotated[
        tuple[str, ...],
        About(
            values.ALLOWED_SYSCALLS,
            "A call to add to the whitelist.",
            ("--allow-syscall",),
            "allow_syscalls",
        ),
    ] = ()
    deny: Annotated[
        tuple[str, ...],
        About(
            values.SYSCALLS,
            "A call to refuse, whatever allows it.",
            ("--deny-syscall",),
            "deny_syscalls",
        ),
    ] = ()


class Response(_Section, frozen=True):
    max_violations: Annotated[
        int | None,
        About(values.count(1, 10**6), "How many violations that count end the sandbox."),
    ] = 5
    rules: Annotated[
        tuple[ResponseRule, ...],
        About(
            values.RULES,
            "Which violations count. The last rule that matches decides.",
            ("--response-rule",),
            "response_rules",
        ),
    ] = (ResponseRule("terminate", severity="high"),)
    counting: Annotated[
        str,
        About(
            values.choice("distinct", "every"),
            "Count each command's different calls, or every call, as with your own count or rule.",
            keyword="violation_counting",
        ),
    ] = "distinct"


class Audit(_Section, frozen=True):
    enabled: Annotated[
        bool,
        About(values.BOOLEAN, "Keep the audit log, and refuse to run without it.", keyword="audit"),
    ] = True
    max_size: Annotated[
        int | None,
        About(values.size(4096), "The size at which the log is rotated.", keyword="audit_max_size"),
    ] = 16 * _MIB
    keep: Annotated[
        int | None,
        About(values.count(1, 10**6), "How many rotated logs to keep.", keyword="audit_keep"),
    ] = None
    syslog: Annotated[
        str | None,
        About(values.SOCKET, "A syslog socket, such as /dev/log, for alerts."),
    ] = None


class Images(_Section, frozen=True):
    require_signed: Annotated[
        bool,
        About(values.BOOLEAN, "Refuse an image that no allowed signer has signed."),
    ] = False
    allowed_signers: Annotated[
        str | None,
        About(values.FILE, "An allowed-signers file, as ssh-keygen reads it."),
    ] = None


class Policy(_Section, frozen=True, kw_only=True):
    """Constructors do not validate: only `layers.resolve` makes one."""

    level: Annotated[
        int,
        About(
            values.integer(0, 2, "0|1|2"),
            "2 is full isolation, 1 keeps the host's paths, 0 has none.",
            level_0=True,
        ),
    ] = 2
    runtime: Annotated[
        str,
        About(
            values.choice("native", "runsc"),
            "What answers the command's system calls: the host's kernel, or gVisor.",
        ),
    ] = "native"
    filesystem: Filesystem = msgspec.field(default_factory=Filesystem)
    process: Process = msgspec.field(default_factory=Process)
    resources: Resources = Resources()
    network: Network = Network()
    syscalls: Syscalls = Syscalls()
    response: Response = Response()
    audit: Audit = Audit()
    images: Images = Images()


class Setting(NamedTuple):
    section: str  # "" for the top level
    key: str
    keyword: str
    flags: tuple[str, ...]
    kind: Kind
    help: str
    default: Any
    level_0: bool

    @property
    def flag(self) -> str:
        return self.flags[-1]

    @property
    def path(self) -> str:
        return f"{self.section}.{self.key}".lstrip(".")

    def value_in(self, policy: Policy) -> Any:
        return getattr(getattr(policy, self.section) if self.section else policy, self.key)


SECTIONS = {name: struct for name, struct in Policy.__annotations__.items() if not get_args(struct)}


def _settings() -> dict[str, Setting]:
    found = {}
    for section, struct in {"": Policy, **SECTIONS}.items():
        defaults = struct()
        for key, annotation in struct.__annotations__.items():
            if get_args(annotation):
                about: About = get_args(annotation)[1]
                keyword = about.keyword or key
                flags = about.flags or (text.flag(keyword),)
                level_0 = about.level_0 or struct in (Resources, Audit, Images)
                default = getattr(defaults, key)
                found[keyword] = Setting(
                    section, key, keyword, flags, about.kind, about.help, default, level_0
                )
    return found


SETTINGS = _settings()
HOST_WIDE = "audit", "images"  # sections that all runs share, so that no policy may set them
_NO_CEILING = "stack", "limit_fallback", "cgroup_parent"  # a stack counts as memory
CEILINGS = [
    s.key for s in SETTINGS.values() if s.section == "resources" and s.key not in _NO_CEILING
]


def build(values: dict[str, Any]) -> Policy:
    """A policy from a value for each keyword."""
    fields: dict[str, dict[str, Any]] = {section: {} for section in ("", *SECTIONS)}
    for keyword, setting in SETTINGS.items():
        fields[setting.section][setting.key] = values[keyword]
    return Policy(**fields[""], **{name: make(**fields[name]) for name, make in SECTIONS.items()})
