"""The contract with huggingface_hub's private names. Run this before raising its cap in pyproject.toml."""

import re

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.utils import http_backoff

from ckptflow.storage.hub import hub_client, internals
from support.environment import ROOT


def test_an_ignored_file_is_marked(hub):
    hub.commit("org/model", {})
    hub.ignored = {"left.bin"}
    additions = [CommitOperationAdd(name, b"1") for name in ("left.bin", "taken.bin")]
    HfApi().preupload_lfs_files("org/model", additions)
    assert [*map(internals.is_ignored, additions)] == [True, False]


def test_the_log_of_a_retry_has_no_signature(hub, caplog):
    answers = [200, 503]
    hub.refuse = lambda *_: answers.pop()
    http_backoff("GET", f"{hub.cdn}/file?signature=secret", base_wait_time=0)
    assert {record.name for record in caplog.records} == {hub_client.RETRY_LOG.name}
    assert "/file" in caplog.text
    assert "secret" not in caplog.text


def test_no_other_file_uses_a_private_name():
    private = re.compile(r"huggingface_hub[\w.]*\._|(_api|HfApi\(\)|addition|constants)\._")
    users = [path.name for path in (ROOT / "storage").rglob("*.py") if private.search(path.read_text())]
    assert users == ["internals.py"]
