"""Prefect's embedded server, as a child process that outlives a Ctrl-C but never its parent.

Left to Prefect, the server shares the terminal's process group. Ctrl-C then kills it first, and the flow spends a
minute trying to report that it was interrupted. And if the parent is killed, that server runs for ever.
"""

import atexit
import socket
import sys
import tempfile
from functools import cache

from prefect.settings import get_current_settings

from ..access import Server, new_password
from . import child_processes
from .gate import Gate


@cache
def server() -> Server:
    """Start the server on loopback, once per process and with a password of its own, and wait until it answers."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        advice = f"Check that {get_current_settings().home} is writable, or pass --direct to run without Prefect."
        password = new_password()
        variables = {"PREFECT_SERVER_UI_ENABLED": "false", "PREFECT_SERVER_API_AUTH_STRING": password}
        process = child_processes.start_server(__name__, listener, url, variables, log, advice)
    atexit.register(child_processes.stop, process)
    return Server(url, password)


def is_in_use() -> bool:
    return bool(server.cache_info().currsize) and get_current_settings().api.url == server().url


if __name__ == "__main__":
    from ..internals import server_app

    child_processes.serve(Gate(server_app(embedded=True)), int(sys.argv[1]))
