"""What a deployed run leaves for the flow that started it, for automations and on its page."""

import signal
from contextlib import suppress

import pytest
from prefect import flow
from prefect.deployments import run_deployment
from prefect.exceptions import FailedRun, TerminationSignal
from prefect.states import Pending

from ckptflow import BadInputError, Result
from ckptflow.flows.convert import convert
from ckptflow.tasks.client import artifacts
from ckptflow.tasks.client.internals import run_flow
from ckptflow.tasks.client.runs import CONVERT, failure_of
from ckptflow.tasks.support import call, step

pytestmark = pytest.mark.usefixtures("deployed")


@pytest.fixture
def events(monkeypatch):
    heard = []
    monkeypatch.setattr(
        "ckptflow.tasks.client.events.emit_event", lambda _name, **event: heard.append(event["payload"])
    )
    return heard


@pytest.fixture
def as_a_worker(client):
    """Runs the deployment here, and gives the run as another machine reads it."""

    started = []

    def run(**recipe):
        waiting = run_deployment(CONVERT, parameters={"recipe": recipe}, timeout=0)
        started.append(waiting.id)
        client.set_flow_run_state(waiting.id, Pending())
        with suppress(BadInputError):
            run_flow(convert, client.read_flow_run(waiting.id))
        return client.read_flow_run(waiting.id)

    yield run
    for each in started:
        client.delete_flow_run(each)


def test_the_state_holds_the_result_and_the_event_its_warnings(client, as_a_worker, events, llama, out):
    run = as_a_worker(source=str(llama), destination=f" {out}\r\n", to="megatron", max_shard_size="1GB", layers=2)
    result = Result.model_validate(run.state.result())
    assert result == artifacts.read_result(client, run, Result)
    ((warning,), (event,)) = result.report.warnings, events
    assert ("--max-shard-size" in warning, event["warnings"], event["destination"]) == (True, [warning], str(out))

    result.report.dropped = {"rule": [str(number) for number in range(90_000)]}
    assert artifacts.for_state(result).report.dropped["rule"][999:] == ["999", "and 89000 more"]


def test_a_dry_run_announces_no_checkpoint(as_a_worker, events, llama, out):
    run = as_a_worker(source=str(llama), destination=str(out), dry_run=True)
    assert (run.name, run.state.result()["dry_run"], events) == ("Dry run: llama to out", True, [])


@pytest.mark.parametrize(
    ("options", "start", "in_the_terminal"),
    [
        ({"to": "megatron", "tp": 3}, "TP 3 does not divide", "allows --tp 1"),
        ({"layers": "3-1"}, "Layers: list layers in rising order", "rising order"),
    ],
)
def test_a_failure_is_one_line_and_no_pickle(as_a_worker, events, caplog, llama, out, options, start, in_the_terminal):
    run = as_a_worker(source=str(llama), destination=str(out), **options)
    with pytest.raises(FailedRun, match=f"^{start}"):
        run.state.result()
    assert (run.state.data, [event["cause"] for event in events]) == (None, [run.state.message])
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == [run.state.message]
    assert in_the_terminal in str(failure_of(run))


def test_a_fault_of_our_own_keeps_its_traceback(as_a_worker, caplog, monkeypatch, llama, out):
    monkeypatch.setattr("ckptflow.pipeline.plan.planning.download", lambda _job: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        as_a_worker(source=str(llama), destination=str(out))
    assert "Traceback" in caplog.text


@pytest.mark.usefixtures("client")
def test_a_step_that_a_cancel_interrupts_logs_no_crash(caplog):
    @step("stalled")
    def stalled():
        raise TerminationSignal(signal.SIGTERM)

    @flow
    def cancelled():
        with pytest.raises(TerminationSignal):
            call(stalled)

    cancelled()
    assert ("Cancelled" in caplog.text, "Crash" in caplog.text) == (True, False)
