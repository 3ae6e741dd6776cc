"""What lets this user, and nobody else, reach the servers that ckptflow starts."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from prefect.settings import get_current_settings

from ...errors import BadInputError
from ...storage.local.disk import disk_errors


@dataclass(frozen=True)
class Server:
    """`password` is `user:password`. Without one, Prefect's own settings apply."""

    url: str
    password: str | None = field(default=None, repr=False)


def new_password() -> str:
    return f"ckptflow:{secrets.token_hex(16)}"


def stack_folder() -> Path:
    """Where `ckptflow up` keeps its logs, its password and its address."""
    return get_current_settings().home / "ckptflow"


def password_file() -> Path:
    return stack_folder() / "password"


def kept_password() -> str:
    """The same at each start, so that browsers and workers stay signed in, unless others could read it."""
    path = password_file()
    with disk_errors("write", path):
        is_private = path.exists() and not path.stat().st_mode & 0o077
        if not (is_private and (password := path.read_text().strip())):
            path.unlink(missing_ok=True)
            with _open_private(path) as stream:
                print(password := new_password(), file=stream)
    return password


@contextmanager
def claimed_home() -> Iterator[IO[str]]:
    """The locked file for `publish`. Two servers on one database would each schedule its runs."""
    path = stack_folder() / "address"
    with disk_errors("write", path):
        stream = _open_private(path)
    with stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInputError(
                f"ckptflow up is running already for {path.parents[1]}. Stop it, or set another PREFECT_HOME."
            ) from None
        stream.truncate(0)
        try:
            yield stream
        finally:
            stream.truncate(0)


def publish(server: Server, claimed: IO[str]) -> None:
    """The password lies beside its address, so that it is sent to no other."""
    claimed.write(f"{server.url}\n{server.password}")
    claimed.flush()


def running_stack() -> Server | None:
    """An address is good for as long as its file is locked. After that, anybody may be listening there."""
    with suppress(OSError), (stack_folder() / "address").open() as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            url, _, password = stream.read().partition("\n")
            return Server(url, password or None) if url else None
    return None


def _open_private(path: Path) -> IO[str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    os.fchmod(descriptor, 0o600)
    return os.fdopen(descriptor, "a")
