"""Writing to the Hub: files are sent ahead, unseen, and appear together in one commit."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token

from ...errors import BadInputError, CkptflowError, TransientError
from ..access import Storage
from ..files import File
from ..hub import hub_client, internals
from ..hub.hub_client import NoSuchRepositoryError, NoSuchRevisionError, describe, hub_errors, resolve_commit

BUFFER = 1 << 20
REFUSED_STATUS = re.compile(r"\b(401 Unauthorized|403 Forbidden)\b")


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
        if not get_token():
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

    def send(self, path: str, file: File, advance: Callable[[int], None]) -> CommitOperationAdd:
        """Send a file's bytes, unless the Hub has them or takes them with the commit."""
        raw = _Stream(self._storage, file, advance)
        stream = io.BufferedReader(raw, BUFFER)
        addition = CommitOperationAdd(path, stream)

        def attempt() -> None:
            stream.seek(0)
            self._api.preupload_lfs_files(
                self.name, [addition], revision=self.branch, free_memory=False, gitignore_content=""
            )

        raw.count_from_here()
        self._request(attempt)
        raw.count_all()
        if internals.is_ignored(addition):
            raise BadInputError(f"The .gitignore of {self.name} excludes {path}. Change it, and run the job again.")
        return addition

    def commit(
        self, sent: list[CommitOperationAdd], added: dict[str, bytes], deleted: Collection[str], parent: str, title: str
    ) -> None:
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(path, is_folder=False) for path in sorted(deleted)),
            *sent,
            *(CommitOperationAdd(path, content) for path, content in added.items()),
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
            if REFUSED_STATUS.search(str(error)):
                raise BadInputError(f"The token in use may not write to {self.name}. Check HF_TOKEN.") from None
            raise TransientError(f"The transfer to {self.name} failed ({type(error).__name__}).") from None
        except ValueError as error:
            if type(error) is not ValueError:
                raise
            raise BadInputError(f"The Hub refused the upload to {self.name}: {error!s:.300}") from None

    def _refusal(self, error: errors.HfHubHTTPError) -> CkptflowError | None:
        status = error.response.status_code
        if status == 412:
            return BranchMovedError(f"Something else committed to {self.name} meanwhile.")
        if status in (401, 403) and error.response.headers.get("X-Error-Code") != "RepoNotFound":
            return BadInputError(
                f"The token in use may not write to {self.name}. Set HF_TOKEN to one with write access. "
                f"{describe(error.response, error.server_message)}"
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
