"""A small, costly tensor that many blocks need, as a file that is evaluated on its first read."""

import json
import threading

import xxhash

from ...storage import File, Storage
from ..evaluator import evaluate
from ..expressions import Stored, Tensor


def remembered(tensor: Tensor, name: str, storage: Storage, memory: int) -> Tensor:
    """What it reads is hidden from `ranges`, so it belongs in an expression that reads the same bytes openly."""
    lock, content = threading.Lock(), bytearray()

    def read(offset: int, buffer: memoryview) -> None:
        with lock:
            if not content:
                blocks = evaluate([[(None, tensor)]], storage.read_into, memory)
                content.extend(b"".join(bytes(block.data) for (block,) in blocks))
        buffer[:] = content[offset : offset + len(buffer)]

    identity = xxhash.xxh3_128_hexdigest(json.dumps(tensor.describe()).encode())
    file = storage.derive(File(name, tensor.nbytes, identity), "remembered", tensor.nbytes, read)
    return Stored.dense(tensor.dtype, tensor.shape, file, 0)
