"""Requests to S3, through s3fs, with every failure sorted by its cause."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

import aiohttp
from botocore import exceptions as boto
from fsspec.asyn import sync

from ...errors import BadInputError, CkptflowError, TransientError
from ..retries import BusyError, Retrier
from ..threads import map_in_threads
from .connection import Connection

BUCKET = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
CHUNK = 1 << 20
CONNECTIONS = 8
REOPENINGS = 2  # an instance that is slow to name its role looks like one that has none
EXPIRED = {"ExpiredToken", "TokenRefreshRequired"}
REFUSED = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", *EXPIRED}
THROTTLED = {
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "KMS.ThrottlingException",
    "TooManyRequests",
    "RequestLimitExceeded",
}
PASSING = {
    "InternalError",
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "ConditionalRequestConflict",
    "OperationAborted",
    "IDPCommunicationError",
}
FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"}
ADVICE = {
    "requesttimetooskewed": "Set this machine's clock.",
    "invalidobjectstate": "The object is archived: restore it, and run the job again.",
    "kms": "The credentials need kms:Decrypt on its KMS key and, to write, kms:GenerateDataKey.",
}
BROKEN_CONNECTION = (boto.HTTPClientError, boto.ConnectionError, boto.IncompleteReadError, aiohttp.ClientError)


class MissingError(BadInputError):
    """There is no such object or upload."""


class ConditionError(BadInputError):
    """The object is not the version that the request was tied to."""


class RejectedError(BadInputError):
    """The store does not take such a request, whoever sends it."""


class Key(NamedTuple):
    """An object, or a prefix without its last slash."""

    bucket: str
    path: str

    @classmethod
    def parse(cls, location: str) -> "Key":
        bucket, _, path = location.removeprefix("s3://").partition("/")
        if not BUCKET.fullmatch(bucket):  # not echoed, as it may hold a secret
            raise BadInputError("An S3 location has the form s3://bucket/prefix. Credentials go in AWS_* variables.")
        return cls(bucket, path.rstrip("/"))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.path}" if self.path else f"s3://{self.bucket}"

    def __truediv__(self, name: str) -> "Key":
        return Key(self.bucket, f"{self.path}/{name}" if self.path else name)


class Stat(NamedTuple):
    size: int
    etag: str


class S3Client:
    def __init__(self, retry: Retrier) -> None:
        self.retry = retry
        try:
            self._connection = Connection()
        except boto.BotoCoreError as error:
            raise BadInputError(f"Cannot use S3: {error}") from None

    def using(self, retry: Retrier) -> "S3Client":
        """The same connections under another stop flag."""
        other = copy(self)
        other.retry = retry
        return other

    def call(self, method: str, key: Key, **arguments: Any) -> Any:
        return self.retry(lambda: self.call_once(method, key, **arguments))

    def call_once(self, method: str, key: Key, **arguments: Any) -> Any:
        place = {"Bucket": key.bucket} | ({"Key": key.path} if key.path else {})
        with _s3_errors(self._connection, method, key):
            return self._connection.request(method, place | arguments)

    def body(self, key: Key, response: Any) -> Iterator[bytes]:
        """The content of a response, or an error if it ends early."""
        stream, left = response["Body"], response["ContentLength"]
        try:
            with _s3_errors(self._connection, "get_object", key):
                while chunk := sync(self._connection.loop, _read_chunk, stream):
                    left -= len(chunk)
                    yield chunk
        finally:
            self._connection.loop.call_soon_threadsafe(stream.close)
        if left:
            raise TransientError(f"S3 sent an answer of the wrong length for {key}.")

    def read(self, key: Key) -> bytes | None:
        """A small object, or None if it is not there."""
        try:
            return self.retry(lambda: b"".join(self.body(key, self.call_once("get_object", key))))
        except MissingError:
            return None

    def put(self, key: Key, content: bytes | bytearray) -> str:
        """Returns the ETag."""
        return str(self.call("put_object", key, Body=content)["ETag"])

    def written_at(self, key: Key) -> float:
        return float(self.call("head_object", key)["LastModified"].timestamp())

    def list(self, prefix: Key, *, deep: bool, starting: str = "") -> tuple[dict[str, Stat], set[str]]:
        """The objects below a prefix and, unless `deep`, its subfolders; both by their relative names."""
        start = f"{prefix.path}/" if prefix.path else ""
        arguments = {"Prefix": start + starting} | ({} if deep else {"Delimiter": "/"})
        objects: dict[str, Stat] = {}
        folders: set[str] = set()
        while True:
            page = self.call("list_objects_v2", Key(prefix.bucket, ""), **arguments)
            if "IsTruncated" not in page:
                raise TransientError(f"S3 sent an incomplete listing of {prefix}.")
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # consoles make such objects to stand for folders
                    objects[item["Key"].removeprefix(start)] = Stat(item["Size"], item["ETag"])
            folders |= {item["Prefix"].removeprefix(start)[:-1] for item in page.get("CommonPrefixes", [])}
            if not page["IsTruncated"]:
                return objects, folders
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, keys: Iterable[Key]) -> None:
        map_in_threads(lambda key: self.call("delete_object", key), keys, 2 * CONNECTIONS, self.retry.stop)


async def _read_chunk(stream: Any) -> bytes:
    """A read gives only what has arrived, and each trip to the event loop costs a thread switch."""
    chunks, size = [], 0
    while size < CHUNK and (chunk := await stream.read(CHUNK)):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


@contextmanager
def _s3_errors(connection: Connection, method: str, key: Key) -> Iterator[None]:
    # The libraries' own messages are left out where they can hold an endpoint's user and password.
    try:
        yield
    except CkptflowError:
        raise
    except Exception as wrapped:
        error = wrapped.__cause__ if isinstance(wrapped.__cause__, boto.ClientError) else wrapped
        _retry_credentials(connection, error, key)
        if isinstance(error, boto.ClientError):
            raise _explain(error.response, method, key) from None
        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
            raise BadInputError(
                f"No credentials were found for {key}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE, or FSSPEC_S3_ANON=true for a public bucket."
            ) from None
        is_fault = isinstance(error, (*BROKEN_CONNECTION, boto.FlexibleChecksumError))
        if not is_fault and isinstance(error, boto.BotoCoreError):
            raise BadInputError(f"Cannot use S3 for {key}: {error}") from None
        if type(error) is ValueError:
            raise BadInputError(f"Cannot use S3 for {key}: check the endpoint and the AWS_* settings.") from None
        raise TransientError(f"The connection to S3 failed ({type(error).__name__}) for {key}.") from None


def _retry_credentials(connection: Connection, error: Exception, key: Key) -> None:
    """Raise a `TransientError` where a role's credentials may come at the next request."""
    code = error.response.get("Error", {}).get("Code") if isinstance(error, boto.ClientError) else None
    if isinstance(error, boto.CredentialRetrievalError):
        if connection.has_answered or error.kwargs["provider"] == "container-role":
            raise TransientError(
                f"The credentials for {key} could not be fetched ({error.kwargs['provider']})."
            ) from None
    elif isinstance(error, boto.NoCredentialsError) and connection.reopenings < REOPENINGS:
        connection.reopen()
        raise TransientError(f"No credentials were found for {key}.") from None
    elif code in EXPIRED and connection.has_answered and not connection.has_fixed_keys:
        connection.reopen()  # botocore goes on with old ones while the instance gives no others
        raise TransientError(f"The credentials for {key} have expired, and no new ones have come.") from None


def _explain(response: Any, method: str, key: Key) -> CkptflowError:
    metadata, code = response.get("ResponseMetadata", {}), str(response.get("Error", {}).get("Code") or "")
    status = metadata.get("HTTPStatusCode", 500)
    said = " ".join(str(response.get("Error", {}).get("Message") or "").split())
    reason = f"{code}: {said:.500}".rstrip(":. ")
    if code == "NoSuchBucket":
        return BadInputError(f"The bucket {key.bucket} does not exist. Create it, or check the name and the endpoint.")
    if code in FULL or status == 507:
        return BadInputError(f"The storage behind {key} is full ({code}). Free some, and run the same command again.")
    if code in REFUSED:
        return BadInputError(f"S3 refused the credentials for {key} ({reason}). Check the AWS_* variables or profile.")
    if status in (401, 403) and code not in THROTTLED:
        advice = next((text for sign, text in ADVICE.items() if sign in reason.lower()), None)
        advice = advice or f"The credentials in use may not {method} there."
        return BadInputError(f"S3 refused access to {key} ({reason}). {advice}")
    if status == 404:
        return MissingError(f"{key} does not exist.")
    if status == 412:
        return ConditionError(f"{key} changed during the job. Run it again once nothing writes to that object.")
    if status in (200, 408, 429) or (status >= 500 and status != 501) or code in PASSING | THROTTLED:
        wait = metadata.get("HTTPHeaders", {}).get("retry-after", "")
        message = f"S3 answered HTTP {status} ({code}) for {key}."
        return BusyError(message, int(wait) if wait.isdigit() else 0, is_rate_limit=status == 429 or code in THROTTLED)
    return RejectedError(f"S3 refused to {method} {key} ({reason}).")
