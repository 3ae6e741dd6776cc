"""The contract with huggingface_hub's private names. Run this before raising its cap in pyproject.toml."""

import re

from huggingface_hub import CommitOperationAdd, HfApi, close_session, constants, get_session
from huggingface_hub.utils import http_backoff

from ckptflow.storage.hub import hub_client, internals
from support.environment import ROOT


def test_the_hub_s_answer_is_noted_on_each_file(hub):
    hub.commit("org/model", {})
    hub.commit("org/model", {}, "a/b")
    hub.ignored = {"left.bin"}
    additions = [CommitOperationAdd(name, b"1") for name in ("left.bin", "large.bin", "small.txt")]
    for addition in additions:
        internals.ask_how_to_send(addition, "org/model", "a/b")
    assert [*map(internals.is_ignored, additions)] == [True, False, False]
    assert [*map(internals.goes_ahead, additions)] == [True, True, False]


def test_a_file_that_is_marked_as_sent_is_only_named_in_the_commit(hub):
    hub.commit("org/model", {})
    hub.keep(b"1")
    internals.ask_how_to_send(addition := CommitOperationAdd("large.bin", b"1"), "org/model", "main")
    internals.mark_sent(addition)
    paths = []
    hub.refuse = lambda _method, path: paths.append(path)
    HfApi().create_commit("org/model", [addition], commit_message="Add")
    assert (paths, hub.files("org/model")) == (["/api/models/org/model/commit/main"], {"large.bin": b"1"})


def test_xet_is_used_unless_it_is_turned_off(monkeypatch):
    assert not internals.uses_xet()
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    assert internals.uses_xet()


def test_the_client_that_follows_a_failed_connection_has_timeouts_too(hub):
    with hub_client.hub_errors("org/model", ""):
        close_session()
        requests = [
            get_session().post(f"{hub.endpoint}/api/models/a/b/{to}/main").request for to in ("preupload", "commit")
        ]
    assert [request.extensions["timeout"]["read"] for request in requests] == [30, 90]
    assert requests[1].extensions["timeout"]["write"] == 30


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
