"""Prefect's embedded server, as a child process that outlives a Ctrl-C but never its parent.

Left to Prefect, the server shares the terminal's process group. Ctrl-C then kills it first, and the flow spends a
minute trying to report that it was interrupted. And if the parent is killed, that server runs for ever.
"""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
from functools import cache

import httpx
from prefect.settings import get_current_settings

from ..errors import BadInputError

START_SECONDS = 240  # the first start migrates a database, which takes a minute on a busy machine
STOP_SECONDS = 10


@cache
def api_url() -> str:
    """Start the server on loopback, once per process, and wait until it answers."""
    settings = get_current_settings()
    env = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", **os.environ}
    env |= settings.to_environment_variables(exclude_unset=True) | {"PREFECT_SERVER_UI_ENABLED": "false"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}/api", listener.fileno()
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[descriptor],
                start_new_session=True,
            )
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
            raise BadInputError(
                f"Prefect's embedded server did not start ({causes[-1]:.200}). "
                f"Check that {settings.home} is writable, or pass --direct to run without Prefect."
            ) from None
    atexit.register(_stop, server)
    return url


def _stop(server: "subprocess.Popen[bytes]") -> None:
    try:
        server.communicate(timeout=STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


def _serve(descriptor: int) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)

    def stop_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, or dies
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
