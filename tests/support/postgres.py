"""A PostgreSQL server on loopback, which can be killed and started again."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptflow.tests.support.service import eventually, processes

USER = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root


def program(name):
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    assert found, "This test needs PostgreSQL's server programs, on PATH or where Debian puts them."
    return found


class Postgres:
    @contextmanager
    def running(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port, password = str(listener.getsockname()[1]), secrets.token_hex(8)
        self.url = f"postgresql+asyncpg://prefect:{password}@127.0.0.1:{self.port}/postgres"
        with tempfile.TemporaryDirectory() as folder:
            self.options = {"cwd": folder, "user": USER, "stdout": subprocess.DEVNULL}
            Path(folder, "password").write_text(password)
            for path in (folder, Path(folder, "password")) if USER else ():
                shutil.chown(path, USER)
            settings = ["--username=prefect", "--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8"]
            subprocess.run(
                [program("initdb"), "data", "--no-sync", "--no-locale", *settings], check=True, **self.options
            )
            self.start()
            try:
                yield self
            finally:
                self.process.send_signal(signal.SIGINT)
                self.process.wait()

    def start(self):
        address = ["-h", "127.0.0.1", "-p", self.port]
        self.process = subprocess.Popen([program("postgres"), "-D", "data", "-k", "", *address], **self.options)
        ask = [program("pg_isready"), "--quiet", *address]
        eventually(lambda: self.process.poll() is not None or not subprocess.run(ask).returncode)
        assert self.process.poll() is None

    def kill(self):
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no further child
        pids = {self.process.pid, *(each.pid for each in processes() if each.parent == self.process.pid)}
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        eventually(lambda: not pids & {each.pid for each in processes()})
