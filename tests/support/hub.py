"""A read-only stand-in for the Hugging Face Hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import sys
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

Read = namedtuple("Read", "commit path start stop token")
API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
FILE = re.compile(r"/([^/]+/[^/]+)/(resolve|cdn)/([^/]+)/(.+)")


def is_large(path):
    return path.endswith((".safetensors", ".distcp", ".pt", ".bin", ".onnx"))


class StandInHub:
    """Large files are redirected to a second port, as the Hub sends them to its CDN.

    `fault(read, body)` can return another body, an HTTP status, or None for a normal answer.
    """

    def __init__(self):
        handler = type("Handler", (_Handler,), {"hub": self})
        self._servers = [_Server(("127.0.0.1", 0), handler) for _ in range(2)]
        self.endpoint, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        self.reset()

    def reset(self):
        self.commits, self.branches, self.gated, self.reads = {}, {}, set(), []
        self.fault = lambda read, body: None

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, repository, folder, branch="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(f"{repository}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.branches[repository, branch] = self.branches[repository, commit] = commit
        return commit

    def bytes_served(self, suffix=""):
        return sum(read.stop - read.start for read in self.reads if read.path.endswith(suffix))


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients are killed on purpose
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        path = urlsplit(self.path).path
        match = API.fullmatch(path) or FILE.fullmatch(path)
        if not match or not any(name == match[1] for name, _ in self.hub.branches):
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := self.hub.branches.get((match[1], unquote(match[3] or "main")))):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if match[2] in (None, "revision"):
            return self.reply(200, json.dumps({"id": match[1], "sha": commit}).encode())
        if match[2] == "tree":
            return self.reply(200, json.dumps([_entry(*item) for item in self.hub.commits[commit].items()]).encode())
        if match[1] in self.hub.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if match[2] == "resolve" and is_large(path):
            return self.reply(302, headers={"Location": self.hub.cdn + path.replace("/resolve/", "/cdn/")})
        return self.send_range(commit, unquote(match[4]))

    def send_range(self, commit, path):
        content = self.hub.commits[commit][path]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        read, body = Read(commit, path, first, last + 1, self.headers["Authorization"]), content[first : last + 1]
        self.hub.reads.append(read)
        fault = self.hub.fault(read, body)
        if fault == 200:  # a proxy that ignores Range
            return self.reply(200, content)
        if isinstance(fault, int):
            return self.reply(fault)
        headers = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        return self.reply(206, body if fault is None else fault, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


def _entry(path, content):
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": path, "size": len(content), "oid": blob}
    if is_large(path):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry
