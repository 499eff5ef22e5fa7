"""What the soak does with nsbox, and what has to be true after each call, cut off or not."""

import asyncio
from contextlib import suppress

import nsbox
from faults.disturbances import CUT_OFF

SLEEPERS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -cx sleep"


def _workspace(actor, shared):
    """All actors share some folders, so that they wait for each other's locks."""
    mode = actor.random.choice(["rw", "rw", "rw", "copy", "live", "discard"])
    name = f"{mode}-{actor.random.randrange(2)}" if shared else f"{mode}-{actor.name}"
    (path := actor.ground.workspaces / name).mkdir(exist_ok=True)
    return {"workspace": path, "workspace_mode": mode}


def _edit(actor):
    """Returns a file of the actor's own, and new content for it."""
    return f"{actor.name}-{actor.random.randrange(5)}", str(actor.random.random())


def _check_run(result, settings, name, text):
    if result is not CUT_OFF:
        assert result.ok and result.stdout == text.encode(), result
        if settings and settings["workspace_mode"] != "discard":
            assert (settings["workspace"] / name).read_text() == text, result


def _one_run(actor):
    settings = _workspace(actor, shared=True) if actor.random.random() < 0.5 else {}
    name, text = _edit(actor)
    return f"printf {text} | tee {name if settings else ''}", settings, name, text


def run(actor):
    command, settings, name, text = _one_run(actor)
    _check_run(actor.call(nsbox.run, command, **settings), settings, name, text)


async def arun(actor):
    command, settings, name, text = _one_run(actor)
    plain = [actor.task(nsbox.arun, "printf x") for _ in range(2)]
    result, *others = await asyncio.gather(actor.task(nsbox.arun, command, **settings), *plain)
    _check_run(result, settings, name, text)
    for other in others:
        _check_run(other, {}, "", "x")


def pool(actor):
    if (made := actor.call(nsbox.Pool, 2)) is CUT_OFF:
        return
    with made:
        for _ in range(2):
            _check_run(actor.call(made.run, "printf x"), {}, "", "x")
        results = actor.call(made.map, ["printf x"] * 3)
        for result in [] if results is CUT_OFF else results:
            _check_run(result, {}, "", "x")
        actor.call(made.close)


def _session(actor, box, settings):
    """Yields each call of a `Sandbox` or an `AsyncSandbox`, and is sent what it returned.

    A call that is cut off must leave the sandbox working, so no call may raise.
    """
    marks, commits = [], settings["workspace_mode"] != "discard"
    for _ in range(actor.random.randrange(4, 16)):
        name, text = _edit(actor)
        kind = actor.random.choice(["run", "files", "spawn", "kill", "history"])
        if kind == "run":
            _check_run((yield box.run, f"printf {text} | tee {name}"), {}, name, text)
        elif kind == "files":
            if (yield box.write_file, name, text) is not CUT_OFF:
                assert (yield box.read_file, name) in (CUT_OFF, text.encode())
            yield (box.diff,)
        elif kind == "spawn":
            if (process := (yield box.spawn, ["head", "-c3"])) is not CUT_OFF:
                output = yield process.communicate, b"abc"
                assert output in (CUT_OFF, (b"abc", b"")), output
                yield from _kill(process)
        elif kind == "kill":
            if (process := (yield box.spawn, ["sleep", "1000"])) is not CUT_OFF:
                yield from _kill(process)
        else:
            if (mark := (yield (box.checkpoint,))) is not CUT_OFF:
                marks.append(mark)
            if marks and actor.random.random() < 0.5:
                yield box.rollback, marks[-1]
            if commits and actor.random.random() < 0.5:
                marks.clear()
                commit = yield (box.commit,)
                assert commit is CUT_OFF or not commit.apply_error, commit
    while (left := (yield box.run, SLEEPERS)) is CUT_OFF:
        pass
    assert left.stdout == b"0\n", "a command is left whose spawn was cut off"
    name, text = _edit(actor)
    while (yield box.write_file, name, text) is CUT_OFF:
        pass
    if (commit := (yield (box.close,))) is not CUT_OFF:
        assert not commit.apply_error, commit
    while commit is CUT_OFF:
        commit = yield (box.close,)
    if commits and not commit.apply_error:
        assert (settings["workspace"] / name).read_text() == text, (settings, commit)


def _kill(process):
    process.kill()
    while (yield (process.wait,)) is CUT_OFF:
        pass


def sandbox(actor):
    settings = _workspace(actor, shared=actor.random.random() < 0.3)
    if (box := actor.call(nsbox.Sandbox, **settings)) is CUT_OFF:
        return
    with box, suppress(StopIteration):
        session, answer = _session(actor, box, settings), None
        while True:
            answer = actor.call(*session.send(answer))


async def async_sandbox(actor):
    settings = _workspace(actor, shared=actor.random.random() < 0.3)
    if await actor.task((box := nsbox.AsyncSandbox(**settings)).__aenter__) is CUT_OFF:
        return
    async with box:
        session, answer = _session(actor, box, settings), None
        with suppress(StopIteration):
            while True:
                answer = await actor.task(*session.send(answer))


WEIGHTS = {run: 10, arun: 4, pool: 1, sandbox: 3, async_sandbox: 2}
