"""Requests to the Hugging Face Hub, through huggingface_hub, with every failure sorted by its cause."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, get_token, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from ...errors import BadInputError, CkptflowError, TransientError
from ..files import Range
from ..retries import BusyError, silence_limit
from .internals import RETRY_LOG

CHUNK = 1 << 20
COMMIT = re.compile(r"[0-9a-f]{40}")
QUERY = re.compile(r"(https?://[^\s?']+)\?[^\s']+")


class _NotFoundError(BadInputError):
    def __init__(self, cause: str, exchange: str = "") -> None:
        super().__init__(f"{cause} {exchange}".strip())
        self.exchange = exchange


class NoSuchRevisionError(_NotFoundError):
    """The repository is there, but not this branch, tag or commit."""


class NoSuchRepositoryError(_NotFoundError):
    """The repository is missing or hidden: the Hub answers alike for both."""


@dataclass
class Address:
    """`signed` is where the Hub last sent us. Going straight there spares the Hub's rate limit."""

    repository: str
    commit: str
    path: str
    signed: str | None = None


def _without_signatures(record: logging.LogRecord) -> bool:
    record.msg, record.args = QUERY.sub(r"\1", record.getMessage()), None
    return True


RETRY_LOG.addFilter(_without_signatures)


def resolve_commit(repository: str, revision: str | None) -> str:
    with hub_errors(repository, f"{repository}@{revision}" if revision else repository):
        commit = HfApi().model_info(repository, revision=revision, timeout=silence_limit()).sha
    if not commit:
        raise TransientError(f"The Hub did not say which commit {repository} is at.")
    return commit


def list_revision(repository: str, revision: str | None) -> tuple[str, list[RepoFile]]:
    """The commit and its files. A mirror can name a new commit before it can list it, and is then asked again."""
    if revision and COMMIT.fullmatch(revision):
        return revision, list_files(repository, revision)
    commit = resolve_commit(repository, revision)
    try:
        return commit, list_files(repository, commit)
    except _NotFoundError as error:
        raise TransientError(
            f"The Hub says that {repository} is at {commit}, but does not list that commit. "
            f"An earlier one may work, as {repository}@COMMIT. {error.exchange}"
        ) from None


def list_files(repository: str, commit: str) -> list[RepoFile]:
    with hub_errors(repository, f"{repository}@{commit}"):
        tree = HfApi().list_repo_tree(repository, revision=commit, recursive=True)
        return [entry for entry in tree if isinstance(entry, RepoFile)]


def validate_card(card: str) -> None:
    """RepoCard.validate would send no token, and another spelling of the card than a commit does."""
    request = {"content": card, "repoType": "model"}
    url = f"{constants.ENDPOINT}/api/validate-yaml"
    hf_raise_for_status(get_session().post(url, json=request, headers=build_hf_headers()))


def stream_range(address: Address, wanted: Range) -> Iterator[bytes]:
    """Exactly the wanted bytes of a file, or an error."""
    what = f"{address.path} of {address.repository}"
    span = f"{wanted.start}-{wanted.stop - 1}"
    signed, resolver = address.signed, hf_hub_url(address.repository, address.path, revision=address.commit)
    headers = {**({} if signed else build_hf_headers()), "Range": f"bytes={span}", "Accept-Encoding": "identity"}
    with (
        hub_errors(address.repository, what),
        get_session().stream(
            "GET", signed or resolver, headers=headers, timeout=silence_limit(), follow_redirects=True
        ) as response,
    ):
        if signed and response.is_client_error and response.status_code != 429:
            address.signed = None
            raise TransientError(f"The address of {what} has expired. {describe(response)}")
        hf_raise_for_status(response)
        if response.url.netloc != httpx2.URL(resolver).netloc:
            address.signed = str(response.url)
        right_range = response.status_code == 206 and f" {span}/" in response.headers.get("Content-Range", "")
        if not right_range and not (response.status_code == 200 and wanted.size == wanted.file.size):
            raise TransientError(f"The Hub did not honour a request for bytes {span} of {what}. {describe(response)}")
        instead = f"of {what} in place of {wanted.size}. {describe(response)}"
        if (announced := response.headers.get("Content-Length", str(wanted.size))) != str(wanted.size):
            raise TransientError(f"The Hub sent {announced} bytes {instead}")
        received = 0
        for chunk in response.iter_bytes(CHUNK):
            received += len(chunk)
            if received > wanted.size:
                break
            yield chunk
        if received != wanted.size:
            raise TransientError(f"The Hub sent {received} bytes {instead}")


@contextmanager
def hub_errors(repository: str, what: str) -> Iterator[None]:
    # The library's own messages are left out: they can hold signed addresses.
    session = get_session()
    if session.timeout.read is None:  # as shipped, it would wait for ever on a dead connection
        session.timeout = httpx2.Timeout(silence_limit())
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _explain(error, repository, what) from None
    except errors.HFValidationError:
        raise BadInputError(f"{repository} is not a valid name on the Hub.") from None
    except errors.OfflineModeIsEnabled:
        raise BadInputError(f"Cannot reach {what} on the Hub while HF_HUB_OFFLINE is set.") from None
    except (httpx2.HTTPError, json.JSONDecodeError) as error:
        host = httpx2.URL(constants.ENDPOINT).host
        request = ""
        with suppress(AttributeError, RuntimeError):  # not every such error knows its request
            request = f" The request was {_spelled(error.request)}."  # type: ignore[union-attr]
        raise TransientError(f"The connection to {host} failed ({type(error).__name__}) for {what}.{request}") from None


def describe(response: httpx2.Response, message: str | None = None) -> str:
    """The request and the server's own words, since our reading of them can be wrong."""
    words = QUERY.sub(r"\1", " ".join((message or response.headers.get("X-Error-Message", "")).split()))
    said = f": {words:.300}".rstrip(".") if words else ""
    return f"({_spelled(response.request)} gave HTTP {response.status_code}{said}.)"


def _spelled(request: httpx2.Request) -> str:
    """Without the user and the query, which can be secret."""
    return f"{request.method} {request.url.scheme}://{request.url.netloc.decode()}{request.url.path}"


def _explain(error: errors.HfHubHTTPError, repository: str, what: str) -> CkptflowError:
    status, headers = error.response.status_code, error.response.headers
    exchange = describe(error.response, error.server_message)
    if isinstance(error, errors.GatedRepoError):
        return BadInputError(f"{repository} is gated. Accept its terms on the Hub, and set HF_TOKEN. {exchange}")
    if isinstance(error, errors.RevisionNotFoundError):
        return NoSuchRevisionError(f"The Hub has no such revision: {what}.", exchange)
    if status in (408, 429) or status >= 500:
        limit, retry_after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        wait = int(retry_after) if retry_after.isdigit() else 0
        if limit and not limit.remaining:
            wait = max(wait, limit.reset_in_seconds)
        return BusyError(f"The Hub answered HTTP {status} for {what}. {exchange}", wait, is_rate_limit=status == 429)
    if status not in (401, 403, 404) or isinstance(error, errors.RemoteEntryNotFoundError):
        return BadInputError(f"The Hub refused {what}. {exchange}")
    is_missing = headers.get("X-Error-Code") == "RepoNotFound"
    if status == 404 and not is_missing:  # as from a mirror, which does not say what it lacks
        return NoSuchRepositoryError(f"The Hub did not find {what}.", exchange)
    return _without_access(status, is_missing, repository, exchange)


def _without_access(status: int, is_missing: bool, repository: str, exchange: str) -> CkptflowError:
    if not get_token():
        cause = f"The Hub has no {repository} that is public, and no token is set. If it is private, set HF_TOKEN."
        return NoSuchRepositoryError(cause, exchange)
    if status == 403:
        return BadInputError(f"{repository} is private, and the token in use has no right to read it. {exchange}")
    if status == 401 and not is_missing:
        return BadInputError(f"The Hub refused the token in use for {repository}. Check HF_TOKEN. {exchange}")
    cause = f"The Hub has no {repository}: it does not exist, or is private to another account. Check the name."
    return NoSuchRepositoryError(cause, exchange)
