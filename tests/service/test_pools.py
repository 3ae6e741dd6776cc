"""Several workers, several jobs, and the GPU pool."""

import json
import os
import signal
from datetime import datetime
from itertools import accumulate

import pytest

from ckptflow.pipeline.recipe import parse_size
from support.jobs import interrupt, made, snapshot
from support.service import UNIT_SIZE, eventually, process_of, worker_of

pytestmark = pytest.mark.service

RANKS = {"to": "megatron-ranks", "tp": 2}


def set_policy(stack, **fields):
    policy = stack.api("GET", "/variables/name/ckptflow_policy")["value"]
    stack.api("PATCH", "/variables/name/ckptflow_policy", {"value": policy | fields})


@pytest.fixture
def _paused_gpu_pool(stack):
    stack.api("PATCH", "/work_pools/ckptflow-gpu", {"is_paused": True})
    yield
    stack.api("PATCH", "/work_pools/ckptflow-gpu", {"is_paused": False})
    set_policy(stack, gpu_wait=600, without_gpu="fail")


class TestWithASecondWorker:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def second(cls, stack):
        with stack.worker("second") as worker:
            yield worker

    def test_two_workers_share_a_job_through_s3(self, stack, s3, model, tmp_path):
        arguments = ["--to", "megatron-ranks", "--tp", "2", "--workers", "2", "--staging", s3.url("staging")]
        result = stack.json("convert", s3.publish("source", model), s3.url("out"), *arguments, "--submit")
        run = stack.read(stack.json("jobs", "--limit", "1")["jobs"][0])
        share = stack.children(run)["share-2"]
        assert worker_of(share) != worker_of(run)
        assert 0 < share["labels"]["ckptflow.done"] < result["bytes_written"] == sum(result["files"].values())
        stack.logged(run, f"{worker_of(share)} wrote share-2")
        assert s3.snapshot("out") == snapshot(made(model, tmp_path / "alone", **RANKS))

    def test_a_check_that_is_left_for_the_end_is_shared(self, stack, model, tmp_path, out, monkeypatch):
        monkeypatch.setattr("ckptflow.pipeline.run.validation.validate", lambda *_: interrupt())
        with pytest.raises(KeyboardInterrupt):
            made(model, out, unit_size=parse_size(UNIT_SIZE), staging=str(tmp_path / "shared"), validate="none")
        run = stack.submit(model, out, workers=2, staging=str(tmp_path / "shared"))
        stack.result(run)
        stack.logged(run, f"{worker_of(stack.children(run)['check-2'])} passed check-2")
        assert snapshot(out) == snapshot(model)

    def test_a_lost_share_costs_only_its_unfinished_units(self, stack, model, gate, tmp_path, out):
        run = stack.submit("org/tiny-llama", out, workers=2, staging=str(tmp_path / "shared"))
        share = stack.halfway(eventually(lambda: stack.children(run).get("share-2")))
        os.kill(process_of(share), signal.SIGKILL)
        gate.open()
        stack.result(run)
        words = stack.logged(run, "share-2 left").split()
        assert 0 < int(words[2]) < int(words[4])
        assert (stack.read(run)["run_count"], snapshot(out)) == (1, snapshot(model))

    def test_twenty_jobs_at_once_keep_to_the_limit_of_the_pool(self, stack, model, tmp_path):
        stack.command("deploy", "--cpu-limit", "3")  # the workers alone would allow four
        matrix = {"layers": [1, 2, 3, 4], "max_shard_size": [f"{size}0KB" for size in range(5, 10)]}
        defaults = {"source": "org/tiny-llama", "destination": "out/{layers}-{max_shard_size}"}
        (tmp_path / "jobs.yaml").write_text(json.dumps({"defaults": defaults, "matrix": matrix}))
        try:
            outcomes = stack.json("run", "jobs.yaml", "--submit", cwd=tmp_path)["jobs"]
        finally:
            stack.api("PATCH", "/work_pools/ckptflow-cpu", {"concurrency_limit": None})
        assert [outcome["status"] for outcome in outcomes] == ["done"] * 20
        assert len(list(tmp_path.glob("out/*/ckptflow.json"))) == 20

        runs = stack.find("flow_runs", flow_runs={"name": {"like_": "0KB"}})
        changes = sorted(
            (datetime.fromisoformat(state["timestamp"]), {"Pending": 1, "Completed": -1}.get(state["name"], 0))
            for run in runs
            for state in stack.states(run)
        )
        assert (len(runs), max(accumulate(change for _, change in changes))) == (20, 3)
        assert len({worker_of(run) for run in runs}) == 2

    def test_a_worker_that_is_stopped_hands_its_job_to_another(self, stack, second, model, gate, tmp_path):
        runs = [stack.submit("org/tiny-llama", tmp_path / name) for name in "abc"]  # more than one worker takes
        moved = [run for run in runs if worker_of(stack.wait(run, "RUNNING")) == "second"]
        os.killpg(second.pid, signal.SIGINT)
        assert (second.wait(60), "Traceback" in (stack.folder / "second.log").read_text()) == (0, False)
        gate.open()
        for run in runs:
            assert snapshot(tmp_path / stack.result(run)["destination"]) == snapshot(model)
        history = [state["name"] for state in stack.states(moved[0])]
        assert ("AwaitingRetry" in history, "Crashed" in history, "Failed" in history) == (True, False, False)


def test_a_job_writes_the_shares_that_no_worker_is_free_for(stack, model, out):
    set_policy(stack, share_wait=1)
    stack.api("PATCH", "/work_pools/ckptflow-cpu", {"concurrency_limit": 1})
    try:
        stack.result(run := stack.submit(model, out, workers=3))
    finally:
        stack.api("PATCH", "/work_pools/ckptflow-cpu", {"concurrency_limit": None})
        set_policy(stack, share_wait=120)
    assert [child["state_name"] for child in stack.children(run).values()] == ["Cancelled"] * 2
    assert snapshot(out) == snapshot(model)


def test_a_source_that_the_gpu_worker_cannot_reach_is_refused_before_any_write(stack, hub, model, out):
    deployment = stack.deployment("gpu-preflight/default")
    path = f"/deployments/{deployment['id']}"
    stack.api("PATCH", path, {"job_variables": {"env": {"HF_HUB_OFFLINE": "1"}}})
    try:
        done = stack.command("convert", "org/tiny-llama", out, "--validate", "logits", "--submit", status=2)
    finally:
        stack.api("PATCH", path, {"job_variables": deployment["job_variables"]})
    assert "gpu-preflight on" in done.stderr
    assert "must reach its source and its staging" in done.stderr
    assert hub.bytes_served(".safetensors") < (model / "model.safetensors").stat().st_size / 4
    assert not out.exists()


@pytest.mark.usefixtures("_paused_gpu_pool")
def test_without_a_gpu_worker_a_job_says_so_and_then_fails_or_falls_back(stack, model, out):
    set_policy(stack, gpu_wait=3)
    done = stack.command("convert", model, out, "--validate", "logits", "--submit", status=3)
    assert "came online within 3 s" in done.stderr
    run = stack.find("flow_runs", flows={"name": {"any_": ["convert"]}}, sort="START_TIME_DESC", limit=1)[0]
    stack.logged(run, "No GPU worker is online")
    assert not out.exists()

    set_policy(stack, gpu_wait=0, without_gpu="cpu")
    report = stack.result(stack.submit(model, out, validate="logits"))["report"]
    assert (report["level"], bool(report["layers"])) == ("logits", True)
    assert any("ran on the CPU worker" in warning for warning in report["warnings"])
