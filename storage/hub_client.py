"""Requests to the Hugging Face Hub, through huggingface_hub, with every failure sorted by its cause."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from ..errors import BadInputError, CkptflowError, TransientError
from .files import Range

TIMEOUT = 60
CHUNK = 1 << 20


class HubBusyError(TransientError):
    """A fault for which the Hub said how long to wait."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


def resolve_commit(repository: str, revision: str | None) -> str:
    with _hub_errors(repository, f"{repository}@{revision}" if revision else repository):
        commit = HfApi().model_info(repository, revision=revision, timeout=TIMEOUT).sha
    if not commit:
        raise TransientError(f"The Hub did not say which commit {repository} is at.")
    return commit


def list_files(repository: str, commit: str) -> list[RepoFile]:
    with _hub_errors(repository, repository):
        tree = HfApi().list_repo_tree(repository, revision=commit, recursive=True)
        return [entry for entry in tree if isinstance(entry, RepoFile)]


def stream_range(repository: str, commit: str, path: str, wanted: Range) -> Iterator[bytes]:
    """Exactly the wanted bytes of a file, or an error."""
    what = f"{path} of {repository}"
    span = f"{wanted.start}-{wanted.stop - 1}"
    headers = {**build_hf_headers(), "Range": f"bytes={span}", "Accept-Encoding": "identity"}
    url = hf_hub_url(repository, path, revision=commit)
    with (
        _hub_errors(repository, what),
        get_session().stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as response,
    ):
        hf_raise_for_status(response)
        right_range = response.status_code == 206 and f" {span}/" in response.headers.get("Content-Range", "")
        if not right_range and not (response.status_code == 200 and wanted.size == wanted.file.size):
            raise TransientError(f"The Hub did not honour a request for bytes {span} of {what}.")
        received = 0
        for chunk in response.iter_bytes(CHUNK):
            received += len(chunk)
            if received > wanted.size:
                break
            yield chunk
        if received != wanted.size:
            raise TransientError(f"The Hub sent {received} bytes of {what} in place of {wanted.size}.")


@contextmanager
def _hub_errors(repository: str, what: str) -> Iterator[None]:
    # The library's own messages are left out: they can hold signed addresses.
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _explain(error, repository, what) from None
    except errors.HFValidationError:
        raise BadInputError(f"{repository} is not a valid name on the Hub.") from None
    except errors.OfflineModeIsEnabled:
        raise BadInputError(f"Cannot read {what} from the Hub while HF_HUB_OFFLINE is set.") from None
    except httpx2.HTTPError as error:
        host = httpx2.URL(constants.ENDPOINT).host
        raise TransientError(f"The connection to {host} failed ({type(error).__name__}) for {what}.") from None


def _explain(error: errors.HfHubHTTPError, repository: str, what: str) -> CkptflowError:
    status, headers = error.response.status_code, error.response.headers
    if isinstance(error, errors.GatedRepoError):
        return BadInputError(f"{repository} is gated. Accept its terms on the Hub, and set HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return BadInputError(f"The Hub has no such revision: {what}.")
    if status in (408, 429) or status >= 500:
        limit, retry_after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        wait = int(retry_after) if retry_after.isdigit() else 0
        if limit and not limit.remaining:
            wait = max(wait, limit.reset_in_seconds)
        return HubBusyError(f"The Hub answered HTTP {status} for {what}.", wait)
    return BadInputError(
        f"The Hub has no {what} that you may read (HTTP {status}). Check the name; if it is private, set HF_TOKEN."
    )
