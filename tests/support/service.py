"""A running `ckptflow up`, the commands that talk to it, and ways to hold a job in the middle."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from collections import namedtuple
from contextlib import contextmanager, suppress

import httpx
import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from ckptflow.tests.support.jobs import COMMAND, command

PATIENCE = 300
UNIT_SIZE = "30KB"  # about eight units for the tiny Llama
Process = namedtuple("Process", "pid parent group command")
FINAL = ("COMPLETED", "FAILED", "CANCELLED")


def eventually(find, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.4)
    return found


def processes():
    """Without those that have ended and wait to be reaped."""
    arguments = ["ps", "-A", "-ww", "-o", "stat=,pid=,ppid=,pgid=,args="]
    lines = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=True).stdout.splitlines()
    rows = (line.split(maxsplit=4) for line in lines)
    return [Process(*map(int, row[1:4]), row[-1]) for row in rows if "Z" not in row[0]]


def group_is_alive(pid):
    return any(each.group == pid for each in processes())


@contextmanager
def background(arguments, env, log, ready):
    """A command in a process group of its own, as under a shell, once it has printed `ready`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit it if it were ignored
    with log.open("w") as stream:
        process = subprocess.Popen([*COMMAND, *arguments], env=env, stdout=stream, stderr=stream, process_group=0)
    try:
        eventually(lambda: ready in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        if process.returncode is None:  # or its id may be another's by now
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(90)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Stack:
    """Commands find its server as a user's would: through PREFECT_HOME, with no address set."""

    def __init__(self, folder):
        self.folder, self.log, self.port = folder, folder / "up.log", "0"
        self.env = os.environ | {
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_WORKER_QUERY_SECONDS": "1",
            "CKPTFLOW_CACHE_DIR": str(folder / "cache"),
            "CKPTFLOW_HEARTBEAT": "6",
            "CKPTFLOW_TIMEOUT": str(PATIENCE),  # a gate holds requests for minutes
            "CKPTFLOW_UNIT_SIZE": UNIT_SIZE,
        }

    @contextmanager
    def running(self, *options):
        with background(["up", "--port", self.port, *options], self.env, self.log, "is up") as self.process:
            self.url = self.log.read_text().split()[-1]
            self.port = self.url.rpartition(":")[2]
            self.password = re.search(r"The password is (\S+)", self.log.read_text())[1]
            auth = tuple(self.password.split(":"))
            with httpx.Client(base_url=f"{self.url}/api", auth=auth, timeout=PATIENCE, trust_env=False) as self.http:
                yield self

    def worker(self, name, *options, **env):
        env = self.env | {"CKPTFLOW_CACHE_DIR": str(self.folder / name)} | env
        return background(["worker", "cpu", "--name", name, *options], env, self.folder / f"{name}.log", "started!")

    def command(self, *arguments, status=0, **options):
        done = command(*arguments, env=self.env, **options)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self.command(*arguments, "--json", **options).stdout)

    def api(self, method, path, body=None):
        """SQLite answers 503 when two writers meet."""
        while (response := self.http.request(method, path, json=body)).status_code == 503:
            time.sleep(0.1)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def find(self, kind, **filters):
        return self.api("POST", f"/{kind}/filter", filters)

    def deployment(self, name="convert/default"):
        return self.api("GET", f"/deployments/name/{name}")

    def answers(self):
        with suppress(httpx.TransportError):
            return self.deployment()

    def submit(self, source, destination, **options):
        recipe = {"source": str(source), "destination": str(destination), **options}
        path = f"/deployments/{self.deployment()['id']}/create_flow_run"
        return self.api("POST", path, {"parameters": {"recipe": recipe}})

    def read(self, run):
        return self.api("GET", f"/flow_runs/{run['id']}")

    def wait(self, run, *types):
        """Until it is in a state of one of these types, or has ended for good."""
        return eventually(lambda: (now := self.read(run))["state_type"] in (*types, *FINAL) and now)

    def result(self, run):
        run = self.wait(run)
        assert run["state_name"] == "Completed", run["state"]["message"]
        (artifact,) = self.artifacts(run, "result")
        return artifact["data"]

    def states(self, run):
        states = self.api("GET", f"/flow_run_states/?flow_run_id={run['id']}")
        return sorted(states, key=lambda state: state["timestamp"])

    def children(self, run):
        found = self.find("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [run["id"]]}})
        return {child["name"].partition(" of ")[0]: child for child in found}

    def artifacts(self, run, kind):
        return self.find("artifacts", artifacts={"flow_run_id": {"any_": [run["id"]]}, "type": {"any_": [kind]}})

    def logs(self, run):
        return self.find("logs", logs={"flow_run_id": {"any_": [run["id"]]}})

    def logged(self, run, text):
        return eventually(lambda: [log["message"] for log in self.logs(run) if text in log["message"]], 60)[0]

    def halfway(self, run):
        """Once it has told the server of written bytes, and of no more by its next heartbeat."""
        heard = {}

        def stands_still():
            labels = (now := self.read(run))["labels"]
            heard[labels.get("ckptflow.beats", 0)] = done = labels.get("ckptflow.done")
            return done and heard.get(labels["ckptflow.beats"] - 1) == done and now

        return eventually(stands_still)

    def block(self, kind, name, /, **data):
        block_type = self.api("GET", f"/block_types/slug/{kind}")["id"]
        schema = self.find("block_schemas", block_schemas={"block_type_id": {"any_": [block_type]}})[0]["id"]
        self.api(
            "POST",
            "/block_documents/",
            {"name": name, "data": data, "block_type_id": block_type, "block_schema_id": schema},
        )


def worker_of(run):
    return run["labels"]["prefect.worker.name"]


def process_of(run):
    return run["labels"]["ckptflow.pid"]


class Gate:
    """Stands before the end of a Hub model's weights. Until it opens, reads there get `status`, or else no answer."""

    def __init__(self, hub, model, status=None, at=0.5):
        self.opened, self.status = threading.Event(), status
        self.start = (model / "model.safetensors").stat().st_size * at
        hub.fault = self.answer

    def answer(self, read, _body):
        if read.stop > self.start and not self.opened.is_set():
            if self.status:
                return self.status
            self.opened.wait()
        return None

    def open(self):
        self.opened.set()


def assert_keeps_strangers_out(url, password):
    """Only the password lets a request in, and not even that from another site or under another name."""
    own, auth = url.removesuffix("/api"), tuple(password.split(":"))

    def status(auth, **headers):  # with no Content-Type, which a page can send unasked
        return httpx.post(f"{url}/flows/filter", content="{}", auth=auth, headers=headers, trust_env=False).status_code

    def stream(token, **options):
        address = url.replace("http", "ws", 1) + "/events/in"
        with connect(address, subprotocols=["prefect"], proxy=None, **options) as socket:
            socket.send(json.dumps({"type": "auth", "token": token}))
            return json.loads(socket.recv())["type"]

    assert [status(auth), status(auth, Origin=own), status(None), status((auth[0], "wrong"))] == [200, 200, 401, 401]
    foreign = ("http://other.example", "null", "http://127.0.0.1:1")
    assert {status(auth, Origin=origin) for origin in foreign} == {403}
    assert status(auth, Host="other.example", Origin="http://other.example") == 400
    assert stream(password, origin=own) == "auth_success"
    with pytest.raises(ConnectionClosed):
        stream("ckptflow:wrong")
    with pytest.raises(InvalidStatus, match="403"):
        stream(password, origin=foreign[0])
