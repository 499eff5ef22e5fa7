"""Whether each change is where it should be, once every workspace has had its next run."""

from collections import Counter
from pathlib import Path

from nsbox.workspace import store


def sets(ground):
    top = ground.state / "changes"
    return {folder: store.load(folder) for folder in store.folders(str(top), withheld_too=True)}


def unsettled(ground):
    """The names of the workspaces for which a dead run has left work."""
    found = (each for each in sets(ground).values() if each and each.phase != "withheld")
    return sorted({each.workspace.rpartition("/")[2] for each in found})


def check(ground, runs, figures):
    kept, fates = {}, Counter()
    for folder, changes in sets(ground).items():
        if changes is None or changes.phase != "withheld":
            yield f"changes: {folder} was never settled"
            continue
        listed = {step.path for step in changes.steps or () if step.kind}
        if not (files := Path(changes.files)).is_dir():
            yield f"changes: {folder} has no files"
        for path in files.glob("*"):
            if path.is_file() and (path.name in listed or changes.steps is None):
                kept[path.name] = kept.get(path.name) or path.read_text()
    for run in (run for run in runs if run.job.workspace):
        job, result, content = run.job, run.result, f"{run.job.number}\n"
        paths = [ground.workspaces / job.workspace / name for name in job.files]
        applied = {path.name for path in paths if path.exists() and path.read_text() == content}
        withheld = {name for name in job.files if kept.get(name) == content}
        said = [*(ground.mark_of(job) or []), *(result["stdout"].split() if result else [])]
        if applied and (job.mode == "discard" or (result and result["status"] == "violation")):
            yield f"changes: those of {job} should not have been applied"
        if "wrote" not in said or job.mode == "discard":
            continue
        accepted = {each["path"] for each in result["changes"] if each["applied"]} if result else ()
        if lost := (set(accepted) - applied) | (set(job.files) - applied - withheld):
            yield f"changes: {job} has lost {', '.join(sorted(lost))}: {run.reply}"
        elif len(applied) == 1 and "died" in run.reply:
            yield f"changes: those of {job} are half applied"
        fates["applied" if len(applied) == 2 else "withheld"] += 1
    figures["runs whose changes were"] = fates
