"""A proxy on loopback that passes requests to one of the tests' own servers, and fails those it is told to."""

import http.client
import random
import socket
import struct
import sys
import threading
from collections import Counter, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

Request = namedtuple("Request", "method path headers size")
FAULTS = ("reset", "lost answer", 500, 503, 429, "short body", "stall")


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients are killed on purpose
            super().handle_error(request, client_address)


class Proxy:
    """`fault(request)` returns None, one of `FAULTS`, or an HTTP status with an S3 error code and perhaps a message.

    `store(request)` answers likewise, as a kind of store would; see `support.stores`. A request for which
    `is_deaf(request)` has its headers read and nothing more; "after continue" asks for the body first.
    """

    def __init__(self, port=None, tls=None):
        self.port = port
        self.under_way = set()
        self._server = Server(("127.0.0.1", 0), type("Handler", (_Handler,), {"proxy": self}))
        self.endpoint = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{self._server.server_port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.awake = threading.Event()
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.reset()

    def reset(self):
        self.requests, self.injected = [], Counter()
        self.fault = self.store = self.is_deaf = lambda request: None
        self.awake.set()
        self.awake = threading.Event()

    def fail_at_random(self, share, seed):
        chance = random.Random(seed)
        self.fault = lambda request: chance.choice(FAULTS) if chance.random() < share else None

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_expect_100(self):
        return True  # handle_request decides

    def handle_request(self):
        size = int(self.headers["Content-Length"] or 0)
        request, awake = Request(self.command, unquote(self.path), self.headers, size), self.proxy.awake
        deafness = self.proxy.is_deaf(request)
        if self.headers["Expect"] and deafness in (None, False, "after continue"):
            super().handle_expect_100()
        if deafness:
            self.proxy.injected["deafness"] += 1
            awake.wait()
            return self.hang_up()
        self.close_connection |= "Transfer-Encoding" in self.headers  # such a body is never read
        if len(body := self.rfile.read(size)) < size:
            return self.hang_up()
        self.proxy.requests.append(request)
        fault = self.proxy.fault(request) if self.proxy.port else (400, "NoServerWasStarted")
        fault = fault or self.proxy.store(request)
        self.proxy.injected[fault] += 1
        if isinstance(fault, int | tuple):
            status, code, message = (*fault, "injected")[:3] if isinstance(fault, tuple) else (fault, "Injected", "")
            error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
            return self.reply(status, {}, error, len(error))
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
        if fault in ("reset", "stall"):
            return self.hang_up()
        status, headers, content = self.forward(body)
        length = int(headers.get("content-length", 0)) if self.command == "HEAD" else len(content)
        if fault == "lost answer" or (fault == "short body" and not content):
            return self.hang_up()
        self.close_connection |= fault == "short body"
        return self.reply(status, headers, content[: len(content) // 2] if fault else content, length)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815

    def forward(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.proxy.port, timeout=300)
        self.proxy.under_way.add(connection)
        try:
            connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = connection.getresponse()
            return response.status, {name.lower(): value for name, value in response.getheaders()}, response.read()
        finally:
            connection.close()
            self.proxy.under_way.remove(connection)

    def reply(self, status, headers, content, length):
        self.send_response_only(status)
        for name, value in (headers | {"content-length": str(length)}).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def hang_up(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
