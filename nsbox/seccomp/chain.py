"""The filters that a policy asks for, in the order in which a call meets them."""

import stat
from functools import cache

from msgspec.structs import replace

from nsbox.policy.model import Policy
from nsbox.seccomp import names, rules
from nsbox.seccomp.compiler import Chain
from nsbox.seccomp.rules import Condition, Filter, Rule

_NOT_A_THREAD = Condition(0, "masked", 0, 0x10000)  # CLONE_THREAD
_MFD_NOEXEC_SEAL = 0x8
_FALLOC_FL_PUNCH_HOLE = 0x2


def for_policy(policy: Policy, staged: bool = False, setgid: bool = False) -> Chain:
    """`staged`: the workspace's changes go to a disk whose use is only polled.

    `setgid`: folders there inherit that bit, and no write reaches the host before it is stripped.
    """
    process, syscalls = policy.process, policy.syscalls
    denied = []
    if syscalls.deny:
        why, hint = "The policy denies it", "remove it from syscalls.deny"
        denied.append(Rule(syscalls.deny, "EPERM", (), why, "HIGH", hint=hint))
    if not process.allow_fork:
        why, hint = "The policy forbids new processes", "--allow-fork allows it"
        denied.append(Rule(("fork", "vfork"), "EPERM", (), why, "HIGH", "PROCESS", hint))
        denied.append(replace(denied[-1], names=("clone",), when=(_NOT_A_THREAD,)))
    if not process.allow_exec:
        why, hint = "The policy forbids a second exec", "--allow-exec allows it"
        denied.append(Rule(("execve", "execveat"), "EPERM", (), why, "HIGH", "PROCESS", hint))
    quiet = []
    if process.executables or policy.filesystem.noexec:  # neither covers a memfd
        executable = Condition(1, "masked", 0, _MFD_NOEXEC_SEAL)
        quiet.append(Rule(("memfd_create",), "ENOSYS", (executable,)))
    if staged:  # it would take a whole disk between two polls; libraries write instead
        allocating = Condition(1, "masked", 0, _FALLOC_FL_PUNCH_HOLE)
        quiet.append(Rule(("fallocate",), "EOPNOTSUPP", (allocating,)))
    own = [Filter("allow", tuple(each)) for each in (denied, quiet) if each]
    if syscalls.mode == "blacklist":
        return _guard(setgid), *own, _not_from_the_future()
    return _guard(setgid), *own, *_listed(syscalls.profile, syscalls.allow)


@cache
def _guard(setgid: bool) -> Filter:
    """`chmod 755` and `cp -a` keep a folder's inherited bit, so there it has to be allowed."""
    guard = rules.guard()
    kept = (rule for rule in guard.rules if all(c.mask != stat.S_ISGID for c in rule.when))
    return replace(guard, rules=tuple(kept)) if setgid else guard


def _listed(profile: str, allow: tuple[str, ...]) -> Chain:
    if profile == "none":
        source = Filter("ENOSYS", ())
    elif "/" in profile:
        from nsbox.seccomp import foreign

        source = foreign.load(profile)
    else:
        source = rules.shipped(profile)
        if not allow:
            return (source,)
    # Refusals get a filter of their own, as libseccomp does not define which of two rules wins.
    refusing = [
        replace(rule, names=kept)
        for rule in source.rules
        if rule.action != "allow" and (kept := tuple(n for n in rule.names if n not in allow))
    ]
    allowing = [rule for rule in source.rules if rule.action == "allow"] + [Rule(allow, "allow")]
    first = [Filter("allow", tuple(refusing))] if refusing else []
    if source.default == "allow":
        return *first, _not_from_the_future()
    return *first, Filter(source.default, tuple(allowing))


@cache
def _not_from_the_future() -> Filter:
    """A blacklist cannot name the next relative of mount, so it passes only the calls of today."""
    return Filter("ENOSYS", (Rule(tuple(names.known()), "allow"),))
