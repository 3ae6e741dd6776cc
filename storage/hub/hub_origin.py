"""The Hub as a place to read from: a pinned commit, its listing, and ranges of its files."""

from collections import defaultdict
from collections.abc import Iterator

from huggingface_hub import is_offline_mode

from ...errors import BadInputError
from ..files import File, Listing, Range, is_inside
from ..retries import Retrier
from . import hub_client
from .offline import cached_snapshot, describe_snapshot

LISTING_SECONDS = 360  # the client may itself wait out a five-minute rate limit


class Hub:
    def __init__(self, retry: Retrier) -> None:
        self._retry = retry
        self._commits: dict[tuple[str, str | None], str] = {}
        self._listings: dict[str, Listing] = defaultdict(Listing)
        self._addresses: dict[File, hub_client.Address] = {}

    def pin(self, repository: str, revision: str | None) -> str:
        """The commit that a revision names. It is asked once, so that a retry keeps to it."""
        if (repository, revision) not in self._commits:
            if is_offline_mode():
                commit, files = cached_snapshot(repository, revision)
                self._retry.say(describe_snapshot(repository, commit, [path for path, *_ in files]))
            else:
                commit, entries = self._retry(lambda: hub_client.list_revision(repository, revision), LISTING_SECONDS)
                files = [(e.path, e.size, f"sha256:{e.lfs.sha256}" if e.lfs else f"git:{e.blob_id}") for e in entries]
            for path, size, identity in files:
                self._add(repository, commit, path, size, identity)
            self._commits[repository, revision] = commit
        return self._commits[repository, revision]

    def _add(self, repository: str, commit: str, path: str, size: int, identity: str) -> None:
        if not is_inside(path):
            raise BadInputError(f"{repository} lists the file {path!r}, which is outside the repository.")
        *folders, name = path.split("/")
        location = f"hf://{repository}@{commit}"
        for folder in folders:
            self._listings[location].folders.add(folder)
            location += f"/{folder}"
        file = File(f"{location}/{name}", size, identity)
        self._listings[location].files[name] = file
        self._addresses[file] = hub_client.Address(repository, commit, path, identity.startswith("sha256:"))

    def list_folder(self, location: str) -> Listing:
        return self._listings[location]

    def chunks(self, wanted: Range) -> Iterator[bytes]:
        return hub_client.stream_range(self._addresses[wanted.file], wanted)

    def require_unchanged(self, file: File) -> None:
        """A commit never changes."""
