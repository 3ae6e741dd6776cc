"""The contract with the parts of Prefect that it does not document. A new release must pass this."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
import pytest
from prefect import flow
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.runner._flow_run_executor import FlowRunExecutorContext
from prefect.states import Cancelling, Failed, Pending

from ckptflow.tasks.client import internals
from support.environment import ROOT

UNDOCUMENTED = re.compile(r"prefect\.(_|server|flow_engine|task_engine|runner|utilities\.engine)|(?<!self)\._[a-z]")


def test_no_other_file_reaches_into_prefect():
    files = [path for folder in ("tasks", "flows", "deployments") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in files if UNDOCUMENTED.search(path.read_text())] == ["internals.py"]


def test_a_worker_takes_only_what_it_chooses(client):
    class Worker(internals.ChoosingWorker):
        type = "choosy"

        def choose(self, offers):
            offered.extend(run.name for run in offers)
            return []

    async def poll():
        async with Worker("choosy") as worker:
            return await worker.get_and_submit_flow_runs()

    offered = []
    client.create_work_pool(WorkPoolCreate(name="choosy", type="process"))
    deployment = client.create_deployment(client.create_flow_from_name("any"), "choosy", work_pool_name="choosy")
    client.create_flow_run_from_deployment(deployment, name="due")
    assert (asyncio.run(poll()), offered) == ([], ["due"])


@pytest.mark.parametrize(("state", "is_killed"), [(Cancelling, True), (Pending, False)])
def test_the_event_of_an_earlier_cancel_kills_no_retry(client, monkeypatch, state, is_killed):
    async def hear():
        async with FlowRunExecutorContext() as context:
            context._observer.on_cancelling(run.id)

    async def cancel(_manager, run):
        killed.append(run.id)

    killed, manager = [], internals.CancellationManager
    run = client.create_flow_run(flow(lambda: None, name="retried"), state=state())
    monkeypatch.setattr(manager, "cancel_by_id", manager.cancel_by_id)
    monkeypatch.setattr(manager, "cancel", cancel)
    internals.ignore_stale_cancellations()
    asyncio.run(hear())
    assert set(killed) == ({run.id} if is_killed else set())


def test_a_run_that_has_failed_runs_again_as_itself(client):
    double = flow(lambda number: 2 * number, name="double")
    run = client.create_flow_run(double, state=Failed())
    assert internals.run_flow(double, run, {"number": 4}) == 8
    assert client.read_flow_run(run.id).state_name == "Completed"


@pytest.mark.parametrize("path", ["/deployments/{deployment}/create_flow_run", "/flow_runs/{run}/labels"])
def test_writers_queue_and_are_not_turned_away(server, client, path):
    deployment = client.create_deployment(client.create_flow_from_name("any"), "busy")
    url = server.url + path.format(deployment=deployment, run=client.create_flow_run_from_deployment(deployment).id)
    method = "PATCH" if path.endswith("labels") else "POST"
    with httpx.Client(auth=tuple(server.password.split(":")), trust_env=False, timeout=120) as http:
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda _: http.request(method, url, json={"name": uuid4().hex}).is_success, range(16))
        assert list(answers) == [True] * 16
