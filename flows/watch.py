"""The watch flow: one tick of a watch. It starts a job for each new release, and waits for none."""

from contextlib import suppress
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.runtime import flow_run
from prefect.states import Completed, State
from prefect.utilities.urls import url_for
from pydantic import ValidationError

from ..errors import CkptflowError, some
from ..pipeline.job import find_cache_dir
from ..pipeline.recipe import Recipe
from ..tasks.client import remote
from ..tasks.client.artifacts import publish_links
from ..tasks.client.guarded import guarded_flow
from ..tasks.client.ledger import Ledger
from ..tasks.client.names import has_made_up_name
from ..tasks.client.runs import CONVERT, deployment, find_runs, in_state, recipe_fields
from ..tasks.client.schedules import tidy_runs
from ..tasks.heartbeat import beating
from ..tasks.support import run_log
from ..watch.definition import Watch
from ..watch.tick import Finding, Tick, outcome

FLOW_NAME = "watch"
TAG_PREFIX = "watch-"  # each job of a watch has this tag, with the watch's name


def _name() -> str:
    with suppress(ValidationError):
        if has_made_up_name():
            return f"watch {Watch.model_validate(flow_run.parameters.get('watch')).name}"
    return str(flow_run.name)


@guarded_flow(name=FLOW_NAME, flow_run_name=_name, persist_result=False)
def watch_releases(watch: Watch) -> State[None]:
    """Look for new releases, and start a job for each. ckptflow watch add writes its parameter."""
    with get_client(sync_client=True) as client, beating(client):
        tidy_runs(client)
        findings = tick(client, watch)
        jobs = [client.read_flow_run(UUID(run)) for finding in findings for run in finding.runs]
    for finding in findings:
        run_log().info("%s is %s: %s", finding.source, finding.status, finding.detail)
    for job in jobs:
        run_log().info("Started %s: %s", job.name, url_for(job) or job.id)
    if jobs:
        publish_links(jobs, key="ckptflow-jobs", description="The jobs that this tick started")
    if errors := [f"{finding.source}: {finding.detail}" for finding in findings if finding.status == "error"]:
        raise CkptflowError(f"{outcome(findings)} The next tick tries again: {some(errors)}")
    run_log().info("%s Looked at %s.", outcome(findings), some(watch.sources))
    return Completed(message=outcome(findings))


def tick(client: SyncPrefectClient, watch: Watch, *, dry_run: bool = False) -> list[Finding]:
    """Marks keep a release from being started again for good, and idempotency keys until its marks are stored."""
    ledger, identity = Ledger(client, watch.name), deployment(client, f"{FLOW_NAME}/{watch.name}").id

    def submit(recipe: Recipe, key: str, name: str) -> str:
        options = {"name": name, "idempotency_key": f"{identity}-{key}", "tags": [TAG_PREFIX + watch.name]}
        return str(remote.submit(client, recipe, **options).id)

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
