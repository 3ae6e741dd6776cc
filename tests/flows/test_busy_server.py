"""A server that is busy, that limits its clients, or that refuses them, as Prefect Cloud does."""

import random
import threading
from itertools import pairwise

import pytest
from prefect import settings, states
from prefect.exceptions import Abort
from pydantic import BaseModel

import ckptflow
from ckptflow import BadInputError, Recipe, TransientError
from ckptflow.cli.app import run as run_command
from ckptflow.flows.convert import convert
from ckptflow.tasks.client import artifacts, connection
from ckptflow.tasks.client.access import Server
from ckptflow.tasks.client.internals import run_flow
from ckptflow.tasks.client.runs import CONVERT
from support.environment import STORED
from support.jobs import snapshot
from support.models import read_json
from support.service import Gate

BUSY = 503, "Service Unavailable", {}


class Names(BaseModel):
    names: list[str]


@pytest.fixture(autouse=True)
def _through_the_proxy(server, prefect_proxy):
    with (
        connection.using(Server(prefect_proxy.url, server.password)),
        settings.temporary_settings({settings.PREFECT_CLIENT_MAX_RETRIES: 0}),
    ):
        yield


def is_beat(call):
    return call.path.endswith("/labels")


def test_a_job_asks_for_no_slot_and_seldom_for_anything(prefect_proxy, hub, llama, out, monkeypatch):
    """Five heartbeats are a minute."""
    monkeypatch.setenv("CKPTFLOW_HEARTBEAT", "1")
    hub.publish("org/model", llama)
    gate, stalled = Gate(hub, llama), threading.Event()
    hub.fault = lambda read, body: (read.stop > gate.start and stalled.set()) or gate.answer(read, body)

    def count(call):
        if stalled.is_set() and not gate.opened.is_set() and (minute or is_beat(call)):
            minute.append(call)
            if sum(map(is_beat, minute)) > 5:
                gate.open()

    minute, prefect_proxy.fault = [], count
    ckptflow.convert(Recipe(source="org/model", destination=out))
    assert [call.path for call in prefect_proxy.calls if "concurrency" in call.path] == []
    assert len(minute) <= 20


def test_a_rate_limit_is_waited_out(prefect_proxy, hub, llama, out, monkeypatch):
    monkeypatch.setenv("CKPTFLOW_HEARTBEAT", "1")
    hub.publish("org/model", llama)
    gate, refused = Gate(hub, llama), []

    def limit(call):
        if b'"ckptflow.phase":"write"' in call.body and len(refused) < 2:
            refused.append(call)
            return 429, "Slow down", {"Retry-After": 2}
        return gate.open() if len(refused) == 2 else None

    prefect_proxy.fault = limit
    ckptflow.convert(Recipe(source="org/model", destination=out))
    own = [call for call in prefect_proxy.calls if is_beat(call) or call.path.endswith("/flow_runs/filter")]
    assert next(later.time - call.time for call, later in pairwise(own) if call is refused[0]) >= 2


def test_a_published_job_is_not_failed_by_a_busy_server(prefect_proxy, llama, out):
    prefect_proxy.fault = lambda call: BUSY if out.exists() and "/logs" not in call.path else None
    result = ckptflow.convert(Recipe(source=llama, destination=out))
    assert ("its run does not say so" in result.report.warnings[-1], snapshot(out)) == (True, snapshot(llama))


def test_a_job_that_cannot_begin_meets_a_transient_fault(prefect_proxy, llama, out):
    prefect_proxy.fault = lambda call: BUSY if call.path.endswith("/flow_runs/") else None
    with pytest.raises(TransientError, match="HTTP 503"):
        ckptflow.convert(Recipe(source=llama, destination=out))


def test_a_deployed_job_that_the_server_lets_down_is_retried_and_not_failed(
    client, deployed, prefect_proxy, llama, out
):
    recipe = {"recipe": {"source": str(llama), "destination": str(out)}}
    identity = client.read_deployment_by_name(CONVERT).id
    run = client.create_flow_run_from_deployment(identity, parameters=recipe, state=states.Pending())
    prefect_proxy.fault = lambda call: BUSY if b'"type":"result"' in call.body else None
    with pytest.raises(Abort):
        run_flow(convert, run)
    assert client.read_flow_run(run.id).state_name == "Crashed"
    client.delete_flow_run(run.id)


@pytest.mark.parametrize(
    ("command", "path", "answer", "status", "words"),
    [
        ("watch add w /runs --destination /o/{revision}", "/deployments/", BUSY, 3, "HTTP 503"),
        ("jobs", "/flow_runs/filter", (429, "Rate limit exceeded", {}), 3, "Rate limit exceeded"),
        ("jobs", "/flow_runs/filter", (403, "Your key has expired", {}), 2, "Your key has expired"),
        ("watch add w /runs --destination /o/{revision}", "/deployments/", (403, "maximum number", {}), 2, "maximum"),
    ],
)
def test_a_refusal_is_one_line_with_the_servers_reason(
    deployed, prefect_proxy, capsys, command, path, answer, status, words
):
    prefect_proxy.fault = lambda call: answer if call.path.endswith(path) else None
    assert run_command(command.split()) == status
    error = capsys.readouterr().err
    assert (words in error, error.count("\n")) == (True, 1)


def test_pools_need_a_paid_plan(prefect_proxy, capsys):
    refusals = {"/ckptflow-cpu": (404, "", {}), "/work_pools/": (403, "Your plan does not support hybrid pools", {})}
    prefect_proxy.fault = lambda call: next(
        (answer for end, answer in refusals.items() if call.path.endswith(end)), None
    )
    assert run_command(["deploy"]) == BadInputError.exit_code
    error = capsys.readouterr().err
    assert ("does not support hybrid pools" in error, "need a paid plan" in error) == (True, True)


def test_a_result_of_any_size_comes_back_whole_and_without_escape_codes(client, prefect_proxy):
    run, chance = client.create_flow_run(convert, state=states.Completed()), random.Random(0)
    names = [f"model.layers.{number}.{chance.randbytes(25).hex()}" for number in range(90_000)]
    for stored in (names, names[:2]):
        artifacts.store_result(prefect_proxy.client, run.id, Names(names=[*stored, "odd\x1b"]))
        assert artifacts.read_result(prefect_proxy.client, run, Names).names == [*stored, r"odd\x1b"]
    assert sum(b'"part"' in call.body for call in prefect_proxy.calls) > 1


def test_a_version_2_result_opens(client):
    run, sample = client.create_flow_run(convert, state=states.Completed()), read_json(STORED / "result-v2.json")

    def store(data):
        return str(client.create_artifact(artifacts.ArtifactCreate(type="result", data=data, flow_run_id=run.id)).id)

    *parts, head = sample
    store(head | {"parts": [store(part) for part in parts]})
    assert artifacts.read_result(client, run, Names).names == ["a", "b"]
