"""Writing S3 objects. Nothing appears at a key until all of it has arrived, and no upload is left open."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import xxhash

from ...errors import BadInputError, TransientError
from ..files import File, Range
from ..threads import map_in_threads
from .s3_client import CONNECTIONS, Key, MissingError, S3Client
from .s3_origin import etag_of

SMALLEST_PART = 5 << 20
LARGEST_PART = 5 << 30
MOST_PARTS = 10_000


def smallest_part(size: int) -> int:
    """With all parts but the last at least this large, an object of `size` is within S3's limits."""
    return max(SMALLEST_PART, -(-size // (MOST_PARTS - 1)))


def copy_source(file: File) -> dict[str, str]:
    source = Key.parse(file.location)
    return {"Bucket": source.bucket, "Key": source.path}


def copy_object(client: S3Client, file: File, key: Key) -> str:
    """Returns the ETag."""
    answer = client.call("copy_object", key, CopySource=copy_source(file), CopySourceIfMatch=etag_of(file))
    return str(answer["CopyObjectResult"]["ETag"])


@dataclass(frozen=True)
class Uploads:
    """Starts multipart uploads, noting each key under `notes` first, so that a later job can abort what a killed one
    left. The notes are needed because not every server can list uploads by prefix."""

    client: S3Client
    notes: Key

    def start(self, key: Key) -> "Upload":
        self.client.put(self._note(key), str(key).encode())
        return Upload(self.client, key, self.client.call("create_multipart_upload", key)["UploadId"])

    def abort_all(self) -> None:
        names, _ = self.client.list(self.notes, deep=True)
        map_in_threads(self._abort, names, 2 * CONNECTIONS, self.client.retry.stop)

    def _note(self, key: Key) -> Key:
        return self.notes / xxhash.xxh3_128_hexdigest(str(key).encode())

    def _abort(self, name: str) -> None:
        # Listing also finds the twin of an upload whose start was sent twice. Not all credentials may list.
        with suppress(BadInputError):
            key = Key.parse((self.client.read(self.notes / name) or b"").decode(errors="replace"))
            listing = self.client.call("list_multipart_uploads", Key(key.bucket, ""), Prefix=key.path)
            for upload in listing.get("Uploads", []):
                if upload["Key"] == key.path:
                    Upload(self.client, key, upload["UploadId"]).abort()
        self.client.delete([self.notes / name])


class Upload:
    """Parts can be added from several threads, in any order."""

    def __init__(self, client: S3Client, key: Key, upload_id: str) -> None:
        self._client, self.key, self._id = client, key, upload_id
        self._etags: dict[int, str] = {}

    def send(self, number: int, content: bytearray) -> None:
        with self._while_open():
            answer = self._client.call("upload_part", self.key, UploadId=self._id, PartNumber=number, Body=content)
        self._etags[number] = answer["ETag"]

    def copy(self, number: int, span: Range) -> None:
        """The server copies the range. R2 takes no condition here, so the caller checks the version afterwards."""
        part = {} if span.size == span.file.size else {"CopySourceRange": f"bytes={span.start}-{span.stop - 1}"}
        with self._while_open():
            answer = self._client.call(
                "upload_part_copy",
                self.key,
                UploadId=self._id,
                PartNumber=number,
                CopySource=copy_source(span.file),
                **part,
            )
        self._etags[number] = answer["CopyPartResult"]["ETag"]

    def complete(self, client: S3Client, size: int, before: str | None = None) -> str:
        """Returns the ETag. An object at the key, unless its ETag is `before`, proves a lost answer a success."""
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in sorted(self._etags.items())]
        with self._while_open():
            try:
                arguments = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
                client.call("complete_multipart_upload", self.key, **arguments)
            except MissingError:
                if client.call("head_object", self.key)["ETag"] == before:
                    raise
            found = client.call("head_object", self.key)
        if found["ContentLength"] != size:
            raise TransientError(f"{self.key} came out with {found['ContentLength']} bytes in place of {size}.")
        return str(found["ETag"])

    def abort(self) -> None:
        with suppress(BadInputError):  # it may be gone, and not all credentials may
            self._client.call("abort_multipart_upload", self.key, UploadId=self._id)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        try:
            yield
        except MissingError:
            raise TransientError(f"The upload to {self.key} was aborted by something else.") from None


class PartSender:
    """Sends the parts of several objects in the background. A caller waits when `memory` bytes are under way."""

    def __init__(self, memory: int) -> None:
        self._slots = threading.Semaphore(min(max(memory // SMALLEST_PART, 1), CONNECTIONS))
        self._pool = ThreadPoolExecutor(CONNECTIONS, "ckptflow-part")

    def submit(self, upload: Upload, number: int, content: bytearray) -> Future[None]:
        self._slots.acquire()
        future = self._pool.submit(upload.send, number, content)
        future.add_done_callback(lambda _future: self._slots.release())
        return future

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class ObjectWriter:
    """Writes a new object of at most `largest` bytes, in order."""

    def __init__(self, uploads: Uploads, sender: PartSender, key: Key, largest: int) -> None:
        self.key = key
        self.size = 0
        self._uploads, self._sender = uploads, sender
        self._part_size = smallest_part(largest)
        self._buffer = bytearray()
        self._upload: Upload | None = None
        self._sent = 0
        self._under_way: deque[Future[None]] = deque()

    def write(self, data: memoryview) -> None:
        self.size += len(data)
        while len(data) > (room := self._part_size - len(self._buffer)):
            self._buffer += data[:room]
            data = data[room:]
            self._send()
        self._buffer += data

    def finish(self) -> str:
        """Returns the ETag."""
        if not self._upload:
            return self._uploads.client.put(self.key, self._buffer)
        self._send()
        for future in self._under_way:
            future.result()
        return self._upload.complete(self._uploads.client, self.size)

    def _send(self) -> None:
        self._upload = self._upload or self._uploads.start(self.key)
        self._sent += 1
        self._under_way.append(self._sender.submit(self._upload, self._sent, self._buffer))
        self._buffer = bytearray()
        while self._under_way and self._under_way[0].done():
            self._under_way.popleft().result()
