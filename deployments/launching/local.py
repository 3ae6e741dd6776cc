"""Runs the convert flow in this process: on the Prefect server that can be found, or else on the embedded one."""

from contextlib import ExitStack
from typing import cast

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import Abort

from ...errors import StoppedError
from ...flows.convert import Caller, caller, convert
from ...pipeline.job import Job
from ...pipeline.run import direct
from ...pipeline.run.result import Result
from ...tasks.client import connection, guarded
from ...tasks.client.internals import run_flow
from ...tasks.heartbeat import heartbeat_seconds

ADVICE = f"{connection.ADVICE} --direct runs without Prefect."


def run(job: Job, again: FlowRun | None = None) -> Result:
    """`again` is an earlier run without a deployment, of which this becomes the next attempt."""
    heartbeat_seconds()  # a bad setting is refused before a run exists
    with ExitStack() as stack:
        if guarded.is_within_a_run():
            client = stack.enter_context(get_client(sync_client=True))
        else:
            if not connection.known_server():
                direct.preflight(job)  # nobody should wait for a server only to hear of a typing mistake
                job.progress.say(
                    "No Prefect server is configured, so the embedded one is starting. "
                    "This takes a moment (--direct runs without it)."
                )
            client = stack.enter_context(connection.connect(or_embedded=True, advice=ADVICE))
        stack.callback(caller.reset, caller.set(called := Caller(job)))
        try:
            if not again:
                return convert(job.recipe)
            with guarded.hosted():
                return cast(Result, run_flow(convert, again, {"recipe": job.recipe}))
        except Abort as reason:
            raise StoppedError(str(reason)) from None
        except Exception as error:
            if not (fault := connection.server_fault(error, client, ADVICE)):
                raise
            if not called.result:
                raise fault from None
            called.result.report.warnings.append(f"The job is done, but its run does not say so. {fault}")
            return called.result
