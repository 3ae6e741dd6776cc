"""Signals end a job promptly, even in the middle of a stalled download, and leave no process behind."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from support.jobs import COMMAND, command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

pytestmark = pytest.mark.faults

PATIENCE = 40  # under the minute after which a stalled request fails by itself


@contextlib.contextmanager
def stalled_job(hub, llama, out, *options, from_byte=9):
    """The command, in a process group of its own as under a shell, once it waits for the Hub."""
    stalled, released = threading.Event(), threading.Event()

    def stall(read, _body):
        if read.start >= from_byte:
            stalled.set()
            released.wait()

    hub.publish("org/model", llama)
    hub.fault = stall
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit it if it were ignored
    job = subprocess.Popen(
        [*COMMAND, "convert", "org/model", out, *options], stderr=subprocess.PIPE, text=True, process_group=0
    )
    try:
        assert stalled.wait(300)
        yield job
    finally:
        job.kill()
        released.set()


def children(process):
    return [
        int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize(
    ("number", "options", "from_byte"),
    [
        (signal.SIGINT, ["--direct"], 8),
        (signal.SIGINT, ["--direct"], 9),
        (signal.SIGTERM, ["--direct"], 9),
        (signal.SIGINT, [], 9),
        (signal.SIGTERM, [], 9),
    ],
    ids=str,
)
def test_a_signal_stops_the_job(hub, llama, out, number, options, from_byte):
    with stalled_job(hub, llama, out, *options, from_byte=from_byte) as job:
        servers = children(job)
        os.killpg(job.pid, number)
        _, stderr = job.communicate(timeout=PATIENCE)
    assert (job.returncode, "Interrupted" in stderr, "Traceback" in stderr) == (130, True, False), stderr
    assert not any(map(is_running, servers))
    assert not out.exists()


def test_the_embedded_server_ends_with_a_killed_job(hub, llama, out):
    with stalled_job(hub, llama, out) as job:
        (server,) = children(job)
    deadline = time.monotonic() + PATIENCE
    while is_running(server) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(server)


def test_an_embedded_server_that_cannot_start_is_explained(llama, out):
    done = command("convert", llama, out, env=os.environ | {"PREFECT_HOME": str(llama / "LICENSE" / "prefect")})
    assert (done.returncode, "did not start" in done.stderr, "Traceback" in done.stderr) == (2, True, False), (
        done.stderr
    )


IN_A_FINALISER = """
import signal, time, weakref
from prefect.exceptions import TerminationSignal
from ckptflow import process

def terminate(number, _frame):
    raise TerminationSignal(number)

process.tune()
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, terminate)
for number in (signal.SIGINT, signal.SIGTERM):
    try:
        weakref.finalize(set(), signal.raise_signal, number)
        time.sleep(20)
    except BaseException as error:
        print(type(error).__name__)
"""


def test_a_signal_that_arrives_within_a_finaliser_is_not_lost():
    done = subprocess.run([sys.executable, "-c", IN_A_FINALISER], capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (["KeyboardInterrupt", "TerminationSignal"], "")
