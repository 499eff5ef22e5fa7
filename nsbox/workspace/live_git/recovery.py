"""Finishing what a killed caller has left to do."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Any

from nsbox.system.paths import within
from nsbox.workspace.live_git.runs import Run


def catch_up(workspace: str) -> list[str]:
    """For the sandboxes on this folder, or one around or within it. Returns warnings."""
    news: list[str] = []
    for run, record in Run.abandoned(lambda message: None):
        if within(record["workspace"], workspace) or within(workspace, record["workspace"]):
            finish = _finish_live if record["mode"] == "live" else _finish_staged
            news += [f"after a run that was killed: {each}" for each in finish(run, record)]
        else:
            run.close(remove=False)
    return news


def _finish_live(run: Run, record: dict[str, Any]) -> list[str]:
    from nsbox.workspace.live_git.repositories import Repositories

    if not os.path.isdir(record["workspace"]):
        return _finish_staged(run, record)
    with closing(Repositories(record["workspace"], run)) as repositories:
        repositories.resume(record)
        error, warnings = repositories.finish()
    return [*filter(None, [error]), *warnings]


def _finish_staged(run: Run, record: dict[str, Any]) -> list[str]:
    from nsbox.workspace.live_git import outside
    from nsbox.workspace.live_git.layout import Layout
    from nsbox.workspace.live_git.mirror import Mirror

    layouts, is_done = [Layout(*fields) for fields in record["layouts"]], False
    try:
        left = []
        for number, layout in enumerate(layouts if record["mode"] != "discard" else ()):
            if os.path.isdir(layout.git):
                with closing(Mirror(run, number, layouts, None)) as mirror:
                    mirror.sides.host.break_own_locks()
                    left.append(not outside.settle(mirror, "its caller was killed", []))
        is_done = not any(left)
    finally:
        run.close(remove=is_done)
    errors, warnings = run.news()
    return errors + warnings
