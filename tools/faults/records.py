"""Whether the audit log has all that happened."""

from collections import defaultdict

from nsbox.audit import reading

_CAUSES = {
    "timeout": "RESOURCE_LIMIT_EXCEEDED",
    "memory_limit": "RESOURCE_LIMIT_EXCEEDED",
    "violation": "ESCAPE_ATTEMPT",
}


def check(ground, runs, killed, figures):
    """`killed` are the pids that the tool has killed."""
    folder, chains = str(ground.state / "audit"), defaultdict(list)
    for line in reading.lines(folder):
        if line.record:
            chains[line.record["sandbox_id"]].append(line.record)
    records = [record for chain in chains.values() for record in chain]
    sandbox_of = {r["details"].get("command_sha256"): r["sandbox_id"] for r in records}
    ids = {record["event_id"] for record in records}
    # Nobody was left to end these.
    orphans = {
        name
        for name, (first, *_) in chains.items()
        if {first["details"].get("caller"), first["details"].get("supervisor")} <= killed
    }
    told = {sandbox_of.get(run.job.digest(ground)) for run in runs if _was_told(run)}
    unended = set()
    for problem in reading.verify(folder)["problems"]:
        if "has no end" in problem and (name := problem.split()[1]) in orphans | told:
            unended.add(name)
        else:
            yield f"audit: {problem}"
    figures["audit records"] = len(records)
    figures["audit chains with no end"] = {
        "as caller and supervisor both died": len(unended & orphans),
        "of which `nsbox exec` told": len(unended - orphans),
    }
    for name, chain in chains.items():
        if sum(record["event"] == "SANDBOX_DESTROYED" for record in chain) > 1:
            yield f"audit: sandbox {name} ends twice"
    for run in runs:
        chain = chains.get(sandbox_of.get(run.job.digest(ground)), [])
        wanted = {"SANDBOX_CREATED", "SANDBOX_ENTERED"}
        if not run.result and ground.mark_of(run.job) is None:
            wanted = set()  # it may not have started
        elif run.result and not _was_told(run):
            status = run.result["status"]
            wanted |= {f"SANDBOX_EXITED {status}", _CAUSES.get(status, "SANDBOX_CREATED")}
            chain = chains.get(run.result["id"], [])
        found = {f"{r['event']} {r['details'].get('status', '')}".strip() for r in chain}
        if missing := (wanted - found) | (set(run.reply.get("events", ())) - ids):
            yield f"audit: {run.job} lacks {', '.join(sorted(missing))}"


def _was_told(run):
    """`nsbox exec` cannot wait for a state folder to become writable, so it says what is lost."""
    said = [run.reply.get("error", ""), *(run.result["warnings"] if run.result else [])]
    met = any(fault.kind == "read-only state" for fault in run.faults)
    return met and run.job.front == "exec" and any("cannot write the audit log" in s for s in said)
