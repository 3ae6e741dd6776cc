"""A stand-in for Xet's chunk service, which puts the files that the real hf_xet sends together again.

It reads no compressed chunks, so the client needs HF_XET_XORB_COMPRESSION_POLICY=none.
"""

import io
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler

from ckptflow.tests.support.proxy import Server

ROW = struct.Struct("<32sIIII")  # a shard's header, a file's, and each of the file's terms
HAS_PROOFS, HAS_SHA256 = 1 << 31, 1 << 30


class StandInXet:
    """`keep(content)` gets each finished file. `refuse(path)` can return a status and a message, or wait."""

    def __init__(self, keep):
        self.keep, self.blocks, self.tokens = keep, {}, set()
        self.refuse = lambda path: None
        self._server = Server(("127.0.0.1", 0), type("Handler", (_Handler,), {"xet": self}))
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def take_block(self, name, body):
        stream, chunks = io.BytesIO(body), []
        while (header := stream.read(8)) and not header.startswith(b"XETBLOB"):
            assert header[4] == 0, "a compressed chunk"
            chunks.append(stream.read(int.from_bytes(header[1:4], "little")))
        self.blocks[name] = chunks

    def take_shard(self, body):
        rows = ROW.iter_unpack(body[ROW.size : len(body) // ROW.size * ROW.size])
        for name, flags, count, *_ in rows:
            if name == b"\xff" * 32:
                break
            terms = [next(rows) for _ in range(count)]
            for _ in range(count * bool(flags & HAS_PROOFS) + bool(flags & HAS_SHA256)):
                next(rows)
            self.keep(b"".join(b"".join(self.blocks[_spelled(block)][first:end]) for block, _, _, first, end in terms))


def _spelled(digest):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.answer(404, {})  # it knows no chunk beforehand

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.xet.tokens.add(self.headers["Authorization"])
        if refusal := self.xet.refuse(self.path):
            return self.answer(refusal[0], {"error": refusal[1]})
        if self.path.startswith("/v1/xorbs/"):
            self.xet.take_block(self.path.rpartition("/")[2], body)
            return self.answer(200, {"was_inserted": True})
        if self.path == "/v1/shards":
            self.xet.take_shard(body)
            return self.answer(200, {"result": 1})
        return self.answer(404, {})  # the client falls back on the routes above

    def answer(self, status, value):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)
