"""The connection to S3: its settings, and requests that end when the server falls silent."""

import asyncio
import base64
import hashlib
import io
import logging
import os
import time
from typing import Any

from botocore.session import Session
from fsspec.asyn import sync
from fsspec.config import apply_config
from s3fs import S3FileSystem

from ...errors import TransientError
from ..credentials import require_clean
from ..retries import silence_limit

POOL = 64
SILENCES_PER_ANSWER = 20  # a server that joins parts sends blanks for minutes, to show that it lives
PROFILE_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
VARIABLES = (
    *map(str.upper, PROFILE_KEYS),
    *("AWS_SECURITY_TOKEN", "AWS_PROFILE", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    *("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN"),
)
# botocore would send a checksum as the trailer of an aws-chunked body, which GCS and others refuse.
PLAIN_BODIES = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}

logging.getLogger("aiobotocore.credentials").addFilter(lambda record: not record.exc_info)  # we report a failed refresh


class Connection:
    """Endpoints, profiles and keys come from where s3fs looks. Retries are ours, so that a stop ends them."""

    def __init__(self) -> None:
        self.has_answered = False
        self.reopenings = -1
        configured = apply_config(S3FileSystem, {})
        given = configured.get("key") or configured.get("anon") or os.environ.get("AWS_ACCESS_KEY_ID")
        self.has_fixed_keys = bool(given and not configured.get("profile"))
        _require_clean_settings(configured, self.has_fixed_keys)
        limits = {"read_timeout": silence_limit(), "connect_timeout": silence_limit(), "max_pool_connections": POOL}
        once = {"retries": {"total_max_attempts": 1, "mode": "standard"}}
        self._options: dict[str, Any] = limits | PLAIN_BODIES | (configured.get("config_kwargs") or {}) | once
        self._silence = self._options["read_timeout"] or silence_limit()
        self.reopen()

    def reopen(self) -> None:
        """A connection looks for credentials only once."""
        self._fs = S3FileSystem(config_kwargs=self._options, use_listings_cache=False, skip_instance_cache=True)
        self._fs.retries = 1
        self.loop = self._fs.loop
        self.reopenings += 1

    def request(self, method: str, arguments: dict[str, Any]) -> Any:
        content = arguments.get("Body")
        body = _Body(content or b"")
        if content is not None:
            arguments = arguments | {"Body": body}
            if self._fs.s3.meta.endpoint_url.startswith("https:"):  # over HTTP, the signature covers the body
                digest = hashlib.md5(content, usedforsecurity=False).digest()
                arguments["ContentMD5"] = base64.b64encode(digest).decode()
        seconds = self._silence * (SILENCES_PER_ANSWER if content is None else 1)
        response = sync(self.loop, self._within, seconds, body, method, arguments)
        self.has_answered = True
        return response

    async def _within(self, seconds: float, body: "_Body", method: str, arguments: dict[str, Any]) -> Any:
        """The client's own timeout begins only when all is sent. This one runs from the last bytes that were taken."""
        body.read_at = time.monotonic()
        request = asyncio.ensure_future(self._fs._call_s3(method, **arguments))
        while not request.done():
            if (left := body.read_at + seconds - time.monotonic()) <= 0:
                request.cancel()
                raise TransientError(f"S3 did not answer a request to {method} within {seconds:.0f} s.")
            await asyncio.wait([request], timeout=left)
        return request.result()


class _Body(io.RawIOBase):
    """Unlike BytesIO, it makes no copy of a part."""

    def __init__(self, content: bytes | bytearray) -> None:
        self._content, self._position = memoryview(content), 0
        self.read_at = 0.0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._content[self._position :][: size if size >= 0 else None])
        self._position += len(chunk)
        self.read_at = time.monotonic()
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._content))[whence]
        return self._position


def _require_clean_settings(configured: dict[str, Any], has_fixed_keys: bool) -> None:
    for name in VARIABLES:
        require_clean(name, os.environ.get(name))
    for name, value in (configured | (configured.get("client_kwargs") or {})).items():
        require_clean(f"The s3fs setting {name} (FSSPEC_S3_*)", value)
    if not has_fixed_keys:
        stored = Session(profile=configured.get("profile")).get_scoped_config()
        for name in (*PROFILE_KEYS, "region", "endpoint_url"):
            require_clean(f"{name} in the AWS profile", stored.get(name))
