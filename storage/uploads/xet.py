"""Sending a file over Xet. huggingface_hub's one session would fit no job's memory, and draw bars of its own."""

import os
import threading
from typing import IO, Any
from urllib.parse import quote

import hf_xet
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..retries import silence_limit
from ..threads import abandonable

CHUNK = 1 << 20
BLOCK = 64 << 20  # what a connection sends at once; no setting changes it
BLOCKS_IN_THE_MAKING = 3
MOST_CONNECTIONS = 64
SILENCES_PER_BLOCK = 10  # Xet's timeout runs while it sends
SILENCES_TO_FINISH = 60  # the service checks the whole file's list of chunks


def send(repository: str, branch: str, stream: IO[bytes], sha256: str, memory: int, stop: threading.Event) -> None:
    """One attempt. Chunks that an earlier one has sent are not sent again."""
    route = f"{constants.ENDPOINT}/api/models/{repository}/xet-write-token/{quote(branch, safe='')}"
    hf_raise_for_status(response := get_session().get(route, headers=build_hf_headers()))  # Xet would drop the reason
    grant, session = response.json(), hf_xet.XetSession(config=_config(memory))
    try:
        commit = session.new_upload_commit(
            endpoint=grant["casUrl"],
            token=grant["accessToken"],
            token_expiry_unix_secs=grant["exp"],
            token_refresh_url=route,
            token_refresh_headers=build_hf_headers(),
            custom_headers=build_hf_headers(token=False),
        )
        upload = commit.start_upload_stream(sha256=sha256)

        def feed() -> None:
            while chunk := stream.read(CHUNK):
                upload.write(chunk)
            upload.finish()

        abandonable(feed, stop)
        abandonable(commit.wait_to_finish, stop, silence_limit() * SILENCES_TO_FINISH)
    except BaseException:
        session.sigint_abort()
        raise


def _config(memory: int) -> Any:
    connections = min(max(memory // BLOCK - BLOCKS_IN_THE_MAKING, 1), MOST_CONNECTIONS)
    milliseconds = silence_limit() * 1000
    settings = {
        "client.ac_min_upload_concurrency": 1,
        "client.ac_initial_upload_concurrency": min(connections, 2),
        "client.ac_max_upload_concurrency": connections,
        "client.connect_timeout": f"{milliseconds:.0f}ms",
        "client.read_timeout": f"{milliseconds * SILENCES_PER_BLOCK:.0f}ms",
        "client.retry_max_duration": f"{milliseconds / 3:.0f}ms",  # between two tries
    } | ({"telemetry.enabled": False} if constants.HF_HUB_DISABLE_TELEMETRY else {})
    unset = {
        name: value for name, value in settings.items() if f"HF_XET_{name.replace('.', '_').upper()}" not in os.environ
    }
    return hf_xet.XetConfig().with_config(unset)
