"""The flow, against a real Prefect server."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import time

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort

import ckptflow
from ckptflow import BadInputError, Recipe
from ckptflow.cli.app import run as run_command
from ckptflow.deployments.launching import local
from ckptflow.flows.convert import convert as flow
from ckptflow.hazards import HazardError
from ckptflow.pipeline.job import Job, find_cache_dir
from support.jobs import command, made, snapshot
from support.models import edit_weights, weights
from support.ranks import rank_path

STEPS = ["download", "truncate", "convert", "reshard", "write-1", "validate", "upload"]
OPTIONS = {"to": "megatron-ranks", "tp": 2, "pp": 2, "layers": 2}
BARE = """
import sys, httpx
from prefect import get_client
from ckptflow.flows.convert import convert

@convert.on_completion
def knock(flow, flow_run, state):
    print(httpx.post(f"{get_client().api_url}flows/filter", trust_env=False).status_code)

convert({"source": sys.argv[1], "destination": sys.argv[2]})
"""


def last_run(until):
    """The newest flow run and its tasks by name, once the task `until` and all before it are recorded."""
    with get_client(sync_client=True) as client:
        (run,) = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)
        for _ in range(300):
            found = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
            tasks = {task.name: task for task in found}
            needed = {item.id for task in found for inputs in task.task_inputs.values() for item in inputs}
            if (
                until in tasks
                and needed <= {task.id for task in found}
                and all(task.state and task.state.is_final() for task in found)
            ):
                return run, tasks
            time.sleep(0.1)
    raise AssertionError(f"{until} was never recorded: {tasks}")


def states(until="upload"):
    return {name: task.state_name for name, task in last_run(until)[1].items()}


@pytest.mark.usefixtures("client")
class TestOnAServer:
    def test_the_flow_runs_the_named_tasks_and_writes_what_direct_writes(self, hub, llama, tmp_path, out):
        hub.publish("org/model", llama)
        recipe = Recipe(source="org/model", destination=out, **OPTIONS)
        ckptflow.convert(recipe)
        run, tasks = last_run("upload")
        assert states() == dict.fromkeys(STEPS, "Completed")
        assert run.parameters == {"recipe": recipe.model_dump(mode="json")}
        assert all(any(task.task_inputs.values()) for name, task in tasks.items() if name != "download")
        assert snapshot(out) == snapshot(made(llama, tmp_path / "direct", **OPTIONS))

        assert ckptflow.convert(recipe).bytes_downloaded == 0
        assert [name for name in STEPS if states()[name] != "Cached"] == ["truncate", "convert"]

    def test_only_the_units_of_a_lost_file_run_again(self, llama, out):
        def run():
            return local.run(Job(Recipe(source=llama, destination=out, **OPTIONS), find_cache_dir(), unit_size=40_000))

        run()
        expected = snapshot(out)
        rank_path(out, "00_001").unlink()
        assert run().files_written == 1
        found = states()
        assert {state for name, state in found.items() if name.startswith("write")} == {"Cached", "Completed"}
        assert (found["write-1"], found["validate"], found["upload"]) == ("Cached", "Completed", "Completed")
        assert snapshot(out) == expected

    def test_the_flow_can_be_called_with_plain_parameters(self, llama, out):
        result = flow({"source": str(llama), "destination": str(out), "dry_run": True})
        assert (result.dry_run, out.exists()) == (True, False)
        assert states("reshard") == {
            "download": "Completed",
            "truncate": "Cached",
            "convert": "Cached",
            "reshard": "Completed",
        }

    def test_a_passing_fault_is_retried(self, hub, llama, out):
        hub.publish("org/model", llama)
        failures = [503] * 3  # one more than a request's own retries
        hub.fault = lambda read, _: failures.pop() if read.start > 8 and failures else None
        ckptflow.convert(Recipe(source="org/model", destination=out))
        assert last_run("upload")[1]["write-1"].run_count == 2
        assert snapshot(out) == snapshot(llama)

    def test_bad_input_is_not_retried(self, llama, out):
        edit_weights(llama, {"model.norm.weight": weights(llama)["model.norm.weight"] * 1e9})
        with pytest.raises(BadInputError, match="overflow"):
            ckptflow.convert(Recipe(source=llama, destination=out, dtype="fp16"))
        run, tasks = last_run("write-1")
        assert (run.state_name, tasks["write-1"].state_name, tasks["write-1"].run_count) == ("Failed", "Failed", 1)
        assert list(out.parent.iterdir()) == []

    def test_nan_fails_the_job_at_once_and_retry_can_allow_it(self, llama, out, monkeypatch, capsys):
        def cli(*arguments):
            status = run_command([*arguments, "--json"])
            return status, json.loads(capsys.readouterr().out)["jobs"][0]

        edit_weights(llama, {"model.norm.weight": weights(llama)["model.norm.weight"] * float("nan")})
        events = []
        monkeypatch.setattr(
            "ckptflow.tasks.client.events.emit_event", lambda name, **event: events.append((name, event))
        )
        with pytest.raises(HazardError):
            ckptflow.convert(Recipe(source=llama, destination=out, allow="no-tokenizer", exclude="*.bak"))
        run, tasks = last_run("validate")
        _, listed = cli("jobs")
        assert (listed["state"], tasks["validate"].run_count, events[0][0]) == ("Failed", 1, "ckptflow.job.failed")
        status, again = cli("retry", str(run.id))
        assert (status, again["status"], out.exists()) == (2, "failed", False)
        for cause in (listed["cause"], again["error"], events[0][1]["payload"]["cause"]):
            assert re.search("model.norm.weight.*--allow non-finite", cause)

        assert cli("retry", str(run.id), "--allow", "non-finite")[1]["status"] == "done"
        recipe = last_run("upload")[0].parameters["recipe"]
        assert (recipe["allow"], recipe["exclude"]) == (["no-tokenizer", "non-finite"], ["*.bak"])

    def test_escape_codes_reach_no_log_artifact_or_state(self, llama, tmp_path, caplog):
        odd = "odd\x1b]0;title\x07\x9b2J"
        edit_weights(llama, {odd: weights(llama)["model.norm.weight"]})
        ckptflow.convert(Recipe(source=llama, destination=tmp_path / odd))
        with pytest.raises(BadInputError):
            ckptflow.convert(Recipe(source=llama, destination=tmp_path / "refused", to="megatron"))
        with get_client(sync_client=True) as client:
            runs, artifacts = client.read_flow_runs(), client.read_artifacts()
        stored = json.dumps([[(run.name, run.state.message, run.labels) for run in runs], [a.data for a in artifacts]])
        assert (caplog.text.count(r"odd\x1b") > 2, re.findall("[\x07\x1b\x9b]", caplog.text)) == (True, [])
        assert (r"odd\\x1b" in stored, re.findall(r"\\u00(07|1b|9b)", stored)) == (True, [])

    def test_the_command_shows_no_traceback_for_a_failed_flow(self, server, llama, out):
        env = os.environ | {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.password}
        done = command("convert", llama, out, "--layers", "9", env=env)
        assert (done.returncode, done.stderr.count("\n"), "it has 4 layers" in done.stderr) == (2, 1, True)
        assert states("truncate")["truncate"] == "Failed"


@pytest.mark.service
def test_two_first_runs_at_once_work_and_a_bare_flow_gets_a_server_with_a_password(llama, tmp_path, out):
    env = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect")}
    with subprocess.Popen(
        [sys.executable, "-c", BARE, llama, tmp_path / "bare"], env=env, stdout=subprocess.PIPE
    ) as bare:
        done = command("convert", llama, out, "--to", "megatron", "--layers", "2", "--json", env=env)
        assert bare.stdout.read().split() == [b"401"]
    assert (bare.returncode, snapshot(tmp_path / "bare")) == (0, snapshot(llama))
    assert json.loads(done.stdout)["files_written"] == len(snapshot(out))
    assert "takes a moment" in done.stderr
    assert "Traceback" not in done.stderr
    database = sqlite3.connect(tmp_path / "prefect" / "prefect.db")
    recorded = database.execute("select name from task_run where state_type = 'COMPLETED'")
    assert sorted(name for (name,) in recorded) == sorted(STEPS * 2)


def test_a_server_that_refuses_is_named(hub, llama, out):
    done = command("convert", llama, out, env=os.environ | {"PREFECT_API_URL": f"{hub.endpoint}/api"})
    assert done.returncode in (2, 3)
    assert "The Prefect server at 127.0.0.1" in done.stderr
    assert "Traceback" not in done.stderr
