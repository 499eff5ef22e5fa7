"""Compiling a `Filter` to BPF with libseccomp."""

import os
from functools import cache, lru_cache
from typing import Any

from nsbox.errors import SetupError
from nsbox.seccomp import PASS_PLACEHOLDER
from nsbox.seccomp.rules import Condition, Filter, errno_of

# Calls that libseccomp 2.5 may not know. They have one number on every architecture.
_RECENT = {
    name: number
    for number, name in enumerate(
        (
            *("close_range", "openat2", "pidfd_getfd", "faccessat2", "process_madvise"),
            *("epoll_pwait2", "mount_setattr", "quotactl_fd", "landlock_create_ruleset"),
            *("landlock_add_rule", "landlock_restrict_self", "memfd_secret", "process_mrelease"),
            *("futex_waitv", "set_mempolicy_home_node", "cachestat", "fchmodat2"),
            *("map_shadow_stack", "futex_wake", "futex_wait", "futex_requeue", "statmount"),
            *("listmount", "lsm_get_self_attr", "lsm_set_self_attr", "lsm_list_modules", "mseal"),
            *("setxattrat", "getxattrat", "listxattrat", "removexattrat", "open_tree_attr"),
            *("file_getattr", "file_setattr"),
        ),
        start=436,
    )
}
_LAUNCH_CALLS = ("execve", "write", "exit_group")
_BINARY_TREE = 2


@cache
def _library() -> Any:
    # Importing pyseccomp runs ldconfig twice, which only a compilation should pay for.
    try:
        import pyseccomp
    except (RuntimeError, OSError) as error:
        remedy = "install it (Debian and Ubuntu: apt install libseccomp2)"
        raise SetupError(f"cannot load libseccomp: {error}; {remedy}") from error
    return pyseccomp


def number_of(name: str) -> int | None:
    """A call's number here: negative if only other architectures have it, None if unknown."""
    if name in _RECENT:
        return _RECENT[name]
    library = _library()
    number: int = library.resolve_syscall(library.Arch.NATIVE, name)
    return None if number == -1 else number


@lru_cache(maxsize=64)
def compile_filter(source: Filter) -> bytes:
    library = _library()
    target = library.SyscallFilter(_action(source.default))
    target.set_attr(library.Attr.ACT_BADARCH, library.KILL_PROCESS)  # 32-bit and x32 calls too
    target.set_attr(library.Attr.CTL_OPTIMIZE, _BINARY_TREE)

    def add(action: str, name: str, when: tuple[Condition, ...]) -> None:
        number = number_of(name)
        if number is None:
            raise SetupError(f"libseccomp does not know the system call {name!r}")
        # libseccomp rejects a rule that repeats the default.
        if number >= 0 and _action(action) != _action(source.default):
            target.add_rule(_action(action), number, *map(_argument, when))

    for rule in source.rules:
        for name in rule.names:
            add(rule.action, name, rule.when)
    for name in _LAUNCH_CALLS:
        add("allow", name, (Condition(5, "eq", PASS_PLACEHOLDER),))
    with open(os.memfd_create("nsbox-filter"), "w+b") as file:
        target.export_bpf(file)
        file.seek(0)
        return file.read()


def _action(action: str) -> int:
    library = _library()
    return int(library.ALLOW if action == "allow" else library.ERRNO(errno_of(action)))


def _argument(condition: Condition) -> Any:
    library = _library()
    if condition.op == "masked":
        return library.Arg(condition.arg, library.MASKED_EQ, condition.mask, condition.value)
    return library.Arg(condition.arg, getattr(library, condition.op.upper()), condition.value)
