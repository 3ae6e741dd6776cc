"""Watches, on a real schedule."""

import json
import subprocess

import pytest

from support.environment import STORED
from support.jobs import COMMAND, made, snapshot
from support.models import make_llama, read_json
from support.service import eventually

pytestmark = pytest.mark.service


def jobs_of(stack, watch):
    return stack.find("flow_runs", flow_runs={"tags": {"all_": [f"watch-{watch}"]}})


def test_a_schedule_converts_a_new_release_to_s3_once(stack, hub, s3, model, tmp_path):
    options = ["--to", "megatron", "--tp", "2", "--cron", "* * * * *", "--settle", "1"]
    stack.command(
        "watch", "add", "org", "hf://org/*-llama", "--destination", s3.url("{name}/{revision}/tp{tp}"), *options
    )
    release = make_llama(tmp_path / "new", seed=2000)
    commit = hub.publish("org/new-llama", release)
    hub.publish("org/unwatched", release)
    (run,) = eventually(lambda: jobs_of(stack, "org"))
    stack.result(run)
    expected = snapshot(made(release, tmp_path / "direct", to="megatron", tp=2))
    assert s3.snapshot(f"new-llama/{commit}/tp2") == expected
    (tick,) = stack.find("flow_runs", flow_runs={"name": {"any_": ["watch org"]}}, sort="START_TIME_ASC", limit=1)
    assert tick["auto_scheduled"]

    stack.api("DELETE", f"/flow_runs/{run['id']}")  # as when old runs are cleared away
    (release / "README.md").write_text("A better card.")
    hub.publish("org/new-llama", release)
    assert {found["status"] for found in stack.json("watch", "check")["findings"]} <= {"skipped"}
    assert jobs_of(stack, "org") == []
    assert {key.rsplit("/tp2/")[0] for key in s3.list()} == {f"new-llama/{commit}"}

    (listed,) = stack.json("watch", "list")["watches"]
    assert (listed["name"], listed["cron"]) == ("org", "* * * * *")
    stack.command("watch", "remove", "org")
    assert [variable["name"] for variable in stack.find("variables")] == ["ckptflow_policy"]


def test_ticks_that_overlap_start_each_job_once(stack, model, tmp_path):
    (tmp_path / "recipes.yaml").write_text(
        "defaults: {destination: 'out/{revision}-{layers}'}\nmatrix: {layers: [1, 2]}"
    )
    (run := tmp_path / "run").mkdir()
    lists = ["--allow", "non-finite", "--allow", "no-tokenizer", "--exclude", "*.bak"]
    options = ["--recipes", "recipes.yaml", "--cron", "0 0 1 1 *", *lists]
    stack.command("watch", "add", "run", "run", *options, cwd=tmp_path)
    model.rename(run / "checkpoint-10")
    check = [*COMMAND, "watch", "check", "run", "--json"]
    ticks = [subprocess.Popen(check, env=stack.env, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(tick.communicate()[0])["findings"] for tick in ticks)
    assert first == second or [] in (first, second)
    recipe = jobs_of(stack, "run")[0]["parameters"]["recipe"]
    assert (recipe["allow"], recipe["exclude"]) == (["non-finite", "no-tokenizer"], ["*.bak"])
    assert sorted(stack.result(job)["destination"] for job in jobs_of(stack, "run")) == [
        str(tmp_path / "out" / f"checkpoint-10-{layers}") for layers in (1, 2)
    ]
    stack.command("watch", "remove", "run")


def test_a_release_waits_while_its_destination_has_an_unfinished_job(stack, gate, out):
    job = stack.submit("org/tiny-llama", out)
    stack.command(
        "watch",
        "add",
        "one",
        "org/tiny-llama",
        "--destination",
        out,
        "--overwrite",
        "--backfill",
        "--settle",
        "0",
        "--cron",
        "0 0 1 1 *",
    )
    (found,) = stack.json("watch", "check", "one")["findings"]
    assert (found["status"], "has not ended" in found["detail"]) == ("waiting", True)
    gate.open()
    stack.result(job)
    stack.command("watch", "remove", "one")


def test_a_ledger_holds_more_than_one_variable_can_and_reads_version_1(stack):
    from prefect.client.orchestration import SyncPrefectClient

    from ckptflow.tasks.client.ledger import Ledger

    stored = read_json(STORED / "watch-ledger-v1.json")
    stack.api("POST", "/variables/", {"name": "ckptflow_watch_a_1", "tags": ["ckptflow-watch-a"], "value": stored})
    marks = {f"was:{number:016x}:{number:064x}" for number in range(120)}
    with SyncPrefectClient(f"{stack.url}/api", auth_string=stack.password) as client:
        ledger, other = Ledger(client, "a"), Ledger(client, "a-b")
        ledger.add(marks)
        ledger.add({"seen:1"})
        other.add({"seen:2"})
        assert ledger.read() == {*marks, *stored["marks"], "seen:1"}
        assert len(stack.find("variables", variables={"tags": {"all_": ["ckptflow-watch-a"]}})) == 3
        ledger.clear()
        assert (ledger.read(), other.read()) == (set(), {"seen:2"})
        other.clear()
