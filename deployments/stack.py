"""`ckptflow up`: a server and a worker for each pool, as children that end with this process however it ends."""

import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO

from prefect import settings

from ..errors import BadInputError
from ..storage.local.disk import disk_errors
from ..tasks.client import access, connection
from ..tasks.client.runs import POOLS, Kind
from ..tasks.client.server import child_processes
from ..tasks.heartbeat import heartbeat_seconds
from .gpus import NO_GPU, find_gpus
from .register import Changes, register
from .worker import HAND_BACK_SECONDS, default_name

RESTART_SECONDS = 5
POLL_SECONDS = "2"
LARGEST_LOG = 10_000_000


def run(host: str, port: int, changes: Changes, say: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM."""
    heartbeat_seconds()  # a bad setting is refused before the server starts
    current = settings.get_current_settings()
    given = current.server.api.auth_string or current.api.auth_string
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        near = ("::1" if address.version == 6 else "127.0.0.1") if address.is_unspecified else bound
        origin = _origin(near, port)
        published = stack.enter_context(access.claimed_home())
        password = given.get_secret_value() if given else access.kept_password()
        own = access.Server(f"{origin}/api", password)
        stack.enter_context(connection.using(own))

        say("Starting the Prefect server. The first start takes a moment.")
        log = stack.enter_context(_log("server"))

        def start_server(listener: socket.socket) -> "subprocess.Popen[bytes]":
            variables, advice = _server_variables(password), f"See {log.name}."
            return child_processes.start_server(
                f"{__package__}.server", listener, own.url, variables, log, advice, [host, bound]
            )

        server = start_server(listener)
        stack.callback(lambda: child_processes.stop(server))
        with connection.connect() as client:
            register(client, changes)
        access.publish(own, published)

        workers = [_KeptWorker(kind, stack.enter_context(_log(f"{kind}-worker")), say) for kind in POOLS]
        stack.callback(_stop, workers)
        for worker in workers:
            worker.keep_alive()
        _wait_until_online(workers)
        gpus = find_gpus()
        say(f"The GPU worker runs one job on each of {len(gpus)} GPUs." if gpus else NO_GPU)
        say(f"Logs are in {access.stack_folder()}. Ctrl-C stops the server and the workers.")
        if given:
            say("The password is the one in your Prefect settings.")
        else:
            say(f"The password is {password} (kept in {access.password_file()}).")
        if not address.is_loopback:
            say("This is plain HTTP, which shows the password to the network. Put a TLS proxy before it.")
        say(f"ckptflow is up. The UI is at {_origin(socket.gethostname(), port) if address.is_unspecified else origin}")
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(1)
                if server.poll() is not None:
                    say(f"The Prefect server has ended, so it is started again. See {log.name}.")
                    server = start_server(_listen(bound, port))
                for worker in workers:
                    worker.keep_alive()
                for each in (log, *(worker.log for worker in workers)):
                    _turn_over(each, LARGEST_LOG)
        say("Stopping. Unfinished jobs continue at the next start.")


def _origin(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda item: item[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise BadInputError(f"Cannot listen on {host}, port {port}: {cause}. Pass another --host or --port.") from None


def _log(name: str) -> IO[str]:
    path = access.stack_folder() / f"{name}.log"
    with disk_errors("write", path):
        log = path.open("a+", errors="replace")
    _turn_over(log, 0)
    return log


def _turn_over(log: IO[str], largest: int) -> None:
    """A log that is larger becomes NAME.log.1. It is copied, since its writers keep it open."""
    if os.fstat(log.fileno()).st_size > largest:
        with suppress(OSError):
            shutil.copyfile(log.name, f"{log.name}.1")
        os.ftruncate(log.fileno(), 0)


def _server_variables(password: str) -> dict[str, str]:
    defaults = {
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(access.stack_folder() / "ui"),  # the package may be read-only
    }
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return variables | {"PREFECT_SERVER_API_AUTH_STRING": password}


class _KeptWorker:
    """A worker that is started again when it dies. The runs of a dead one live on, in its process group."""

    def __init__(self, kind: Kind, log: IO[str], say: Callable[[str], None]) -> None:
        self.kind, self.log, self._say = kind, log, say
        self.name = default_name(kind)
        self.processes: list[subprocess.Popen[bytes]] = []
        self._next_start = 0.0

    def keep_alive(self) -> None:
        self.processes[:-1] = [process for process in self.processes[:-1] if _signal_group(process, 0)]
        if time.monotonic() < self._next_start or (self.processes and self.processes[-1].poll() is None):
            return
        if self.processes:
            self._say(f"The {self.kind.upper()} worker has ended, so it is started again. See {self.log.name}.")
        polling = "PREFECT_WORKER_QUERY_SECONDS"
        variables = {polling: os.environ.get(polling, POLL_SECONDS), "PYTHONUNBUFFERED": "1"}
        self.processes.append(
            child_processes.spawn(f"{__package__}.worker", [self.kind, self.name], variables, self.log)
        )
        self._next_start = time.monotonic() + RESTART_SECONDS


def _wait_until_online(workers: list[_KeptWorker]) -> None:
    deadline = time.monotonic() + child_processes.START_SECONDS
    with connection.connect() as client:
        for worker in workers:
            while not any(
                found.name.startswith(worker.name) for found in client.read_workers_for_work_pool(POOLS[worker.kind])
            ):
                if worker.processes[-1].poll() is not None or time.monotonic() > deadline:
                    raise BadInputError(f"The {worker.kind.upper()} worker did not start. See {worker.log.name}.")
                time.sleep(0.3)


def _stop(workers: list[_KeptWorker]) -> None:
    processes = [process for worker in workers for process in worker.processes]
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=HAND_BACK_SECONDS + child_processes.STOP_SECONDS)
    finally:
        for process in processes:
            _signal_group(process, signal.SIGKILL)
            process.wait()


def _signal_group(leader: "subprocess.Popen[bytes]", number: int) -> bool:
    """False if the group has no process left."""
    try:
        os.killpg(leader.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
