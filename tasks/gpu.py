"""Sends the part of validation that runs models to the GPU pool. Nothing else of a job holds a GPU."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

from ..checks import Evidence
from ..errors import StoppedError, TransientError, UnusableGpuError
from ..pipeline.job import Job
from ..pipeline.run import validation
from ..pipeline.run.workload import Workload
from .child_runs import Crew, Helper
from .client.artifacts import read_result
from .client.runs import GPU_PREFLIGHT, GPU_VALIDATE, POOLS, Notes, NoWorkerError, failure_of, has_worker

ROLL_CALL_SECONDS = 30  # as long as the server takes to miss a worker


class GpuRoute:
    def __init__(self, crew: Crew, work: Workload) -> None:
        self._crew, self._work, self._job = crew, work, crew.attempt.job
        self._preflight: Helper | None = None
        self._fallback: str | None = None

    def preflight(self) -> None:
        """Before any weight moves, a GPU worker shows that it reaches the source and staging, and can run the level.

        If every GPU stays busy the writing starts meanwhile, and a late refusal stops it.
        """
        self._preflight = self._crew.start(GPU_PREFLIGHT, "gpu-preflight")
        self._await(self._preflight, self._crew.policy.share_wait)

    def run_models(self, job: Job, work: Workload) -> Evidence:
        if self._preflight and not self._preflight.state.is_final():
            self._crew.dismiss(self._preflight)
        losses = 0
        while not self._fallback:
            helper = self._crew.start(GPU_VALIDATE, "gpu-validate")
            with self._showing_progress(helper):
                self._await(helper)
            if helper.state.is_completed():
                job.progress.say(f"{helper.worker} of the GPU pool ran the {job.recipe.validate} check.")
                return read_result(self._crew.attempt.client, helper.run, Evidence)
            if not self._fallback:
                losses += 1
                self._survive(helper, losses)
        evidence = validation.run_models(job, work)
        evidence.warnings.append(self._fallback)
        return evidence

    @contextmanager
    def _showing_progress(self, helper: Helper) -> Iterator[None]:
        attempt, shown = self._crew.attempt, Notes()

        def show() -> None:
            nonlocal shown
            notes = Notes.of(helper.run)
            if notes.phase == "logits" and notes.total:
                if not shown.total:
                    attempt.begin("logits", notes.total)
                attempt.advance("logits", notes.done - shown.done)
                shown = notes
            elif notes.phase == "native":
                attempt.finish("logits")

        attempt.watchers.append(show)
        try:
            yield
        finally:
            attempt.watchers.remove(show)

    def _survive(self, helper: Helper, losses: int) -> None:
        failure = failure_of(helper.run)
        if not isinstance(failure, TransientError):
            raise StoppedError(f"{failure} Nothing was published.")
        if losses > self._crew.policy.crash_retries:
            raise NoWorkerError(f"The GPU pool lost the validation {losses} times. {failure}")
        self._job.progress.say(
            f"{helper.worker} lost the validation, so it goes on from the last finished layer. {failure}"
        )

    def _await(self, helper: Helper, patience: float = math.inf) -> None:
        """Until the helper has ended, has queued for `patience` seconds behind other jobs, or has been given up."""
        wait, absent_since = self._crew.policy.gpu_wait, None
        while not helper.state.is_final():
            if not helper.state.is_scheduled() or self._has_worker():
                absent_since = None
                if helper.seconds_waiting > patience:
                    return
            elif absent_since is None:
                absent_since = time.monotonic()
                then = "fails" if self._crew.policy.without_gpu == "fail" else "validates on the CPU"
                self._job.progress.say(f"No GPU worker is online. The job waits {wait:g} s for one, and then {then}.")
            elif time.monotonic() - absent_since >= wait:
                self._crew.dismiss(helper)
                cause = f"No worker of the pool {POOLS['gpu']} came online within {wait:g} s."
                self._do_without(cause, "Start one with ckptflow worker gpu")
                return
            left = patience - helper.seconds_waiting if absent_since is None else absent_since + wait - time.monotonic()
            self._crew.wait(lambda: helper.state.is_final(), min(max(left, 1), ROLL_CALL_SECONDS))
        if refusal := helper.refusal:
            raise refusal
        if isinstance(failure := failure_of(helper.run), UnusableGpuError):
            self._do_without(f"On {helper.worker}, {failure}", "Install a torch there that fits its GPU and driver")

    def _has_worker(self) -> bool:
        with suppress(httpx.HTTPError):
            return has_worker(self._crew.attempt.client, "gpu")
        return True  # while the server is away, no worker could take the run either

    def _do_without(self, cause: str, remedy: str) -> None:
        if self._crew.policy.without_gpu == "fail":
            raise NoWorkerError(f"{cause} {remedy}, or deploy with --without-gpu cpu, and retry the job.")
        validation.admit(self._job, self._work.blueprint)
        self._fallback = f"{cause} So the models ran on the CPU worker."
        self._job.progress.say(f"{cause} So the models will run on this worker.")
