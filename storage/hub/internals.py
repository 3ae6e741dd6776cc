"""All that relies on private names of huggingface_hub. tests/storage/test_hub_internals.py holds it to them."""

import logging
from collections.abc import Callable
from urllib.parse import quote

import httpx2
from huggingface_hub import CommitOperationAdd, get_session
from huggingface_hub._commit_api import _fetch_upload_modes
from huggingface_hub.utils import _http, _runtime, build_hf_headers

RETRY_LOG = logging.getLogger(_http.__name__)  # names each address that the client tries again


def hook_requests(hook: Callable[[httpx2.Request], None]) -> None:
    """Also in the clients to come, since a failed connection has the library make a new one in the midst of a call."""
    if hook in (hooks := get_session().event_hooks["request"]):
        return
    hooks.append(hook)
    factory = _http._GLOBAL_CLIENT_FACTORY

    def hooked() -> httpx2.Client:
        client = factory()
        client.event_hooks["request"].append(hook)
        return client

    _http._GLOBAL_CLIENT_FACTORY = hooked


def uses_xet() -> bool:
    return _runtime.is_xet_available()


def ask_how_to_send(addition: CommitOperationAdd, repository: str, branch: str) -> None:
    _fetch_upload_modes(
        [addition], "model", repository, build_hf_headers(), quote(branch, safe=""), gitignore_content=""
    )


def is_ignored(addition: CommitOperationAdd) -> bool:
    """Whether the Hub said that a commit would leave it out."""
    return bool(addition._should_ignore)


def goes_ahead(addition: CommitOperationAdd) -> bool:
    """Whether the Hub wants it before the commit, and not within."""
    return addition._upload_mode == "lfs"


def mark_sent(addition: CommitOperationAdd) -> None:
    addition._is_uploaded = True
