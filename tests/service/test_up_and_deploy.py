"""The stack itself. The last test stops it, so this file's name sorts last."""

import json
import os
import signal

import httpx
import pytest

from support.jobs import command, snapshot
from support.service import assert_keeps_strangers_out, eventually, group_is_alive, processes

pytestmark = pytest.mark.service

SECRET = "hf_dummy_token_from_a_block"


def test_deploying_again_changes_nothing_and_a_secret_block_reaches_only_the_run(stack, hub, model, out):
    def registered():
        kinds = ("work_pools", "work_queues", "deployments", "automations")
        found = {kind: sorted((item["name"], item["id"]) for item in stack.find(kind)) for kind in kinds}
        return found, len(stack.deployment("recover/default")["schedules"])

    before = registered()
    assert "no block secret/token" in stack.command("deploy", "--secret", "HF_TOKEN=token", status=2).stderr
    stack.block("secret", "token", value=SECRET)
    stack.command("deploy", "--secret", "HF_TOKEN=token", "--gpu-limit", "1")
    assert "HF_TOKEN from the block token" in stack.command("deploy").stdout
    assert registered() == before
    assert stack.api("GET", "/work_pools/ckptflow-gpu")["concurrency_limit"] == 1

    (model / "NOTICE").write_text("In no cache yet. Only small files are read with the token.")
    hub.publish("org/tiny-llama", model)
    result = stack.result(run := stack.submit("org/tiny-llama", out))
    assert f"Bearer {SECRET}" in {read.token for read in hub.reads}
    stored = [
        result,
        stack.read(run),
        stack.deployment(),
        stack.find("logs", logs={"flow_run_id": {"any_": [run["id"]]}}),
    ]
    assert SECRET not in json.dumps(stored)


def test_the_server_refuses_a_bad_recipe(stack):
    path = f"/deployments/{stack.deployment()['id']}/create_flow_run"
    for fault in ({"destination": "relative"}, {"to": "onnx"}, {"memory": "lots"}, {"trust_remote_code": True}):
        recipe = {"source": "/a", "destination": "/b"} | fault
        assert stack.http.post(path, json={"parameters": {"recipe": recipe}}).status_code == httpx.codes.CONFLICT
    for source in ("hf://The_Token@org/name", "s3://key:The_Token@b/k", "https://b.example/k?Signature=The_Token"):
        answer = stack.http.post(path, json={"parameters": {"recipe": {"source": source, "destination": "/b"}}})
        assert (answer.status_code, "without a password" in answer.text) == (httpx.codes.CONFLICT, True)
        assert "The_Token" not in answer.text
    assert not any(b"The_Token" in file.read_bytes() for file in stack.folder.glob("prefect/prefect.db*"))


def test_only_the_user_gets_in(stack):
    assert_keeps_strangers_out(f"{stack.url}/api", stack.password)
    home = stack.folder / "prefect"
    assert (home / "ckptflow" / "password").read_text().strip() == stack.password
    for name in ("prefect.db", "ckptflow", "ckptflow/password", "ckptflow/address"):
        assert (home / name).stat().st_mode & 0o077 == 0, name
    assert not any(stack.password in log.read_text() for log in home.glob("ckptflow/*.log"))
    stranger = stack.env | {"PREFECT_HOME": str(stack.folder / "stranger"), "PREFECT_API_URL": f"{stack.url}/api"}
    assert "PREFECT_API_AUTH_STRING" in command("jobs", env=stranger).stderr


def children(stack):
    return {each.pid: each.command for each in processes() if each.parent == stack.process.pid}


def test_up_replaces_a_killed_worker_whose_job_lives_on(stack, model, gate, out):
    before, run = children(stack), stack.halfway(stack.submit("org/tiny-llama", out))
    os.kill(next(pid for pid, arguments in before.items() if "worker cpu" in arguments), signal.SIGKILL)
    eventually(lambda: children(stack).keys() - before.keys())
    gate.open()
    stack.result(run)
    assert snapshot(out) == snapshot(model)


def test_up_replaces_a_killed_server_under_a_job_that_is_not_disturbed(stack, model, gate, out):
    run = stack.halfway(stack.submit("org/tiny-llama", out))
    os.kill(next(pid for pid, arguments in children(stack).items() if ".server" in arguments), signal.SIGKILL)
    eventually(lambda: "server has ended" in stack.log.read_text())
    eventually(stack.answers)
    eventually(lambda: stack.read(run)["labels"]["ckptflow.beats"] > run["labels"]["ckptflow.beats"] + 1)
    gate.open()
    stack.result(run)
    assert (stack.read(run)["run_count"], snapshot(out)) == (1, snapshot(model))


def test_ctrl_c_stops_all_that_up_started_and_keeps_its_jobs_for_later(stack, gate, out):
    assert "running already" in stack.command("up", "--port", "0", status=2).stderr
    run, started = stack.halfway(stack.submit("org/tiny-llama", out)), children(stack)
    os.killpg(stack.process.pid, signal.SIGINT)
    assert (stack.process.wait(120), len(started)) == (0, 3)
    eventually(lambda: not any(map(group_is_alive, started)), 10)
    assert "Traceback" not in stack.log.read_text()
    assert "No Prefect server" in stack.command("deploy", status=2).stderr
    (job,) = stack.json("jobs", "--limit", "1")["jobs"]
    assert (job["id"], job["state"]) == (run["id"], "AwaitingRetry")
