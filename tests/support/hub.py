"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to."""

import base64
import hashlib
import json
import re
import threading
from collections import namedtuple
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from ckptflow.tests.support.proxy import Server

Read = namedtuple("Read", "commit path start stop token")
API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
WRITE = re.compile(r"/api/models/([^/]+/[^/]+)/(auth-check|xet-write-token|preupload|commit|commits|branch)/(.+)")
FILE = re.compile(r"/([^/]+/[^/]+)/(resolve|cdn)/([^/]+)/(.+)")


def is_large(path):
    return path.endswith((".safetensors", ".distcp", ".pt", ".bin", ".onnx"))


class StandInHub:
    """Large files are redirected to a second port, as the Hub sends them to its CDN.

    `fault(read, body)` can return another body, an HTTP status, or None for a normal answer. `refuse(method, path)` can
    return an HTTP status for any request. `uploads` lists the checksums of large files that were sent, and `history`
    the commits of each repository. A signed address serves only the range that it was asked for with, if any.
    """

    def __init__(self):
        handler = type("Handler", (_Handler,), {"hub": self})
        self._servers = [Server(("127.0.0.1", 0), handler) for _ in range(2)]
        self.endpoint, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        self.reset()

    def reset(self):
        self.commits, self.branches, self.gated, self.reads = {}, {}, set(), []
        self.fault = lambda read, body: None
        self.refuse = lambda method, path: None
        self.reason = "The test refuses"
        self.lfs_part, self.algorithm, self.xet, self.sends_on = 100_000, "sha1", None, True
        self.private, self.may_write, self.ignored = set(), True, set()
        self.history, self.times, self.stored, self.parts, self.uploads = {}, {}, {}, {}, []

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, repository, folder, branch="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.commit(repository, files, branch)

    def commit(self, repository, files, branch="main"):
        commit = hashlib.new(self.algorithm, f"{repository}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.times[commit] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        self.history.setdefault(repository, []).append(commit)
        self.branches[repository, branch] = self.branches[repository, commit] = commit
        return commit

    def keep(self, content):
        self.stored[oid := hashlib.sha256(content).hexdigest()] = content
        self.uploads.append(oid)

    def files(self, repository, branch="main"):
        return self.commits[self.branches[repository, branch]]

    def bytes_served(self, suffix=""):
        return sum(read.stop - read.start for read in self.reads if read.path.endswith(suffix))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        path = urlsplit(self.path).path
        if status := self.hub.refuse(self.command, path):
            return self.reply(status, json.dumps({"error": self.hub.reason}).encode())
        if path == "/api/models":
            return self.list_models(parse_qs(urlsplit(self.path).query))
        if match := WRITE.fullmatch(path):
            return self.change(match[1], match[2], unquote(match[3]), b"")
        match = API.fullmatch(path) or FILE.fullmatch(path)
        if not match or not any(name == match[1] for name, _ in self.hub.branches):
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := self.hub.branches.get((match[1], unquote(match[3] or "main")))):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if match[2] in (None, "revision"):
            return self.answer(self.describe(match[1], commit))
        if match[2] == "tree":
            return self.answer([listed(*item, self.hub.algorithm) for item in self.hub.commits[commit].items()])
        if match[1] in self.hub.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        return self.serve(match[2], path, commit, unquote(match[4]))

    do_HEAD = do_GET  # noqa: N815

    def serve(self, route, path, commit, name):
        content = self.hub.commits[commit][name]
        entry = {} if self.headers["Range"] else listed(name, content, self.hub.algorithm)
        about = {"X-Repo-Commit": commit, "ETag": entry.get("lfs", entry).get("oid"), "X-Linked-Size": len(content)}
        if route == "resolve" and is_large(path) and self.hub.sends_on:
            signed = f"{self.hub.cdn}{path.replace('/resolve/', '/cdn/')}?for={self.headers['Range'] or 'all'}"
            return self.reply(302, headers={"Location": signed, **about})
        if route == "cdn" and self.path.partition("?for=")[2] not in ("all", self.headers["Range"]):
            return self.reply(403)
        return self.send_range(commit, name) if self.headers["Range"] else self.reply(200, content, about)

    def describe(self, repository, commit):
        times = {"createdAt": self.hub.times[self.hub.history[repository][0]], "lastModified": self.hub.times[commit]}
        return {"id": repository, "sha": commit, "private": repository in self.hub.private, **times}

    def list_models(self, query):
        heads = [(name, commit) for (name, branch), commit in list(self.hub.branches.items()) if branch == "main"]
        models = [self.describe(*head) for head in heads if head[0].startswith(query["author"][0] + "/")]
        self.answer(sorted(models, key=lambda model: model[query.get("sort", ["lastModified"])[0]], reverse=True))

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if len(body) < int(self.headers["Content-Length"] or 0):
            return None
        if status := self.hub.refuse(self.command, path):
            return self.reply(status, json.dumps({"error": self.hub.reason}).encode())
        if path.startswith("/lfs/"):
            return self.receive(body, *path.split("/")[2:])
        if path == "/api/validate-yaml":
            return self.answer({})
        if not self.hub.may_write:
            return self.reply(403)
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if match := WRITE.fullmatch(path):
            return self.change(match[1], match[2], unquote(match[3]), body)
        return self.answer({"objects": [self.offer(**item) for item in json.loads(body)["objects"]]})

    do_PUT = do_POST  # noqa: N815

    def create(self, request):
        repository = f"{request['organization']}/{request['name']}"
        if not (exists := repository in self.hub.history):
            self.hub.commit(repository, {".gitattributes": b"*.safetensors filter=lfs"})
            self.hub.private |= {repository} if request["visibility"] == "private" else set()
        self.reply(409 if exists else 200, json.dumps({"url": f"{self.hub.endpoint}/{repository}"}).encode())

    def change(self, repository, action, branch, body):
        hub = self.hub
        if repository not in hub.history:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if action == "auth-check":
            return self.reply(200 if hub.may_write else 403)
        if action == "xet-write-token":
            return self.answer({"casUrl": hub.xet.endpoint, "accessToken": "xet-secret", "exp": 2**32})
        if action == "commits":
            fixed = {"authors": [], "title": "", "message": ""}
            return self.answer([{"id": id, "date": hub.times[id], **fixed} for id in hub.history[repository][::-1]])
        if action == "branch":
            start = hub.branches[repository, json.loads(body).get("startingPoint", "main")]
            exists = (repository, branch) in hub.branches
            hub.branches.setdefault((repository, branch), start)
            return self.reply(409 if exists else 200)
        if (repository, branch) not in hub.branches:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "preupload":
            files = hub.files(repository, branch)
            return self.answer({"files": [self.mode(item["path"], files) for item in json.loads(body)["files"]]})
        return self.take_commit(repository, branch, [json.loads(line) for line in body.splitlines()])

    def mode(self, path, files):
        entry = listed(path, files[path], self.hub.algorithm) if path in files else {}
        mode, ignored = "lfs" if is_large(path) else "regular", path in self.hub.ignored
        return {"path": path, "uploadMode": mode, "shouldIgnore": ignored, "oid": entry.get("lfs", entry).get("oid")}

    def offer(self, oid, size):
        if oid in self.hub.stored:
            return {"oid": oid, "size": size}
        upload = {"href": f"{self.hub.cdn}/lfs/{oid}?signature=secret"}
        if size > self.hub.lfs_part:
            numbers = range(1, -(-size // self.hub.lfs_part) + 1)
            parts = {str(number): f"{self.hub.cdn}/lfs/{oid}/{number}?signature=secret" for number in numbers}
            upload["header"] = {"chunk_size": str(self.hub.lfs_part), **parts}
        return {"oid": oid, "size": size, "actions": {"upload": upload}}

    def receive(self, body, oid, number=None):
        if number:
            self.hub.parts[oid, int(number)] = body
            return self.reply(200, headers={"ETag": number})
        if self.command == "POST":
            body = b"".join(self.hub.parts[oid, part["partNumber"]] for part in json.loads(body)["parts"])
        if hashlib.sha256(body).hexdigest() != oid:
            return self.reply(400)
        self.hub.keep(body)
        return self.reply(200)

    def take_commit(self, repository, branch, lines):
        files = dict(self.hub.files(repository, branch))
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "header" and value.get("parentCommit") not in (None, self.hub.branches[repository, branch]):
                return self.reply(412)
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                content = self.hub.stored[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                files[value["path"]] = content
        commit = self.hub.commit(repository, files, branch)
        return self.answer({"commitOid": commit, "commitUrl": f"{self.hub.endpoint}/{repository}/commit/{commit}"})

    def answer(self, value):
        self.reply(200, json.dumps(value).encode())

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
        self.wfile.write(b"" if self.command == "HEAD" else body)


def listed(path, content, algorithm="sha1"):
    blob = hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": path, "size": len(content), "oid": blob}
    if is_large(path):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry
