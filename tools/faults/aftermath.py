"""After the faults: the next runs, and then every check."""

from collections import Counter

from faults import changes, jobs, leaks, outcomes, records
from faults.crew import Library


def recover(load):
    """Each caller runs again, and each workspace that a dead run has left work in is used again."""
    ground, survivors = load.ground, load.libraries
    # A fresh caller removes the cgroups of dead supervisors, and shows which descriptors are usual.
    load.callers.append(Library(ground))
    for caller in [*survivors, load.callers[-1]]:
        for job in jobs.next_runs(load.numbers, workspace=f"next-{caller.pid}"):
            job.set_up(ground)
            load.start(job, caller)
    load.finish()
    again = [jobs.Job(next(load.numbers), workspace=name) for name in changes.unsettled(ground)]
    for job in again:
        job.set_up(ground)
    load.drive(again)


def examine(load, mounts, patience=leaks.PATIENCE):
    """Ends the callers. `mounts` is the table from before the runs."""
    ground, runs, (*survivors, fresh) = load.ground, load.ended, load.libraries
    figures = {"runs": len(runs), "fronts": Counter(run.job.front for run in runs)}
    figures["faults"] = Counter(fault.kind for fault in load.faults)
    figures["runs that met no fault"] = sum(not run.faults for run in runs)
    figures["outcomes"] = outcomes.tally(runs)

    def left_while_idle():
        yield from leaks.processes([caller.pid for caller in load.libraries])
        yield from [*leaks.cgroups(ground), *leaks.locks()]
        for caller in survivors:
            yield from leaks.descriptors(leaks.census(caller.pid), leaks.census(fresh.pid))

    for caller in load.libraries:
        caller.send("rest")
    problems = leaks.lasting(left_while_idle, patience)
    problems += [f"exit: a caller gave {code}" for c in load.libraries if (code := c.close())]
    problems += leaks.lasting(lambda: leaks.processes([]), patience)
    problems += [*leaks.mounts(mounts), *leaks.files(ground)]
    problems += [*outcomes.confinement(ground, runs), *outcomes.check(runs)]
    killed = {pid for fault in load.faults for pid in fault.pids}
    problems += records.check(ground, runs, killed, figures)
    problems += changes.check(ground, runs, figures)
    return {"figures": figures, "problems": list(dict.fromkeys(problems))}
