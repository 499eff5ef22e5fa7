"""Work on files that their owner has closed to itself, as with `chmod 000` or a read-only folder.

Opening them up with chmod would lose their modes to a kill. Instead the work is done again in a
helper with a user namespace of its own, in which an owner passes every check on its own files.

A helper also works for a caller that holds locks in the workspace, as with an open database.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from nsbox.errors import SetupError
from nsbox.protocol.channel import Channel
from nsbox.protocol.helper import Helper
from nsbox.system.linux import process
from nsbox.workspace import apply, scan, snapshots, stages, unified_diff, writers
from nsbox.workspace.store import ChangeSet


def _jobs(last_try: bool) -> dict[str, Callable[..., Any]]:
    return {
        "prepare": stages.prepare,
        "scan": scan.journal,
        "apply": lambda changes, force: apply.carry_out(changes, force, last_try),
        "diff": unified_diff.diff,
        "advance": stages.resume,
        "snapshot": snapshots.take,
        "restore": snapshots.restore,
        "preview": snapshots.preview,
    }


def perform(job: str, changes: ChangeSet, lock: int, *arguments: object) -> Any:
    """Do a job, which may update `changes`. The helper shares `lock`, as it may outlive us."""
    is_root = changes.sandbox_user is not None
    try:
        if writers.caller_has_a_lock_in(changes.workspace):
            return _delegate(job, changes, lock, arguments, overriding=False)
        return _jobs(last_try=is_root)[job](changes, *arguments)
    except PermissionError:
        if is_root:
            raise
    return _delegate(job, changes, lock, arguments, overriding=True)


def _delegate(
    job: str, changes: ChangeSet, lock: int, arguments: tuple[object, ...], overriding: bool
) -> Any:
    # Git's own settings, which say what is withheld, are found through these.
    wanted = (name for name in os.environ if name.startswith(("HOME", "XDG_", "GIT_")))
    helper = Helper("workspace", {name: os.environ[name] for name in wanted})
    try:
        helper.channel.send((job, changes.as_data(), arguments, overriding), [lock])
        (result, data, error), _ = helper.channel.receive()
    except (EOFError, ConnectionError):
        raise SetupError(f"the helper for the stage died: {helper.stderr_tail()}") from None
    finally:
        helper.stop()
        helper.close()
    if error:
        raise SetupError(error) if isinstance(error, str) else OSError(*error)
    vars(changes).update(vars(ChangeSet.from_data(data)))
    return result


def main(fd: int) -> None:
    caller = Channel(fd)
    (job, data, arguments, overriding), _ = caller.receive()
    changes, uid, gid = ChangeSet.from_data(data), os.geteuid(), os.getegid()
    try:
        if overriding:
            process.unshare(process.NAMESPACES["user"])
            process.write_id_maps("self", [(uid, uid, 1)], [(gid, gid, 1)])
        jobs = _jobs(last_try=overriding or changes.sandbox_user is not None)
        caller.send((jobs[job](changes, *arguments), changes.as_data(), None))
    except SetupError as error:
        caller.send((None, None, str(error)))
    except OSError as error:
        caller.send((None, None, (error.errno, error.strerror, error.filename)))
