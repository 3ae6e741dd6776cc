"""Servers and workers as child processes that outlive a Ctrl-C but never their parent."""

import fcntl
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import httpx
from prefect.settings import get_current_settings

from ....errors import BadInputError

START_SECONDS = 240  # the first start migrates a database, which takes a minute on a busy machine
STOP_SECONDS = 10


@contextmanager
def _in_turn() -> Iterator[None]:
    """Two servers that start at once in a new home would both create its database's tables."""
    with ExitStack() as stack:
        with suppress(OSError):  # the server will say what is wrong with the home, if it matters
            home = get_current_settings().home
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((home / "ckptflow-start.lock").open("a")), fcntl.LOCK_EX)
        yield


@_in_turn()
def start_server(
    module: str,
    listener: socket.socket,
    url: str,
    variables: dict[str, str],
    log: IO[str],
    advice: str,
    arguments: Sequence[str] = (),
) -> "subprocess.Popen[bytes]":
    """Hand the socket to a module that calls `serve`, and wait until it answers at `url`."""
    with listener:
        server = spawn(module, [str(listener.fileno()), *arguments], variables, log, pass_fds=[listener.fileno()])
    try:
        # The socket listens already, so this waits for the server, or fails as soon as it dies.
        httpx.get(f"{url}/health", timeout=START_SECONDS, trust_env=False).raise_for_status()
    except BaseException as error:
        server.kill()
        server.communicate()
        if not isinstance(error, httpx.HTTPError):
            raise
        log.seek(0)
        causes = [line.strip() for line in log if "Error" in line] or [type(error).__name__]
        raise BadInputError(f"Prefect's server did not start ({causes[-1]:.200}). {advice}") from None
    return server


def spawn(
    module: str, arguments: list[str], variables: dict[str, str], log: IO[str], pass_fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """A child in a session of its own, with this process's Prefect settings. It should call `when_parent_ends`."""
    env = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", **os.environ}
    env |= get_current_settings().to_environment_variables(exclude_unset=True) | variables
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=env,
        pass_fds=pass_fds,
        start_new_session=True,
    )


def stop(server: "subprocess.Popen[bytes]") -> None:
    try:
        server.communicate(timeout=STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


def when_parent_ends(action: Callable[[], None]) -> None:
    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, or dies
        action()

    threading.Thread(target=wait, daemon=True).start()


def serve(app: Any, descriptor: int) -> None:
    import uvicorn

    os.umask(0o077)  # the database holds Secret blocks, and the key to them
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=3))
    when_parent_ends(lambda: setattr(server, "should_exit", True))
    server.run([socket.socket(fileno=descriptor)])
