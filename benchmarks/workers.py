"""Sharing and resuming a whole job on S3, its validation included."""

import os
import socket
import socketserver
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from measuring import Finding, Run, alternate, convert, gigabytes, measure, remove, synthetic
from servers import Minio

from support.service import Stack

LINK = 2_000_000  # bytes a second, both ways together; so slow that two cores can stand in for four machines
CHUNK = 1 << 15
WORKERS, UNITS = 4, 20  # smaller units than the least part of an upload could not be joined by the server
LEAST_GAIN, KILLED_AT, MOST_AGAIN = 3.4, 0.9, 0.2


class Link(socketserver.ThreadingTCPServer):
    """A relay to a port on loopback. All its connections share one rate."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._port, self._lock, self._free_at = port, threading.Lock(), 0.0
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request: socket.socket, _address: object) -> None:
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            (answers := threading.Thread(target=self._pass_on, args=(server, request), daemon=True)).start()
            self._pass_on(request, server)
            answers.join()

    def _pass_on(self, sender: socket.socket, receiver: socket.socket) -> None:
        receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := sender.recv(CHUNK):
                with self._lock:
                    self._free_at = due = max(self._free_at, time.monotonic()) + len(data) / LINK
                receiver.sendall(data)
                time.sleep(max(0.0, due - time.monotonic()))
        with suppress(OSError):
            receiver.shutdown(socket.SHUT_WR)


def _units_of(model: Path) -> dict[str, str]:
    return {"CKPTFLOW_UNIT_SIZE": str(int(gigabytes(model) * 1e9 / UNITS))}


def sharing(folder: Path, rounds: int) -> Iterator[Finding]:
    model, stack = synthetic(folder / "model", "thin", 128), Stack(folder)
    with Minio(folder / "minio") as minio, ExitStack() as running:
        source, links = minio.upload(model, "source"), [Link(minio.proxy.port) for _ in range(WORKERS)]
        stack.env |= minio.through(links[0].endpoint) | _units_of(model)
        del stack.env["CKPTFLOW_HEARTBEAT"]
        running.enter_context(stack.running())
        for number, link in enumerate(links[1:], 2):
            running.enter_context(stack.worker(f"cache-{number}", **minio.through(link.endpoint)))

        def job(workers: int) -> Run:
            minio.remove("output")
            remove(*filter(Path.is_dir, folder.glob("cache*")))
            started, run = time.monotonic(), stack.submit(source, minio.url("output"), to="megatron", workers=workers)
            while (state := stack.read(run)["state"])["type"] in ("SCHEDULED", "PENDING", "RUNNING"):
                time.sleep(1)
            assert state["type"] == "COMPLETED", state["message"]
            return Run(time.monotonic() - started, 0)

        alone, shared = alternate({str(count): partial(job, count) for count in (1, WORKERS)}, rounds).values()
    gain = statistics.median(one.seconds / many.seconds for one, many in zip(alone, shared, strict=True))
    seconds = " and ".join(f"{statistics.median(run.seconds for run in runs):.0f}" for runs in (alone, shared))
    what = f"{WORKERS} workers against 1, each behind a slow link, validated"
    yield Finding(what, f"{LEAST_GAIN} times as fast", f"{gain:.2f} times ({seconds} s)", gain >= LEAST_GAIN)


def resuming(folder: Path, rounds: int) -> Iterator[Finding]:
    """The retry has no cache, as on another machine."""
    model, shares = synthetic(folder / "model", "thin", 128), []
    with Minio(folder / "minio") as minio:
        command = convert(minio.upload(model, "source"), minio.url("output"), "--to megatron")
        settings = minio.counted | _units_of(model) | {"CKPTFLOW_CACHE_DIR": str(folder / "cache")}

        def afresh() -> None:
            remove(folder / "cache")
            minio.proxy.reset()

        measure(command, settings)
        whole, read_back = sum(minio.reads()), sum(minio.reads("/units/"))
        for _ in range(rounds):
            minio.remove("output")
            afresh()
            with subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.DEVNULL) as process:
                while sum(minio.reads("/units/")) < KILLED_AT * read_back and process.poll() is None:
                    time.sleep(0.005)
                process.kill()
            assert process.returncode < 0, "the job ended before it was killed"
            afresh()
            measure(command, settings)
            shares.append(sum(minio.reads()) / whole)
    share = statistics.median(shares)
    what = f"A job to S3, killed at {KILLED_AT:.0%} of its validation and retried"
    yield Finding(what, f"reads at most {MOST_AGAIN:.0%} again", f"{share:.0%}", share <= MOST_AGAIN)
