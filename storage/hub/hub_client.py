"""Requests to the Hugging Face Hub, through huggingface_hub, with every failure sorted by its cause."""

import json
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, get_session, get_token, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from ...errors import BadInputError, CkptflowError, TransientError
from ..credentials import require_clean
from ..files import Range
from ..retries import BusyError, silence_limit
from ..spelling import COMMIT
from .internals import RETRY_LOG, hook_requests

CHUNK = 1 << 20
COMMIT_SECONDS = 90  # the Hub gives up on a commit after 60
COMMIT_ROUTE = re.compile(r"/api/models/[^/]+/[^/]+/commit/")
MOST_HOPS = 5
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
NOT_OF_A_TOKEN = re.compile(r"[^!-~]")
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
    """`url` is where the Hub said that a large file lies. Going straight there spares the Hub's rate limit."""

    repository: str
    commit: str
    path: str
    is_large: bool
    url: str | None = None
    asking: threading.Lock = field(default_factory=threading.Lock)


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
    if revision and re.fullmatch(COMMIT, revision):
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
    with hub_errors(address.repository, what), ExitStack() as stack:
        url = _locate(address)
        headers = build_hf_headers() if _is_hub(url) else {}
        headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        response = stack.enter_context(
            get_session().stream("GET", url, headers=headers, timeout=silence_limit(), follow_redirects=True)
        )
        if response.is_client_error and response.status_code != 429 and address.url == url:
            address.url = None
        hf_raise_for_status(response)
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


def _locate(address: Address) -> str:
    """Asked without a range, since a signed address serves only the range that it was asked for with."""
    resolver = hf_hub_url(address.repository, address.path, revision=address.commit)
    with address.asking:
        if address.is_large and not address.url:
            session = get_session()
            response = session.head(resolver, headers=build_hf_headers(), follow_redirects=False)
            for _ in range(MOST_HOPS):  # to a repository's new name, or from a mirror to the Hub
                if (hop := response.next_request) and (_is_hub(hop.url) or "/resolve/" in hop.url.path):
                    response = session.send(hop, follow_redirects=False)
            if response.status_code != 501 and _is_busy(response.status_code):
                hf_raise_for_status(response)  # any other refusal is left to the GET, whose answer has a body
            address.url = str((response.next_request or response).url)
        return address.url or resolver


def _is_hub(url: str | httpx2.URL) -> bool:
    """Whether the token may go there."""
    there, hub = httpx2.URL(url), httpx2.URL(constants.ENDPOINT)
    return there.netloc == hub.netloc and there.scheme in (hub.scheme, "https")


def is_from_cdn(response: httpx2.Response) -> bool:
    """A mirror may send us on to the Hub itself, which gives a code."""
    return not _is_hub(response.url) and "X-Error-Code" not in response.headers


def _is_busy(status: int) -> bool:
    return status in (408, 429) or status >= 500


def token() -> str | None:
    """The client itself drops line breaks, and blanks at the ends."""
    setting = next(
        (name for name in TOKEN_VARIABLES if os.environ.get(name)), f"The token in {constants.HF_TOKEN_PATH}"
    )
    try:
        found = get_token()
    except UnicodeDecodeError:
        raise BadInputError(f"{setting} is not UTF-8 text. Run `hf auth login` again.") from None
    require_clean(setting, found, NOT_OF_A_TOKEN)
    return found


def _set_timeout(request: httpx2.Request) -> None:
    """As shipped, the client would wait for ever on a dead connection."""
    given = request.extensions.get("timeout", {})
    timeout = {phase: given.get(phase) or silence_limit() for phase in ("connect", "read", "write", "pool")}
    if request.method == "POST" and COMMIT_ROUTE.search(request.url.path):
        timeout["read"] = max(timeout["read"], COMMIT_SECONDS)
    request.extensions["timeout"] = timeout


@contextmanager
def hub_errors(repository: str, what: str) -> Iterator[None]:
    # The library's own messages are left out: they can hold signed addresses.
    require_clean("HF_ENDPOINT", constants.ENDPOINT)
    token()
    hook_requests(_set_timeout)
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
    if _is_busy(status):
        limit, retry_after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        wait = int(retry_after) if retry_after.isdigit() else 0
        if limit and not limit.remaining:
            wait = max(wait, limit.reset_in_seconds)
        return BusyError(f"The Hub answered HTTP {status} for {what}. {exchange}", wait, is_rate_limit=status == 429)
    if is_from_cdn(error.response) and (status == 403 or error.response.request.method == "GET"):
        return TransientError(f"The signed address for {what} was refused, as when it has expired. {exchange}")
    if status == 403 and "gated" in (error.server_message or "").lower():
        return BadInputError(f"{repository} is gated, and the token in use may not read gated repositories. {exchange}")
    if status not in (401, 403, 404) or isinstance(error, errors.RemoteEntryNotFoundError):
        return BadInputError(f"The Hub refused {what}. {exchange}")
    is_missing = headers.get("X-Error-Code") == "RepoNotFound"
    if status == 404 and not is_missing:  # as from a mirror, which does not say what it lacks
        return NoSuchRepositoryError(f"The Hub did not find {what}.", exchange)
    return _without_access(status, is_missing, repository, exchange)


def _without_access(status: int, is_missing: bool, repository: str, exchange: str) -> CkptflowError:
    if not token():
        cause = f"The Hub has no {repository} that is public, and no token is set. If it is private, set HF_TOKEN."
        return NoSuchRepositoryError(cause, exchange)
    if status == 403:
        return BadInputError(f"{repository} is private, and the token in use has no right to read it. {exchange}")
    if status == 401 and not is_missing:
        return BadInputError(f"The Hub refused the token in use for {repository}. Check HF_TOKEN. {exchange}")
    cause = f"The Hub has no {repository}: it does not exist, or is private to another account. Check the name."
    return NoSuchRepositoryError(cause, exchange)
