"""Jobs, workers, the server and the whole service are killed at random, and nobody helps. `make faults` runs this.

CHAOS_JOBS and CHAOS_KILLS set the size, FAULT_SEED the order and the moments, and CHAOS_HEARTBEAT the service's pace.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import datetime
from itertools import cycle, islice, pairwise

import pytest

from support.jobs import made, snapshot
from support.models import make_llama
from support.postgres import Postgres
from support.service import Stack, eventually, processes

pytestmark = pytest.mark.faults

JOBS = int(os.environ.get("CHAOS_JOBS", 12))
KILLS = int(os.environ.get("CHAOS_KILLS", 8))
SEED = int(os.environ.get("FAULT_SEED", 0))
HEARTBEAT = os.environ.get("CHAOS_HEARTBEAT", "")
TARGETS = [{"max_shard_size": "50KB"}, {"to": "megatron"}, {"to": "megatron-ranks", "tp": 2}]
VICTIMS = ["the machine", "the server", "a worker with its jobs", "a job", "a worker alone"]
READ_SECONDS = 0.3
RUNNING_AGAIN_SECONDS = 180


class Service(ExitStack):
    """`ckptflow up`, perhaps on PostgreSQL. It kills only what descends from the processes that it started."""

    def __init__(self, folder, database):
        super().__init__()
        self.stack, self.database, self._groups = Stack(folder), database, set()
        self.stack.env["CKPTFLOW_HEARTBEAT"] = HEARTBEAT
        if database:
            self.stack.env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = database.url
        self.callback(lambda: self._kill(self._find("")))

    def start(self):
        self.enter_context(self.stack.running("--crash-retries", str(KILLS + 3), "--share-wait", "10"))

    def _find(self, text):
        """Each child of `up` leads a group, in which its runs outlive it."""
        alive = processes()
        self._groups &= {each.group for each in alive}
        self._groups |= {each.pid for each in alive if each.parent == self.stack.process.pid}
        return [each for each in alive if each.group in self._groups and text in each.command]

    def _kill(self, victims):
        for victim in victims:
            with suppress(ProcessLookupError):
                os.kill(victim.pid, signal.SIGKILL)

    def kill(self, victim, chance):
        """Returns when the service is back. A worker that is started again counts as never having been away."""
        jobs = eventually(lambda: self._find("deployments.engine"))
        if victim == "a job":
            self._kill([chance.choice(jobs)])
        elif victim == "the server":
            self._kill(eventually(lambda: self._find("deployments.server")))
        elif victim == "the machine":
            self.stack.process.send_signal(signal.SIGSTOP)
            self._kill(self._find(""))
            self.stack.process.kill()
            self.stack.process.wait()
            while left := self._find(""):
                self._kill(left)
            if self.database:
                self.database.kill()
                self.database.start()
            self.start()
        else:
            self._kill(eventually(lambda: self._find("deployments.worker cpu")))
            self._kill(self._find("deployments.engine") if victim == "a worker with its jobs" else [])
        eventually(self.stack.answers)

    def job_runs(self):
        return self.stack.find("flow_runs", flows={"name": {"any_": ["convert"]}})

    def has_a_running_job(self):
        jobs = {each.pid for each in self._find("deployments.engine")}
        return any(
            run["state_type"] == "RUNNING" and run["labels"].get("ckptflow.pid") in jobs for run in self.job_runs()
        )

    def ended(self):
        return sum(run["state_type"] in ("COMPLETED", "FAILED", "CANCELLED") for run in self.job_runs())


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def service(request, tmp_path):
    with ExitStack() as stack:
        database = stack.enter_context(Postgres().running()) if request.param == "PostgreSQL" else None
        service = stack.enter_context(Service(tmp_path, database))
        service.name = request.param
        service.start()
        yield service


def test_every_job_completes_once_with_the_right_bytes(service, hub, tmp_path, show):
    chance, stack, kills = random.Random(f"{SEED} {service.name}"), service.stack, []
    expected, commits = [], []
    for number, target in zip(range(JOBS), cycle(TARGETS)):
        source = make_llama(tmp_path / f"source-{number}", seed=number)
        commits.append(hub.publish(f"org/model-{number}", source))
        expected.append(snapshot(made(source, tmp_path / f"direct-{number}", **target)))
    half = (source / "model.safetensors").stat().st_size // 2

    def slowly(read, _body):
        """The last job stays unfinished, so that each kill has something to hit."""
        time.sleep(READ_SECONDS)
        while read.commit == commits[-1] and read.stop > half and len(kills) < KILLS:
            time.sleep(READ_SECONDS)

    hub.fault = slowly
    runs = [
        stack.submit(f"org/model-{number}", tmp_path / "out" / str(number), workers=1 + (number % 6 == 5), **target)
        for number, target in zip(range(JOBS), cycle(TARGETS))
    ]
    victims = list(islice(cycle(VICTIMS), KILLS))
    chance.shuffle(victims)
    for number, victim in enumerate(victims):
        due = number * JOBS // KILLS if chance.random() < 0.75 else 0  # the others fall into a recovery
        eventually(lambda due=due: service.ended() >= due, 900)
        if chance.random() < 0.75:  # the others may hit a process as it starts
            eventually(service.has_a_running_job)
        time.sleep(chance.uniform(0, 4))
        struck = time.time()
        service.kill(victim, chance)
        kills.append((struck, time.time()))
    eventually(lambda: service.ended() >= JOBS, 900)
    eventually(lambda: not stack.find("flow_runs", flow_runs={"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}))

    counts, delays = Counter(f"kills of {victim}" for victim in sorted(victims)), []
    for number, run in enumerate(runs):
        states = stack.states(run)
        names = [state["name"] for state in states]
        assert (names.count("Completed"), names[-1], "Failed" in names) == (1, "Completed", False), states
        assert snapshot(tmp_path / "out" / str(number)) == expected[number]
        counts["jobs that completed once, with the right bytes"] += 1
        counts["crashes that were retried"] += names.count("Crashed")
        for before, state in pairwise(state for state in states if state["name"] in ("Crashed", "Running")):
            if (before["name"], state["name"]) == ("Crashed", "Running"):
                again = datetime.fromisoformat(state["timestamp"]).timestamp()
                delays.append(again - max((back for struck, back in kills if struck < again), default=again))
    assert (len(service.job_runs()), len(list((tmp_path / "out").iterdir()))) == (JOBS, JOBS)
    assert max(delays) < RUNNING_AGAIN_SECONDS
    counts["seconds, at most, from the service being back to a job running again"] = round(max(delays))
    show(f"Chaos on {service.name}, seed {SEED}", counts)
