"""MinIO and a Prefect server on loopback, started as the tests start them."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from measuring import files_in, remove

from support import environment, s3
from support.proxy import Proxy

BUCKET = "bench"


class Minio(ExitStack):
    """`settings` lead a job straight to the server, and `counted` through a proxy that lists its requests."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        if not s3.MINIO:
            sys.exit("Set TEST_MINIO to the minio program, as `make bench` does.")
        folder.mkdir()
        self.callback(remove, folder)
        os.environ.update(environment.s3_settings(folder, "http://127.0.0.1"))
        port, self._client = self.enter_context(s3.server(folder))
        self._client.create_bucket(Bucket=BUCKET)
        self.data = folder / "data" / BUCKET
        self.proxy = Proxy(port)
        self.callback(self.proxy.close)
        self.through = partial(environment.s3_settings, folder)
        self.settings, self.counted = self.through(f"http://127.0.0.1:{port}"), self.through(self.proxy.endpoint)

    def reads(self, within: str = "") -> list[int]:
        """The size of each range that was asked for through the proxy, of the keys that hold this text."""
        spans = (each.headers["Range"] for each in list(self.proxy.requests) if within in each.path)
        bounds = (span.removeprefix("bytes=").split("-") for span in spans if span)
        return [int(last) + 1 - int(first) for first, last in bounds]

    def url(self, prefix: str) -> str:
        return f"s3://{BUCKET}/{prefix}"

    def upload(self, folder: Path, prefix: str) -> str:
        for path in files_in(folder):
            self._client.upload_file(str(path), BUCKET, f"{prefix}/{path.relative_to(folder)}")
        return self.url(prefix)

    def remove(self, prefix: str) -> None:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{prefix}/"):
            for item in page.get("Contents", []):
                self._client.delete_object(Bucket=BUCKET, Key=item["Key"])
        remove(*self.data.parent.glob(".minio.sys/tmp/.trash/*"))  # or the server empties it during a timed run


@contextmanager
def prefect_server(home: Path) -> Iterator[dict[str, str]]:
    """Yields the settings that lead a job to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = {"PREFECT_HOME": str(home), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
    command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--host", "127.0.0.1", f"--port={port}"]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while not _answers(f"{settings['PREFECT_API_URL']}/health"):
            if server.poll() is not None:
                sys.exit("The Prefect server did not start.")
            time.sleep(0.5)
        yield settings
    finally:
        server.terminate()
        server.wait()


def _answers(url: str) -> bool:
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
        return True
    return False
