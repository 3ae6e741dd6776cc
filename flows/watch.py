"""The watch flow: one tick of a watch. It starts a job for each new release, and waits for none."""

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.runtime import flow_run

from ..errors import CkptflowError, some
from ..pipeline.job import find_cache_dir
from ..pipeline.recipe import Recipe
from ..tasks.client import remote
from ..tasks.client.guarded import guarded_flow
from ..tasks.client.ledger import Ledger
from ..tasks.client.runs import CONVERT, deployment, find_runs, in_state, recipe_fields
from ..tasks.client.schedules import tidy_runs
from ..tasks.heartbeat import beating
from ..tasks.support import run_log
from ..watch.definition import Watch
from ..watch.tick import Finding, Tick

FLOW_NAME = "watch"


def _name() -> str:
    return f"watch {Watch.model_validate(flow_run.parameters['watch']).name}"


@guarded_flow(name=FLOW_NAME, flow_run_name=_name, persist_result=False)
def watch_releases(watch: Watch) -> None:
    """Look for new releases, and start a job for each. ckptflow watch add writes its parameter."""
    with get_client(sync_client=True) as client, beating(client):
        tidy_runs(client)
        findings = tick(client, watch)
    for finding in findings:
        run_log().info("%s is %s: %s", finding.source, finding.status, finding.detail)
    if errors := [f"{finding.source}: {finding.detail}" for finding in findings if finding.status == "error"]:
        raise CkptflowError(f"The next tick tries these again. {some(errors)}")


def tick(client: SyncPrefectClient, watch: Watch, *, dry_run: bool = False) -> list[Finding]:
    """Marks keep a release from being started again for good, and idempotency keys until its marks are stored."""
    ledger, identity = Ledger(client, watch.name), deployment(client, f"{FLOW_NAME}/{watch.name}").id

    def submit(recipe: Recipe, key: str) -> str:
        return str(remote.submit(client, recipe, idempotency_key=f"{identity}-{key}", tags=[f"watch-{watch.name}"]).id)

    def busy() -> list[str]:
        unfinished = in_state("SCHEDULED", "PENDING", "RUNNING", "PAUSED", "CRASHED", "CANCELLING")
        runs = find_runs(client, deployment_id={"any_": [deployment(client, CONVERT).id]}, state=unfinished)
        return [str(recipe_fields(run).get("destination")) for run in runs]

    earlier = ledger.read()
    look = Tick(watch, earlier, find_cache_dir(), None if dry_run else submit, busy)
    look.run()
    if not dry_run:
        ledger.add(look.marks - earlier)
    return look.findings
