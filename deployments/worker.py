"""`ckptflow worker`: Prefect's process worker, with recovery, one GPU to each run, and a stop that loses nothing."""

import logging
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from typing import Any, cast
from uuid import UUID

import anyio
import httpx
from anyio.abc import TaskStatus
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessJobConfiguration, ProcessWorkerResult

from ..errors import BadInputError, TransientError
from ..tasks.client import connection
from ..tasks.client.internals import ChoosingWorker, ignore_stale_cancellations
from ..tasks.client.runs import CONVERT, POOLS, WORKER_LABEL, Kind, deployment
from ..tasks.client.server import child_processes
from ..tasks.heartbeat import heartbeat_seconds, repeating
from ..tasks.recovery import Recovery, back_in_line
from .gpus import NO_GPU, VISIBLE, find_gpus
from .register import COMMAND

CPU_JOBS = 2
WORKER_HEARTBEAT_SECONDS = 10  # the server calls a worker offline after three are missed
HAND_BACK_SECONDS = 20
ENGINE = shlex.join([sys.executable, "-P", "-m", f"{__package__}.engine"])


class Worker(ChoosingWorker):
    def __init__(self, kind: Kind, name: str, limit: int, gpu: str) -> None:
        super().__init__(
            POOLS[kind],
            name=name,
            limit=limit,
            create_pool_if_not_found=False,
            heartbeat_interval_seconds=WORKER_HEARTBEAT_SECONDS,
            prefetch_seconds=0,  # a tick that is not yet due would hold a slot
        )
        self.active: dict[UUID, FlowRun] = {}
        self.is_stopping = False
        self.recovery: Recovery | None = None
        self._gpu = gpu
        self._passed_over: dict[UUID, float] = {}

    async def run(
        self, flow_run: FlowRun, configuration: ProcessJobConfiguration, task_status: TaskStatus[int] | None = None
    ) -> ProcessWorkerResult:
        configuration.env[VISIBLE] = self._gpu
        if configuration.command == COMMAND:
            configuration.command = f"{ENGINE} {flow_run.id}"
        self.active[flow_run.id] = flow_run
        try:
            result = await super().run(flow_run, configuration, task_status)
        finally:
            del self.active[flow_run.id]
        if result.status_code and self.recovery:
            self.recovery.doubt(flow_run.id)
        # Prefect has reported a crash by now. It would do so again, when the run may be back in line.
        return result.model_copy(update={"status_code": 0})

    def choose(self, offers: list[FlowRun]) -> list[FlowRun]:
        """A new job waits while one that has died may need its place.

        A share of a job that this worker has a part in is left to the other workers for two of their polls.
        """
        if self.recovery and self.recovery.is_in_doubt:
            offers = [run for run in offers if run.state_name == "AwaitingRetry" or "parent" in run.parameters]
        now, courtesy = time.monotonic(), 3 * get_current_settings().worker.query_seconds
        self._passed_over = {run.id: self._passed_over.get(run.id, now) for run in offers}
        jobs, taken = {_job_of(run) for run in self.active.values()}, []
        for run in offers:
            if _job_of(run) not in jobs or now - self._passed_over[run.id] > courtesy:
                jobs.add(_job_of(run))
                taken.append(run)
        return [] if self.is_stopping else taken

    async def get_and_submit_flow_runs(self) -> list[FlowRun]:
        with self._outlasting_faults():
            return await super().get_and_submit_flow_runs()
        return []

    async def sync_with_backend(self) -> None:
        with self._outlasting_faults():
            await super().sync_with_backend()

    @contextmanager
    def _outlasting_faults(self) -> Iterator[None]:
        """Prefect's loops would end the worker, and its runs, after some minutes of an outage or a rate limit."""
        try:
            yield
        except httpx.HTTPError as error:
            if not isinstance(fault := connection.server_fault(error, self.client, ""), TransientError):
                raise
            logging.getLogger(__name__).warning("%s The worker waits for it.", fault)

    async def hand_back(self) -> None:
        """A run stops by itself when it finds that it has been scheduled again, and the next worker continues it."""
        for run_id in list(self.active):
            with suppress(httpx.HTTPError, ObjectNotFound):
                run = await self.client.read_flow_run(run_id)
                if run.state and run.state.is_running() and run.labels.get(WORKER_LABEL) == self.name:
                    await self.client.set_flow_run_state(run_id, back_in_line(run, "Its worker was stopped."))


def _job_of(run: FlowRun) -> str:
    parent = run.parameters.get("parent")
    return str(parent.get("run") if isinstance(parent, dict) else run.id)


def work(kind: Kind, name: str | None, limit: int | None, say: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM. Runs get this process's environment, and with it the machine's settings."""
    workers = make_workers(kind, name or default_name(kind), limit, say)
    seconds = heartbeat_seconds()
    ignore_stale_cancellations()
    with connection.connect() as client, ExitStack() as stack:
        _check_pool(client, kind, say)
        if kind == "cpu":
            workers[0].recovery = recovery = Recovery(client, say)
            stack.enter_context(repeating(recovery.look, seconds))
        anyio.run(_serve, workers, say)


def default_name(kind: Kind) -> str:
    return f"{socket.gethostname()}-{kind}-{os.getpid()}"


def make_workers(kind: Kind, name: str, limit: int | None, say: Callable[[str], None]) -> list[Worker]:
    if set(name) & set("/%"):
        raise BadInputError(f"A worker's name cannot hold / or %: {name}.")
    if kind == "cpu":
        return [Worker(kind, name, limit or CPU_JOBS, "")]
    if limit not in (None, 1):
        raise BadInputError(f"A GPU worker runs one job per GPU, so --limit does not apply. {VISIBLE} chooses GPUs.")
    if gpus := find_gpus():
        return [Worker(kind, f"{name}-{number}", 1, gpu) for number, gpu in enumerate(gpus)]
    say(NO_GPU)
    return [Worker(kind, name, 1, "")]


def _check_pool(client: SyncPrefectClient, kind: Kind, say: Callable[[str], None]) -> None:
    deployed, pool = deployment(client, CONVERT).version, client.read_work_pool(POOLS[kind])
    if pool.type != Worker.type:
        raise BadInputError(
            f"{pool.name} is a {pool.type} pool. Serve it with prefect worker start --pool {pool.name}."
        )
    if deployed != version("ckptflow"):
        say(f"This is ckptflow {version('ckptflow')}, but {deployed} is deployed. Use one release on every machine.")


async def _serve(workers: list[Worker], say: Callable[[str], None]) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with anyio.create_task_group() as group:
            for worker in workers:
                group.start_soon(worker.start, False, False, say)
            await anext(signals)
            say("Stopping. Unfinished jobs go back to the pool, and keep their finished units.")
            await _drain(workers)
            group.cancel_scope.cancel()


async def _drain(workers: list[Worker]) -> None:
    for worker in workers:
        worker.is_stopping = True
    with anyio.move_on_after(HAND_BACK_SECONDS):
        while any(worker.active or (worker.is_setup and worker.limiter.borrowed_tokens) for worker in workers):
            for worker in workers:
                await worker.hand_back()
            await anyio.sleep(0.5)


if __name__ == "__main__":  # as a child of `ckptflow up`
    child_processes.when_parent_ends(lambda: os.kill(os.getpid(), signal.SIGTERM))
    work(cast(Any, sys.argv[1]), sys.argv[2], None, print)
