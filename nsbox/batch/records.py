"""The lines of a batch's output."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from nsbox.batch.jobs import Id, Job
from nsbox.result import Result, as_text

ERROR = "error"  # the status of a line that has no result
OPENING = b'{"job": '


class Record(NamedTuple):
    text: str  # one line of ASCII
    status: str
    ok: bool
    note: str | None = None  # for the person who watches


def of_result(job: Job, result: Result[bytes], more: dict[str, Any], note: str | None) -> Record:
    own = json.dumps({"job": job.id, "line": job.line, "job_digest": job.digest, **more})
    return Record(f"{own[:-1]}, {result.to_json()[1:]}", result.status, result.ok, note)


def of_error(job: Id | None, line: int, error: Exception) -> Record:
    fields = {"job": job, "line": line, "status": ERROR, "ok": False, "error": str(error)}
    return Record(json.dumps(fields), ERROR, False)


def collected(contents: dict[str, bytes], errors: dict[str, str]) -> dict[str, Any]:
    fields: dict[str, dict[str, str]] = {"collected": {}, "collect_errors": errors}
    for name, content in contents.items():
        for key, spelt in as_text("collected", content).items():
            fields.setdefault(key, {})[name] = spelt
    return fields
