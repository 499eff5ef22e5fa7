"""A program that uses nsbox from threads, forks and asyncio at once, and is interrupted meanwhile.

It prints its report when the operations are done, and then idles until its stdin is closed.
"""

import asyncio
import gc
import json
import logging
import multiprocessing
import os
import sys
import threading
import time
import traceback
import warnings
from collections import Counter

import nsbox
from faults import uses
from faults.disturbances import Actor
from faults.ground import Ground
from nsbox.client import warm_pool

HANG = 120  # seconds in one call
THREADS = 3
FORKING = 0.08  # the share of the uses that happen in a fork
_FORKS = threading.Lock()  # multiprocessing reaps other threads' children, and loses their status


def _in_fork(actor, use):
    """The child also reports a hang, since only it can see where it is."""
    path = actor.ground.results / f"{actor.name}.json"
    seed = actor.random.random()

    def work():
        child = Actor(actor.ground, f"{actor.name}-fork", seed)

        def report():
            path.write_text(json.dumps([child.counts, child.problems]))

        threading.Thread(target=_watch, args=([child], report), daemon=True).start()
        time.sleep(child.random.choice([0, 0, 0.2]))  # what it has inherited must hinder nobody
        _attempt(child, use)
        report()

    worker = multiprocessing.get_context("fork").Process(target=work)
    with _FORKS:
        worker.start()
    deadline = time.monotonic() + 2 * HANG
    while time.monotonic() < deadline:
        with _FORKS:
            if not worker.is_alive():
                break
        time.sleep(0.02)
    actor.counts["forks"] += 1
    if worker.exitcode is None or not path.exists():
        actor.problems.append(f"fork: one gave {worker.exitcode}, and no report")
        return
    counts, problems = json.loads(path.read_text())
    actor.counts.update(counts)
    actor.problems += problems
    path.unlink()
    worker.close()


def _attempt(actor, use):
    actor.expect_interrupts()
    try:
        asyncio.run(use(actor)) if asyncio.iscoroutinefunction(use) else use(actor)
    except BaseException:
        actor.problems.append(f"{use.__name__}: {traceback.format_exc()[-1500:]}")


def _act(actor, operations):
    while actor.operations < operations and not actor.problems:
        (use,) = actor.random.choices(list(uses.WEIGHTS), list(uses.WEIGHTS.values()))
        (_in_fork if actor.random.random() < FORKING else _attempt)(actor, use)


def _watch(actors, report):
    while all(time.monotonic() < start + HANG for actor in actors for start in actor.starts[:1]):
        time.sleep(1)
    for frame in sys._current_frames().values():
        actors[0].problems.append(f"hang: {''.join(traceback.format_stack(frame, 8))}")
    report()
    os._exit(1)


def main():
    ground, seed, operations = Ground.unpack(sys.argv[1]), *map(int, sys.argv[2:])
    actors = [Actor(ground, f"a{number}", f"{seed} {number}") for number in range(THREADS + 1)]
    warnings.simplefilter("ignore", RuntimeWarning)  # of the changes that an interrupt withheld
    logging.getLogger("nsbox").addHandler(logging.NullHandler())
    sys.setswitchinterval(0.0005)

    def report():
        counts = sum((actor.counts for actor in actors), Counter())
        figures = {
            "operations": sum(actor.operations for actor in actors),
            "forks": counts["forks"],
        }
        for how in "calls", "interrupted", "cancelled":
            figures[how] = {
                k.split(":")[1]: n for k, n in counts.items() if k.startswith(f"{how}:")
            }
        problems = [problem for actor in actors for problem in actor.problems]
        print(json.dumps({"figures": figures, "problems": problems}), flush=True)

    share = -(-operations // len(actors))
    threads = [threading.Thread(target=_act, args=(actor, share)) for actor in actors[1:]]
    for thread in threading.Thread(target=_watch, args=(actors, report), daemon=True), *threads:
        thread.start()
    _act(actors[0], share)
    for thread in threads:
        thread.join()
    gc.collect()
    with nsbox.Sandbox(workspace=ground.home) as box:  # so that each helper process exists
        box.checkpoint()
    warm_pool.recent.close()
    report()
    sys.stdin.read()
