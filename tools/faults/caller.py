"""A program that uses the library: it runs each job that it is sent, and says how that ended."""

import asyncio
import gc
import json
import logging
import os
import sys
import threading
import time
import traceback
from contextlib import suppress

import nsbox
from faults.ground import Ground
from faults.jobs import Job
from nsbox import Pool, Sandbox, arun
from nsbox.client import warm_pool
from nsbox.protocol.channel import Channel


class Caller:
    def __init__(self, ground, channel):
        self._ground, self._channel = ground, channel
        self._pools, self._lock = {}, threading.Lock()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def serve(self):
        self._channel.send("ready")
        with suppress(EOFError):
            while True:
                if (fields := self._channel.receive()[0]) == "rest":
                    self._rest()
                else:
                    threading.Thread(target=self._answer, args=[Job(*fields)], daemon=True).start()

    def _rest(self):
        while self._pools:
            self._pools.popitem()[1].close()
        warm_pool.recent.close()
        gc.collect()

    def _answer(self, job):
        reply = {"number": job.number, "events": []}
        settings = job.settings(self._ground)
        if job.events:
            settings["on_event"] = lambda record: reply["events"].append(record["event_id"])
        try:
            getattr(self, f"_by_{job.front}")(job, job.argv(self._ground), settings, reply)
        except nsbox.Error as error:
            reply["error"] = "; ".join([str(error), *getattr(error, "__notes__", [])])
        except BaseException as error:
            frames = traceback.walk_tb(error.__traceback__)  # which opens no file
            places = [f"{os.path.basename(f.f_code.co_filename)}:{line}" for f, line in frames]
            reply["crash"] = f"{error!r} at {' '.join(places[-8:])}"
        self._channel.send(reply)

    def _by_run(self, job, argv, settings, reply):
        reply["result"] = _plain(nsbox.run(argv, timeout=job.timeout, **settings))

    def _by_pool(self, job, argv, settings, reply):
        with self._lock:
            if job.marks not in self._pools:
                self._pools[job.marks] = Pool(2, **settings)
        reply["result"] = _plain(self._pools[job.marks].run(argv, timeout=job.timeout))

    def _by_arun(self, job, argv, settings, reply):
        async def run():
            task = asyncio.create_task(arun(argv, timeout=job.timeout, **settings))
            if job.ending == "cancel":
                self._loop.call_later(job.delay, task.cancel)
            try:
                reply["result"] = _plain(await task)
            except asyncio.CancelledError:
                reply["cancelled"] = True

        asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def _by_sandbox(self, job, argv, settings, reply):
        with Sandbox(**settings) as box:
            box.run(["true"])  # so that the next one may find a process waiting
            if job.ending == "cancel":
                with box.spawn(argv, capture=True) as process:
                    time.sleep(job.delay)
                    process.kill()
                    process.wait()
                result = process.result
            else:
                result = box.run(argv, timeout=job.timeout)
            reply["result"] = _plain(result)
            if result.status == "violation":
                return
            commits = job.workspace and job.mode != "discard" and job.number % 2
            if commits:
                box.checkpoint()
            commit = box.commit() if commits else box.close()
            changes = [{"path": each.path, "applied": each.applied} for each in commit.changes]
            reply["result"] |= {"changes": changes, "apply_error": commit.apply_error}
            reply["result"]["warnings"] += commit.warnings


def _plain(result):
    fields = json.loads(result.to_json())
    return {name: fields[name] for name in fields.keys() - {"enforced", "violations"}}


def main():
    logging.getLogger("nsbox").disabled = True  # each violation raises an alarm
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").disabled = True
    Caller(Ground.unpack(sys.argv[1]), Channel(int(sys.argv[2]))).serve()
