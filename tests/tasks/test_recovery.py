"""Recovery, look by look, against a real server. Its silences are counts of looks, so nothing here waits."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import httpx
import pytest
from prefect import flow, states
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.events.actions import DoNothing
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from ckptflow.deployments import automations, engine, worker
from ckptflow.deployments.register import Changes, register
from ckptflow.flows.recover import recover
from ckptflow.tasks import recovery as recovering
from ckptflow.tasks.client import schedules
from ckptflow.tasks.client.internals import run_flow
from ckptflow.tasks.client.runs import CONVERT, TAG, Notes, failure_of, find_runs
from ckptflow.tasks.recovery import Recovery

RECIPE = {"recipe": {"source": "/a", "destination": "/b"}}


@pytest.fixture
def job(client, deployed):
    """Makes a job in a state, and afterwards takes them all away."""

    def make(state, deployment=CONVERT):
        identity = client.read_deployment_by_name(deployment).id
        run = client.create_flow_run_from_deployment(
            identity, parameters=RECIPE if deployment == CONVERT else {}, state=state
        )
        made.append(run)
        return client.read_flow_run(run.id)

    made = []
    yield make
    for run in made:
        client.set_flow_run_state(run.id, states.Cancelled(), force=True)


def looks_until_it_moves(client, recovery, run, between=lambda: None, most=12):
    before = client.read_flow_run(run.id).state_id
    for looks in range(1, most + 1):
        recovery.look()
        if (state := client.read_flow_run(run.id).state).id != before:
            return looks, state.name
        between()
    return None


@pytest.mark.parametrize(
    ("state", "outcome"),
    [
        (states.Running, (6, "AwaitingRetry")),
        (states.Pending, (8, "AwaitingRetry")),
        (states.Cancelling, (6, "Cancelled")),
        (states.Crashed, (1, "AwaitingRetry")),
    ],
)
def test_a_run_that_nobody_speaks_for_moves_on(client, job, state, outcome):
    assert looks_until_it_moves(client, Recovery(client, print), job(state())) == outcome


def test_a_run_is_judged_by_its_own_heartbeat_and_a_strangers_not_at_all(client, job):
    run, notes = job(states.Running()), Notes(heartbeat=12)
    slow = job(states.Running())
    Notes(heartbeat=60).store(client, slow.id)
    other = client.create_flow_run(flow(lambda: None, name="convert"), state=states.Running())
    recovery = Recovery(client, print)
    assert not looks_until_it_moves(client, recovery, run, lambda: notes.beat().store(client, run.id), most=7)
    assert [client.read_flow_run(each.id).state_name for each in (slow, other)] == ["Running"] * 2


def test_after_an_outage_a_run_has_time_to_be_heard(client, job, prefect_proxy):
    run, recovery = job(states.Running()), Recovery(prefect_proxy.client, print)
    assert not looks_until_it_moves(client, recovery, run, most=5)
    prefect_proxy.fault = lambda _call: (503, "Away", {})
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}), pytest.raises(httpx.HTTPError):
        recovery.look()
    prefect_proxy.fault = lambda _call: None
    assert looks_until_it_moves(client, recovery, run) == (3, "AwaitingRetry")


def test_a_container_has_half_an_hour_to_start(client, monkeypatch):
    client.create_work_pool(WorkPoolCreate(name="cluster", type="kubernetes"))
    run = client.create_flow_run(flow(lambda: None), tags=[TAG], state=states.Pending(), work_pool_name="cluster")
    recovery = Recovery(client, print)
    assert not looks_until_it_moves(client, recovery, run, most=8)
    monkeypatch.setattr(recovering, "CONTAINER_START", timedelta(0))
    assert looks_until_it_moves(client, recovery, run) == (1, "Crashed")


def test_crashes_are_retried_before_newer_jobs_and_only_so_often(client, job):
    run, recovery, outcomes = job(states.Running()), Recovery(client, print), []
    for _ in range(4):
        client.set_flow_run_state(run.id, states.Crashed(message="Killed."))
        outcomes.append(looks_until_it_moves(client, recovery, run))
        assert client.read_flow_run(run.id).next_scheduled_start_time in (run.expected_start_time, None)
    assert outcomes == [(1, "AwaitingRetry"), (3, "AwaitingRetry"), (3, "AwaitingRetry"), (1, "Failed")]
    assert str(failure_of(client.read_flow_run(run.id))) == "Gave up after crash 4. Killed."


def test_new_jobs_wait_until_the_dead_are_back_in_line(client, job):
    dead, alive, new = job(states.Running()), job(states.Running()), job(states.Scheduled())
    (cpu,) = worker.make_workers("cpu", "w", None, print)
    cpu.recovery, notes = Recovery(client, print), Notes()
    for _ in range(6):
        assert cpu.choose([new]) == []
        cpu.recovery.look()
        notes.beat().store(client, alive.id)
    again = client.read_flow_run(dead.id)
    assert cpu.choose([again, new]) == [again]
    cpu.recovery.look()
    assert cpu.choose([again, new]) == [again, new]


def test_a_process_that_comes_too_late_does_not_repeat_the_job(job):
    kinds = (states.Pending, states.AwaitingRetry, states.Running, states.Completed)
    assert [engine.is_wanted(job(state()).id) for state in kinds] == [True, True, False, False]


def test_the_flow_recovers_too_and_keeps_only_its_latest_runs(client, job, monkeypatch):
    monkeypatch.setattr(schedules, "KEPT_RUNS", 2)
    monkeypatch.setenv("CKPTFLOW_HEARTBEAT", "1")
    identity, now = client.read_deployment_by_name("recover/default").id, datetime.now(UTC)
    *_, older, newer = [job(states.Completed(), "recover/default") for _ in range(2)]
    old = client.create_flow_run_from_deployment(
        identity, state=states.Scheduled(scheduled_time=now - timedelta(days=1))
    )
    client.set_flow_run_state(old.id, states.Completed())
    client.create_flow_run_from_deployment(identity)
    crashed, own = job(states.Crashed()), job(states.Pending(), "recover/default")
    run_flow(recover, own)
    assert client.read_flow_run(crashed.id).state_name == "AwaitingRetry"
    assert {run.id for run in find_runs(client, deployment_id={"any_": [identity]})} == {older.id, newer.id, own.id}


def test_deploying_removes_the_automations_of_the_first_release_and_no_other(client):
    names = [*automations.RETIRED, own := uuid4().hex]
    for name in names:
        client.create_automation(AutomationCore(name=name, trigger=EventTrigger(expect={"x"}), actions=[DoNothing()]))
    register(client, Changes())
    assert [name for name in names if client.read_automations_by_name(name)] == [own]
