"""The process of one run. A Ctrl-C in the worker's terminal is the worker's to answer, which hands the run back."""

import runpy
import signal
import sys
from uuid import UUID

from .. import process


def is_wanted(run: UUID) -> bool:
    """A process that is very slow to start may have been replaced. Prefect would let it repeat a completed run."""
    from prefect import get_client

    from ..flows import convert  # noqa: F401  the slow part comes before the question

    with get_client(sync_client=True) as client:
        state = client.read_flow_run(run).state
    return bool(state and (state.is_pending() or state.is_scheduled()))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    process.tune()
    if is_wanted(UUID(sys.argv[1])):
        runpy.run_module("prefect.engine", run_name="__main__")
