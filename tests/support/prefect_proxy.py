"""Stands before the tests' own Prefect server, counts its requests, and refuses some as Prefect Cloud would."""

import http.client
import json
import select
import socket
import threading
import time
from collections import namedtuple
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from ckptflow.tests.support.proxy import Server

Call = namedtuple("Call", "method path body time")
LARGEST_REQUEST = 5 << 20


class PrefectProxy:
    """`fault(call)` returns None, or a status, a detail and headers. Websockets pass untouched."""

    def __init__(self, url):
        self.address, self.calls, self.fault = ("127.0.0.1", urlsplit(url).port), [], lambda call: None

    @contextmanager
    def running(self):
        with Server(("127.0.0.1", 0), type("Handler", (_Handler,), {"proxy": self})) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            self.url = f"http://127.0.0.1:{server.server_port}/api"
            try:
                yield self
            finally:
                server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        if self.headers["Upgrade"]:
            return self.tunnel()
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.proxy.calls.append(call := Call(self.command, self.path, body, time.monotonic()))
        if fault := (413, "Request too large", {}) if len(body) > LARGEST_REQUEST else self.proxy.fault(call):
            status, content, headers = fault[0], json.dumps({"detail": fault[1]}).encode(), fault[2]
        else:
            connection = http.client.HTTPConnection(*self.proxy.address)
            connection.request(self.command, self.path, body, {**self.headers, "Accept-Encoding": "identity"})
            response = connection.getresponse()
            status, content, headers = response.status, response.read(), {}
            connection.close()
        self.send_response_only(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer  # noqa: N815

    def tunnel(self):
        self.close_connection = True
        with suppress(OSError), socket.create_connection(self.proxy.address) as server:
            head = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
            server.sendall("\r\n".join(head).encode())
            ends = {server: self.connection, self.connection: server}
            while data := (ready := select.select([*ends], [], [])[0][0]).recv(1 << 16):
                ends[ready].sendall(data)
