"""Writing to the Hub: files are sent ahead, unseen, and appear together in one commit."""

import io
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from ...errors import BadInputError, CkptflowError, TransientError, human_size, some
from ..access import Storage
from ..files import File
from ..hub import hub_client, internals
from ..hub.hub_client import NoSuchRepositoryError, NoSuchRevisionError, describe, hub_errors, resolve_commit
from ..retries import BusyError

BUFFER = 1 << 20
LARGEST_FILE, LARGEST_WITHOUT_XET = 500 * 10**9, 50 * 10**9
STATUS = re.compile(r"\(([45]\d\d) [A-Z]")
QUOTA = re.compile(r"quota|storage (limit|space)", re.IGNORECASE)


Addition = CommitOperationAdd


def sha256_of(addition: Addition) -> str:
    return addition.upload_info.sha256.hex()


class BranchMovedError(BadInputError):
    """The commit was refused because its parent is no longer the head."""


class Repository:
    """`branch` is None for the default one."""

    def __init__(self, storage: Storage, name: str, branch: str | None) -> None:
        self.name, self.branch = name, branch
        self._storage = storage
        self._api = HfApi()
        self._xet_turn = threading.Lock()  # each file under way would hold blocks of its own

    def head(self) -> str | None:
        """None if the repository or the branch is not there."""
        try:
            return self._storage.retry(lambda: resolve_commit(self.name, self.branch))
        except (NoSuchRepositoryError, NoSuchRevisionError):
            return None

    def is_public(self) -> bool:
        try:
            return not self._request(lambda: self._api.model_info(self.name)).private
        except BadInputError:
            return False

    def last_committed(self, title_end: str) -> float | None:
        """The time of the newest commit with such a title, or else of the head. None where no history is served."""
        try:
            commits = self._request(lambda: self._api.list_repo_commits(self.name, revision=self.branch))
        except BadInputError:
            return None
        found = [commit for commit in commits if commit.title.endswith(title_end)] or commits
        return float(found[0].created_at.timestamp()) if found else None

    def require_write_access(self) -> None:
        """Changes nothing, and so passes a repository that is still to be created."""
        if not hub_client.token():
            raise BadInputError(f"Writing to {self.name} needs a token with write access. Set HF_TOKEN.")
        try:
            self._request(lambda: self._api.auth_check(self.name, write=True))
        except NoSuchRepositoryError:
            return

    def create(self, *, public: bool) -> bool | None:
        """Make the repository unless it is there. Returns whether it is public, if the Hub says."""
        self._request(lambda: self._api.create_repo(self.name, private=not public, exist_ok=True))
        self._request(lambda: self._api.auth_check(self.name, write=True))
        private = self._request(lambda: self._api.model_info(self.name)).private
        return None if private is None else not private

    def require_valid_card(self, card: bytes) -> None:
        """The commit would refuse it too, but only after everything has been sent."""
        try:
            self._request(lambda: hub_client.validate_card(card.decode()))
        except BadInputError as error:
            raise BadInputError(f"{error} Correct the top of the source's README.md.") from None

    def create_branch(self) -> None:
        """From the first commit, which seldom holds a model."""
        assert self.branch
        branch = self.branch
        try:
            first = self._request(lambda: self._api.list_repo_commits(self.name))[-1].commit_id
        except BadInputError:  # a mirror that serves no history
            first = None
        self._request(lambda: self._api.create_branch(self.name, branch=branch, revision=first, exist_ok=True))

    def require_fitting(self, sizes: Mapping[str, int]) -> None:
        has_xet = internals.uses_xet()
        limit = LARGEST_FILE if has_xet else LARGEST_WITHOUT_XET
        if large := [f"{name} ({human_size(size)})" for name, size in sizes.items() if size > limit]:
            xet = (
                ""
                if has_xet or max(sizes.values()) > LARGEST_FILE
                else " Or install hf_xet, and unset HF_HUB_DISABLE_XET."
            )
            raise BadInputError(
                f"The Hub takes no file above {human_size(limit)}{'' if has_xet else ' without Xet'}, and the output "
                f"has {some(large)}. Make smaller files, with --max-shard-size, more ranks or another format.{xet}"
            )

    def send(self, path: str, file: File, memory: int, advance: Callable[[int], None]) -> CommitOperationAdd:
        """Send a file's bytes, unless the Hub has them or takes them with the commit."""
        raw, branch = _Stream(self._storage, file, advance), self.branch or "main"
        stream = io.BufferedReader(raw, BUFFER)
        addition = CommitOperationAdd(path, stream)
        self._request(lambda: internals.ask_how_to_send(addition, self.name, branch))
        if internals.is_ignored(addition):
            raise BadInputError(f"The .gitignore of {self.name} excludes {path}. Change it, and run the job again.")

        def over_lfs() -> None:
            stream.seek(0)
            self._api.preupload_lfs_files(self.name, [addition], revision=self.branch, free_memory=False)

        def over_xet() -> None:
            from . import xet  # hf_xet is not built for every machine

            stream.seek(0)
            xet.send(self.name, branch, stream, sha256_of(addition), memory, self._storage.stop)
            internals.mark_sent(addition)

        raw.count_from_here()
        if internals.goes_ahead(addition) and internals.uses_xet():
            with self._xet_turn:
                self._request(over_xet)
        else:
            self._request(over_lfs)
        raw.count_all()
        return addition

    def commit(self, sent: list[CommitOperationAdd], deleted: Collection[str], parent: str, title: str) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(path, is_folder=False) for path in sorted(deleted)),
            *sent,
        ]

        def attempt() -> None:
            for addition in sent:
                if isinstance(addition.path_or_fileobj, io.BufferedIOBase):
                    addition.path_or_fileobj.seek(0)
            self._api.create_commit(
                self.name, operations, commit_message=title, revision=self.branch, parent_commit=parent
            )

        self._request(attempt)

    def _request(self, request: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            with hub_errors(self.name, f"the upload to {self.name}"), self._write_errors():
                return request()

        return self._storage.retry(attempt)

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            try:
                yield
            except RuntimeError as error:  # the client wraps what fails in a transfer; Xet's errors have no cause
                if isinstance(error.__cause__, Exception):
                    raise error.__cause__ from None
                raise TransientError(f"The transfer to {self.name} failed.") from None
        except errors.HfHubHTTPError as error:
            if refusal := self._refusal(error):
                raise refusal from None
            raise
        except errors.OfflineModeIsEnabled:
            raise
        except OSError as error:  # from Xet, whose message holds an address and the only sign of the status
            if (status := STATUS.search(str(error))) and status[1] in ("403", "413"):
                raise BadInputError(
                    f"The Hub let the token write to {self.name}, but its Xet storage answered HTTP {status[1]}, and "
                    "no reason is passed on. The account's storage quota may be full. With HF_HUB_DISABLE_XET=1, "
                    "the Hub's own words are shown."
                ) from None
            cause = f"HTTP {status[1]}" if status else type(error).__name__
            raise TransientError(f"The transfer to {self.name} failed ({cause}).") from None
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise BadInputError(f"The Hub refused the upload to {self.name}: {error!s:.300}") from None

    def _refusal(self, error: errors.HfHubHTTPError) -> CkptflowError | None:
        status, exchange = error.response.status_code, describe(error.response, error.server_message)
        if hub_client.is_from_cdn(error.response):
            return None
        if status == 412:
            return BranchMovedError(f"Something else committed to {self.name} meanwhile.")
        if status == 409:
            message = f"Another commit to {self.name} is under way. {exchange}"
            return BusyError(message, is_rate_limit=True, patience=2 * hub_client.COMMIT_SECONDS)
        if status in (402, 403, 413, 507) and QUOTA.search(error.server_message or ""):
            return BadInputError(
                f"The Hub has no room for {self.name}. Free some of the account's storage or raise its quota, "
                f"and run the same command again. {exchange}"
            )
        if status in (401, 403) and error.response.headers.get("X-Error-Code") != "RepoNotFound":
            return BadInputError(
                f"The token in use may not write to {self.name}. Set HF_TOKEN to one with write access. {exchange}"
            )
        return None


class _Stream(io.RawIOBase):
    """A file of any storage as a seekable stream. The client reads it once to hash it, and again to send it."""

    def __init__(self, storage: Storage, file: File, advance: Callable[[int], None]) -> None:
        self._storage, self._file, self._advance = storage, file, advance
        self._position = 0
        self._counted = file.size

    def count_from_here(self) -> None:
        self._counted = 0

    def count_all(self) -> None:
        self._advance(self._file.size - self._counted)
        self._counted = self._file.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._file.size - self._position))
        if size and not self._position:
            self._storage.fetch([self._file.whole])
        self._storage.read_into(self._file, min(self._position, self._file.size), memoryview(buffer)[:size])
        self._position += size
        counted = min(self._counted + size, self._file.size)
        self._advance(counted - self._counted)
        self._counted = counted
        return size

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position
