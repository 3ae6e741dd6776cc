"""A lock on S3: an object that its holder rewrites every few seconds, and that anyone may take once it stops.

Each write follows a look, so that on a store without conditional writes the loser of a race still learns of it.
"""

import math
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from ...errors import BadInputError, CkptflowError, DestinationBusyError
from ..retries import Retrier
from .s3_client import ConditionError, Key, MissingError, RejectedError, S3Client

LEASE_SECONDS = 30.0
RENEWALS_PER_LEASE = 6
POLL_SECONDS = 0.5
UNKNOWN = "unknown"


class Holder(BaseModel):
    """`machine` tells apart the sets of processes that can see one another. `count` changes the ETag."""

    format_version: int = 1
    host: str
    machine: str
    process: int
    started: str | None
    token: str
    seconds: float
    count: int = 0

    def __str__(self) -> str:
        return f"process {self.process} on {self.host}"


class _Seen(NamedTuple):
    holder: Holder | None
    etag: str
    age: float


class Lease:
    """Taken on construction. Waiting is timed by the server's clock and our own, never by comparing the two."""

    def __init__(self, client: S3Client, key: Key, guarded: object) -> None:
        self._key, self._guarded = key, guarded
        self._me = Holder(
            host=socket.gethostname(),
            machine=_machine(),
            process=os.getpid(),
            started=_start_of(os.getpid()),
            token=uuid.uuid4().hex,
            seconds=LEASE_SECONDS,
        )
        self._spellings: list[Callable[[str], str]] = [str, lambda etag: etag.strip('"')]  # Ceph wants no quotes
        self._is_lost = False
        self._writing = threading.Lock()
        self._acquire(client)
        self._released = threading.Event()
        self._renewer = client.using(Retrier(self._released))
        threading.Thread(target=self._keep, name="ckptflow-lease", daemon=True).start()

    def require_held(self) -> None:
        if self._is_lost:
            raise BadInputError(f"Another job has taken over {self._guarded}, after this one was silent for too long.")

    def confirm(self, client: S3Client) -> None:
        """Renew now, before a step that only the holder may take."""
        self._renew(client)
        self.require_held()

    def release(self, client: S3Client) -> None:
        self._released.set()
        with suppress(CkptflowError):  # it runs out by itself
            self.confirm(client)  # some servers ignore a condition on deleting
            client.delete([self._key])

    def _acquire(self, client: S3Client) -> None:
        first: _Seen | None = None
        since = time.monotonic()
        while True:
            seen = self._look(client)
            if first and seen and seen.etag != first.etag:
                raise self._held_by(seen.holder)
            holder = seen.holder if seen else None
            is_here = holder is not None and holder.machine == self._me.machine
            silent_for = max(seen.age, time.monotonic() - since) if seen else math.inf
            left = (holder.seconds if holder else LEASE_SECONDS) - silent_for
            if left <= 0 or (holder and is_here and _start_of(holder.process) not in (holder.started, UNKNOWN)):
                if self._write(client, seen):
                    return
                continue
            if is_here:
                raise self._held_by(holder)
            if not first:
                client.retry.say(
                    f"{self._guarded} is locked by {holder}. Waiting up to {left:.0f} s to see if it lives."
                )
            first = seen
            client.retry.sleep(POLL_SECONDS)

    def _held_by(self, holder: Holder | None) -> DestinationBusyError:
        return DestinationBusyError(f"Another job ({holder}) is writing {self._guarded}. Wait for it to end.")

    def _keep(self) -> None:
        while not self._is_lost and not self._released.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(CkptflowError):
                self._renew(self._renewer)

    def _renew(self, client: S3Client) -> None:
        while not self._writing.acquire(timeout=POLL_SECONDS):
            client.retry.sleep(0)
        try:
            if not self._is_lost:
                seen = self._look(client)
                self._is_lost = not (self._is_mine(seen) and self._write(client, seen))
        finally:
            self._writing.release()

    def _is_mine(self, seen: _Seen | None) -> bool:
        return bool(seen and seen.holder and seen.holder.token == self._me.token)

    def _write(self, client: S3Client, seen: _Seen | None) -> bool:
        """Replace the version that was just seen. A store that refuses a condition which holds gets a plainer one."""
        self._me.count += 1
        put = partial(client.call_once, "put_object", self._key, Body=self._me.model_dump_json().encode())
        conditions = [{"IfNoneMatch": "*"}] * 2  # twice, since a lock may have come and gone meanwhile
        if seen:
            conditions = [{"IfMatch": spell(seen.etag)} for spell in self._spellings]
        for condition in conditions:
            try:
                client.retry(partial(put, **condition), LEASE_SECONDS / 3)
                return True
            except (ConditionError, MissingError, RejectedError):
                now = self._look(client)
                if (now and now.etag) != (seen and seen.etag):
                    return self._is_mine(now)  # an attempt whose answer was lost may have been taken
                self._spellings = self._spellings[1:] if seen else self._spellings
        client.retry(put, LEASE_SECONDS / 3)
        return True

    def _look(self, client: S3Client) -> _Seen | None:
        def attempt() -> _Seen:
            response = client.call_once("get_object", self._key)
            try:
                holder = Holder.model_validate_json(b"".join(client.body(self._key, response)))
            except ValidationError:
                holder = None
            return _Seen(holder, response["ETag"], _age(response))

        try:
            return client.retry(attempt, LEASE_SECONDS / 3)
        except MissingError:
            return None


def _age(response: Any) -> float:
    """At least this long ago by the server's clock, which counts whole seconds."""
    try:
        now = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
        return float((now - response["LastModified"]).total_seconds()) - 1
    except (KeyError, ValueError, TypeError):
        return 0


def _machine() -> str:
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _start_of(process: int) -> str | None:
    """What tells a process from a later one with its number; None if it has ended."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return UNKNOWN
