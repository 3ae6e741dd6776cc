"""The recover flow, for pools that no `ckptflow worker` serves. Such a worker does the same all the time."""

import time
from uuid import UUID

from prefect import get_client
from prefect.runtime import flow_run

from ..tasks.client.guarded import guarded_flow
from ..tasks.client.schedules import tidy_runs
from ..tasks.heartbeat import beating
from ..tasks.recovery import Recovery
from ..tasks.support import run_log


@guarded_flow(name="recover", persist_result=False)
def recover() -> None:
    """Mark silent runs as crashed, schedule crashed jobs again, and fail those that have crashed too often."""
    with get_client(sync_client=True) as client, beating(client):
        tidy_runs(client)
        recovery = Recovery(client, run_log().info, UUID(flow_run.id))
        recovery.look()
        while recovery.is_in_doubt:
            time.sleep(recovery.seconds)
            recovery.look()
