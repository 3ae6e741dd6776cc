"""The server of `ckptflow up` and of the compose file: Prefect's own, with its UI and its scheduler, behind a gate."""

import ipaddress
import os
import socket
import sys

from prefect.settings import get_current_settings

from ..errors import BadInputError
from ..tasks.client.internals import server_app
from ..tasks.client.server.child_processes import serve
from ..tasks.client.server.gate import HOSTS_VARIABLE, Gate


def make_app(host: str = "", *, is_loopback: bool = False) -> Gate:
    if not get_current_settings().server.api.auth_string:
        raise BadInputError("The server needs a password. Set PREFECT_SERVER_API_AUTH_STRING=user:password.")
    names = [host] if is_loopback else [host, socket.gethostname(), socket.getfqdn()]
    allowed = os.environ.get(HOSTS_VARIABLE, "").replace(",", " ").split()
    return Gate(server_app(embedded=False), names, allowed, any_address=not is_loopback)


if __name__ == "__main__":
    descriptor, host, address = sys.argv[1:]
    serve(make_app(host, is_loopback=ipaddress.ip_address(address).is_loopback), int(descriptor))
