"""S3 as a place to read from. Every read is tied to the ETag that the listing gave."""

from collections.abc import Iterator

import xxhash

from ...errors import BadInputError, TransientError
from ..files import File, Listing, Range, is_inside
from .s3_client import ConditionError, Key, MissingError, S3Client, Stat


def pin(key: Key, stat: Stat) -> File:
    # An ETag need not be a checksum, so it says nothing about an object at another key.
    return File(str(key), stat.size, f"s3:{xxhash.xxh3_128_hexdigest(f'{key} {stat.size}'.encode())}:{stat.etag}")


def etag_of(file: File) -> str:
    return file.identity.split(":", 2)[2]


class S3:
    def __init__(self, client: S3Client) -> None:
        self._client = client

    def list_folder(self, location: str) -> Listing:
        prefix = Key.parse(location)
        objects, folders = self._client.list(prefix, deep=False)
        files = {name: pin(prefix / name, stat) for name, stat in objects.items() if is_inside(name)}
        usable = set(filter(is_inside, folders))
        return Listing(files, usable, (objects.keys() - files.keys()) | (folders - usable))

    def chunks(self, wanted: Range) -> Iterator[bytes]:
        file, span = wanted.file, f"{wanted.start}-{wanted.stop - 1}"
        key = Key.parse(file.location)
        try:
            response = self._client.call_once("get_object", key, Range=f"bytes={span}", IfMatch=etag_of(file))
        except (MissingError, ConditionError):
            raise _changed(file) from None
        body = self._client.body(key, response)
        if not _same(response.get("ETag", etag_of(file)), etag_of(file)):  # a server that ignores If-Match
            raise _changed(file)
        is_range = f" {span}/" in response.get("ContentRange", "") or wanted.size == file.size
        if not is_range or response.get("ContentLength") != wanted.size:
            raise TransientError(f"S3 did not honour a request for bytes {span} of {key}.")
        yield from body

    def require_unchanged(self, file: File) -> None:
        try:
            etag = self._client.call("head_object", Key.parse(file.location))["ETag"]
        except MissingError:
            raise _changed(file) from None
        if not _same(etag, etag_of(file)):
            raise _changed(file)


def _same(etag: str, other: str) -> bool:
    return etag.strip('"') == other.strip('"')


def _changed(file: File) -> BadInputError:
    return BadInputError(f"{file.location} changed during the job. Run it again once nothing writes to that object.")
