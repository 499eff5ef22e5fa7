"""Running jobs on this host. Safe to use from many threads."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from nsbox import plan
from nsbox.batch import policies, records
from nsbox.batch.jobs import Job, folders_of
from nsbox.batch.records import Record
from nsbox.client import persistent, runner, warm_pool
from nsbox.client.concurrency import Run
from nsbox.client.run_config import PER_COMMAND, RunConfig
from nsbox.errors import PolicyError, SandboxError, SetupError
from nsbox.plan.binds import WORKSPACE
from nsbox.policy.layers import Effective
from nsbox.text import size

_PAGE = os.sysconf("SC_PAGESIZE")
_MOST_COLLECTED = 64 << 20  # where max_output is none
_MOST_READY = 32


class _Variant(RunConfig):
    """The batch's blueprint with a tighter policy, or with files in the workspace's tmpfs."""

    for_one_command = True

    def __init__(
        self,
        batch: RunConfig,
        effective: Effective,
        prepare: Callable[[], plan.Prepared],
        files: Mapping[str, bytes],
    ) -> None:
        super().__init__(effective)
        self._approved, self._prepare, self._files = batch._approved, prepare, files

    def prepare(self, place: plan.Placing | None = None) -> plan.Prepared:
        shared = plan.prepare(self.effective, (), place) if place else self._prepare()
        sandbox = shared.plan.copy()
        sandbox["root"] = sandbox["root"] + [
            ("file", os.fsencode(f"{WORKSPACE}/{path}"), content)
            for path, content in self._files.items()
        ]
        # Without a stamp none is prepared ahead, as the next job is unlikely to want the same.
        return shared._replace(plan=sandbox, stamp=None, warnings=list(shared.warnings))


class _Planner:
    """Plans for one policy, and again only if the host may have changed."""

    def __init__(self, effective: Effective) -> None:
        self.effective, self._blueprint = effective, RunConfig(effective)
        self._latest: plan.Prepared | None = None

    def prepare(self) -> plan.Prepared:
        if not ((latest := self._latest) and plan.still_holds(latest, self.effective.policy)):
            latest = self._latest = self._blueprint.prepare()
        return latest


class Engine:
    def __init__(self, blueprint: RunConfig, ready: int) -> None:
        """`blueprint` has been admitted. `ready` sandboxes are prepared ahead."""
        self._blueprint, self._policy = blueprint, blueprint.policy
        self._shelf = warm_pool.Shelf(1, min(ready, _MOST_READY), None, eager=True)
        self._planner = lru_cache(maxsize=64)(self._new_planner)
        self._workspace = policies.workspace_path(self._policy)
        with ExitStack() as stack:  # so that a bad path stops the batch before any job
            if hold := blueprint.prepare().hold:
                stack.enter_context(hold)

    def close(self) -> None:
        self._shelf.close(wait=True)

    def steps(self, job: Job) -> Run[Record]:
        """Raises only if no job could run here."""
        try:
            policies.check(self._policy, job.settings)
            tighter = [pair for pair in job.settings.items() if pair[0] not in PER_COMMAND]
            planner = self._planner(tuple(tighter))
            _check_room(job, planner.effective)
        except PolicyError as error:
            return records.of_error(job.id, job.line, error)
        for _ in range(2):
            try:
                return (yield from self._attempt(job, planner, plain=not tighter))
            except (PolicyError, SandboxError, SetupError) as error:
                failure = error
            # Whose fault is it? This raises if it is the host's. A passing one gets a second try.
            yield from runner.steps(self._blueprint, [b"true"], runner.StdioHandler())
        return records.of_error(job.id, job.line, failure)

    def _new_planner(self, tighter: tuple[tuple[str, Any], ...]) -> _Planner:
        return _Planner(policies.tightened(self._blueprint.effective, dict(tighter)))

    def _attempt(self, job: Job, planner: _Planner, plain: bool) -> Run[Record]:
        own = {name: job.settings[name] for name in PER_COMMAND if name in job.settings}
        front = runner.StdioHandler(job.input)
        if plain and not (job.files or job.collect):
            run = runner.steps(self._blueprint, job.argv, front, own, self._shelf)
            return _record(job, (yield from run), {})
        placed, written = ({}, job.files) if self._policy.filesystem.workspace else (job.files, {})
        blueprint = _Variant(self._blueprint, planner.effective, planner.prepare, placed)
        if not (written or job.collect):
            return _record(job, (yield from runner.steps(blueprint, job.argv, front, own)), {})
        box = persistent.Lasting(blueprint, front)
        try:
            yield from self._write(box, written)
            order = box.order(job.argv, front.stdio(), own)
            finished = yield from box.steps({**order, "sweep": True})
            room = _MOST_COLLECTED if order["max_output"] is None else order["max_output"]
            more = (yield from self._collect(box, job.collect, room)) if job.collect else {}
        finally:
            commit = box.close()
        warnings = list(dict.fromkeys([*box.warnings, *finished.result.warnings, *commit.warnings]))
        result = replace(finished.result, warnings=warnings, changes=commit.changes)
        return _record(job, runner.Finished(result, None, box.fallback), more)

    def _write(self, box: persistent.Lasting, files: Mapping[str, bytes]) -> Run[None]:
        for path, content in files.items():
            order = box.file_order("write", f"{self._workspace}/{path}", content, len(content))
            if error := persistent.file_error((yield from box.steps(order)), path):
                raise PolicyError(f"files: {path}: {error.strerror}")

    def _collect(
        self, box: persistent.Lasting, paths: Mapping[str, str], room: int
    ) -> Run[dict[str, Any]]:
        """A process in the sandbox reads them, so no link can lead to the host."""
        contents: dict[str, bytes] = {}
        errors: dict[str, str] = {}
        too_large = f"File too large: all collected files together are limited to {size(room)}"
        for name, path in paths.items():
            try:
                order = box.file_order("read", f"{self._workspace}/{path}", b"", room)
                finished = yield from box.steps(order)
            except SandboxError as ended:
                errors[name] = str(ended)
                continue
            if error := persistent.file_error(finished, path):
                errors[name] = too_large if error.errno == errno.EFBIG else str(error.strerror)
            else:
                contents[name] = finished.result.stdout
                room -= len(contents[name])
        return records.collected(contents, errors)


def _check_room(job: Job, effective: Effective) -> None:
    """The files are placed before any limit applies, and a full tmpfs would cut them short."""
    files = effective.policy.filesystem
    if files.workspace or not job.files:
        return
    # A folder or an empty file takes kernel memory too.
    pages = [-(-len(content) // _PAGE) or 1 for content in job.files.values()]
    pages += [1] * len(folders_of(job.files))
    if files.max_inodes is not None and len(pages) > files.max_inodes:
        raise PolicyError(
            f"files: they take {len(pages)} inodes, and max_inodes is {files.max_inodes}"
        )
    needed = sum(pages) * _PAGE
    rooms = {
        "max_total_size": files.max_total_size,
        WORKSPACE: files.tmpfs[WORKSPACE].size,
        "memory": effective.policy.resources.memory,
    }
    for name, room in rooms.items():
        if room is not None and needed > room:
            raise PolicyError(f"files: they take {size(needed)}, and {name} is {size(room)}")


def _record(job: Job, finished: runner.Finished, more: dict[str, Any]) -> Record:
    result, note = finished.result, finished.fallback
    if result.status == "violation":
        note = f"line {job.line}: {result.reason}; see `nsbox quarantine show {result.id}`"
    return records.of_result(job, result, more, note)
