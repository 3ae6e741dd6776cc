"""Jobs outlive their processes and their workers, and say how they ended."""

import json
import os
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.jobs import COMMAND, snapshot
from support.service import PATIENCE, background, eventually, process_of, worker_of

pytestmark = pytest.mark.service


@pytest.fixture
def notifications(stack):
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, body = f"http://127.0.0.1:{server.server_port}", {"subject": "{{subject}}", "body": "{{body}}"}
        stack.block("custom-webhook", "inbox", name="inbox", url=url, json_data=body)
        yield received
        server.shutdown()


def test_a_job_whose_worker_is_killed_completes_by_itself(stack, model, gate, tmp_path, out):
    alive = [stack.submit("org/tiny-llama", tmp_path / name) for name in "ab"]  # they fill the first worker
    alive = [stack.wait(run, "RUNNING") for run in alive]
    with stack.worker("doomed") as worker:
        run = stack.halfway(stack.submit("org/tiny-llama", out))
        assert worker_of(run) == "doomed"
        os.killpg(worker.pid, signal.SIGKILL)
    crash = eventually(lambda: next((state for state in stack.states(run) if state["name"] == "Crashed"), None))
    assert "No heartbeat" in crash["message"]
    gate.open()
    assert stack.result(run)["bytes_reused"] > 0
    assert snapshot(out) == snapshot(model)
    assert [(stack.wait(run)["state_name"], stack.read(run)["run_count"]) for run in alive] == [("Completed", 1)] * 2


def test_crashes_are_retried_only_so_often_and_each_final_end_is_notified(
    stack, notifications, model, gate, tmp_path, out
):
    stack.command("deploy", "--crash-retries", "1", "--notify", "custom-webhook/inbox")
    bad = stack.submit(model, tmp_path / "bad", layers=9)
    run, killed = stack.submit("org/tiny-llama", out), []
    for _ in range(2):
        killed.append(eventually(lambda: (pid := stack.read(run)["labels"].get("ckptflow.pid")) not in killed and pid))
        os.kill(killed[-1], signal.SIGKILL)
    run = stack.wait(run)
    assert (run["state_name"], run["run_count"]) == ("Failed", 2)
    assert (stack.wait(bad)["state_name"], stack.read(bad)["run_count"]) == ("Failed", 1)

    gate.open()
    assert "1 of 1 jobs succeeded" in stack.command("retry", run["name"]).stdout
    eventually(lambda: len(notifications) >= 3)
    stack.command("deploy", "--crash-retries", "3", "--notify", "none")
    bodies = {message["subject"]: message["body"] for message in notifications}
    assert (len(notifications), len(bodies)) == (3, 3)
    assert "it has 4 layers" in bodies["ckptflow: tiny-llama to bad failed"]
    assert "Gave up after crash 2" in bodies["ckptflow: tiny-llama to out failed"]
    assert str(out) in bodies["ckptflow: tiny-llama to out completed"]


def test_a_plain_convert_is_retried_here_from_another_folder(stack, model, gate, tmp_path):
    gate.status = 403
    stack.command("convert", "org/tiny-llama", "plain", cwd=tmp_path, status=3)
    (failed,) = stack.json("jobs", "--limit", "1")["jobs"]
    assert (failed["state"], failed["name"]) == ("Failed", "tiny-llama to plain")

    gate.status = None
    with subprocess.Popen([*COMMAND, "retry", failed["id"]], env=stack.env, stderr=subprocess.DEVNULL) as second:
        eventually(lambda: process_of(stack.read(failed)) == second.pid)
        second.kill()
    assert "is gone" in next(line for line in stack.command("jobs").stdout.splitlines() if " Lost " in line)

    gate.open()
    done = subprocess.run([*COMMAND, "retry", "--failed", "--json"], env=stack.env, capture_output=True, check=False)
    (outcome,) = (job for job in json.loads(done.stdout)["jobs"] if job["destination"] == str(tmp_path / "plain"))
    assert outcome["result"]["bytes_reused"] > 0
    assert snapshot(tmp_path / "plain") == snapshot(model)
    assert (stack.read(failed)["state_name"], stack.read(failed)["run_count"]) == ("Completed", 3)
    assert "is Completed" in stack.command("retry", failed["id"], status=2).stderr


def test_a_submitted_job_outlives_the_terminal_that_follows_it(stack, model, gate, out, tmp_path):
    log, page = tmp_path / "terminal.log", tmp_path / "report.html"
    arguments = ["convert", "org/tiny-llama", str(out), "--submit", "--report", str(page)]
    with background(arguments, stack.env, log, "Running on") as terminal:
        terminal.send_signal(signal.SIGINT)
        assert terminal.wait(PATIENCE) == 130
    gate.open()
    assert ("left running" in page.read_text(), "same command" in log.read_text()) == (True, False)
    run = stack.json(*re.search(r"ckptflow (jobs \w+)", log.read_text())[1].split())
    assert stack.result(run)["destination"] == str(out)
