"""Tries on a small object what a job will ask of a store, so that it adapts or is refused before any weight moves."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..files import File, Range
from ..s3.s3_client import ConditionError, Key, RejectedError, Stat
from ..s3.s3_origin import S3, pin
from ..s3.s3_upload import SMALLEST_PART, Uploads, copy_object


class Abilities(NamedTuple):
    """What a job can do without: GCS copies no parts, and R2 joins only equal ones."""

    copies_objects: bool = True
    copies_parts: bool = True
    joins_unequal_parts: bool = True


def rehearse_writing(uploads: Uploads, target: Key) -> None:
    """Shows the right to write there. Nothing appears, since the upload is never completed."""
    with suppress(RejectedError):  # small files need no such upload
        uploads.start(target).abort()


def rehearse_parts(uploads: Uploads, scratch: Key) -> None:
    uploads.client.delete([Key.parse(_sample(uploads, scratch, 2).location)])


def rehearse_copying(uploads: Uploads, scratch: Key, target: Key, *, in_unequal_parts: bool) -> Abilities:
    """Includes the other two."""
    client, spare = uploads.client, scratch / uuid.uuid4().hex
    sample = _sample(uploads, scratch, SMALLEST_PART + 1 if in_unequal_parts else 2)
    unseen = uploads.start(target)
    copies_parts = _works(lambda: unseen.copy(1, sample.whole))
    unseen.abort()

    def join() -> None:
        upload, sizes = uploads.start(spare), (SMALLEST_PART + 1, SMALLEST_PART, 1)
        for number, size in enumerate(sizes, 1):
            upload.copy(number, Range(sample, 0, size))
        upload.complete(client, sum(sizes))

    joins_unequal_parts = in_unequal_parts and copies_parts and _works(join)
    copies_objects = _works(lambda: copy_object(client, sample, spare))
    client.delete([Key.parse(sample.location), spare])
    return Abilities(copies_objects, copies_parts, joins_unequal_parts)


def _sample(uploads: Uploads, scratch: Key, size: int) -> File:
    """An object that was sent in parts and read back in a range, as a unit's is."""
    upload = uploads.start(scratch / uuid.uuid4().hex)
    upload.send(1, bytearray(size))
    file = pin(upload.key, Stat(size, upload.complete(uploads.client, size)))
    uploads.client.retry(lambda: list(S3(uploads.client).chunks(Range(file, 1, 2))))
    return file


def _works(step: Callable[[], object]) -> bool:
    try:
        step()
    except (RejectedError, ConditionError):
        return False
    return True
