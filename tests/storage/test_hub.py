"""Reading from the Hub, with the real client and a stand-in server."""

import itertools
import re
import shutil
import threading
import time
from unittest.mock import Mock

import pytest

from ckptflow import CkptflowError, TransientError
from ckptflow.storage import retries
from ckptflow.storage.cache import remote
from ckptflow.storage.hub import hub_origin as hub_module
from support.environment import TOKEN
from support.jobs import After, flip_bit, limit_free_space, made, refuses, run, snapshot
from support.models import assert_same_weights, make_llama, read_json, weights

REPO = "org/model"


def is_weights(read):
    return read.path.endswith(".safetensors") and read.start > 8


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-ranks"])
def test_every_format_reads_from_the_hub_as_from_disk(hub, llama, tmp_path, out, to):
    hub.publish(REPO, made(llama, tmp_path / "there", to=to, tp=1 if to == "hf" else 2))
    assert snapshot(made(REPO, out, to="hf")) == snapshot(llama)


@pytest.mark.parametrize("max_shard_size", ["5GB", "1MB"])
def test_only_what_is_kept_is_downloaded_and_only_once(hub, tmp_path, out, max_shard_size):
    sizes = {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 512, "tie_word_embeddings": True}
    source = make_llama(tmp_path / "source", max_shard_size=max_shard_size, **sizes)
    (source / "model.onnx").write_bytes(bytes(10**6))
    hub.publish(REPO, source)
    kept = sum(tensor.nbytes for tensor in weights(made(source, tmp_path / "cut", layers=2)).values())

    dry = run(REPO, out, layers=2, dry_run=True)
    assert not any(map(is_weights, hub.reads))
    result = run(REPO, out, layers=2, to="megatron-ranks", tp=2, pp=2, unit_size=100_000)
    assert result.bytes_downloaded == dry.bytes_to_download == hub.bytes_served() - dry.bytes_downloaded
    assert kept < hub.bytes_served() < kept * 1.05

    assert run(REPO, tmp_path / "next", layers=2, dtype="bf16").bytes_downloaded == 0
    assert run(REPO, tmp_path / "more", layers=3).bytes_downloaded < kept / 2


def test_neighbouring_tensors_are_one_request_and_long_ranges_several(hub, llama, tmp_path, out, monkeypatch):
    hub.publish(REPO, llama)
    run(REPO, out, to="megatron", tp=2)
    assert sum(map(is_weights, hub.reads)) == 1
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(remote, "SMALLEST_SHARE", 1000)
    assert_same_weights(made(REPO, tmp_path / "again"), llama)
    assert sum(map(is_weights, hub.reads)) == 1 + remote.CONNECTIONS


def test_the_revision_is_pinned_while_the_branch_moves(hub, llama, tmp_path, out):
    first, newer = hub.publish(REPO, llama), make_llama(tmp_path / "newer", seed=1)
    result = run(REPO, out, unit_size=20_000, progress=After(1, lambda: hub.publish(REPO, newer)))
    assert_same_weights(out, llama)
    assert result.revision == read_json(out / "ckptflow.json")["source"]["revision"] == first
    assert run(f"hf://{REPO}@{first}", out).up_to_date
    refuses("another version of the source", REPO, out)
    assert_same_weights(made(REPO, out, overwrite=True), newer)


def test_a_branch_can_be_named(hub, llama, tmp_path, out):
    hub.publish(REPO, make_llama(tmp_path / "main", seed=1))
    hub.publish(REPO, llama, "refs/pr/1")
    assert_same_weights(made(f"hf://{REPO}@refs/pr/1", out), llama)


def test_a_local_path_wins_over_a_hub_name(hub, llama, tmp_path, out, monkeypatch):
    hub.publish(REPO, llama)
    local = make_llama(tmp_path / REPO, seed=1)
    monkeypatch.chdir(tmp_path)
    assert_same_weights(made(REPO, out), local)


def test_a_finished_job_needs_no_weights_even_without_its_cache(hub, llama, tmp_path, out):
    hub.publish(REPO, llama)
    run(REPO, out, to="megatron")
    shutil.rmtree(tmp_path / "cache")
    hub.reads.clear()
    assert run(REPO, out, to="megatron").up_to_date
    assert not any(map(is_weights, hub.reads))


def test_a_damaged_cache_is_fetched_again(hub, llama, tmp_path, out):
    hub.publish(REPO, llama)
    run(REPO, tmp_path / "first", layers=2)
    for piece in (tmp_path / "cache").glob("*/*/*"):
        flip_bit(piece, -1)
    assert snapshot(made(REPO, out, layers=2)) == snapshot(tmp_path / "first")


@pytest.mark.parametrize("fault", [500, 503, 429, 200, "short", "long"])
def test_passing_faults_are_retried(hub, llama, out, fault):
    hub.publish(REPO, llama)
    failed = set()

    def fail_once(read, body):
        if read not in failed:
            failed.add(read)
            return {"short": body[:-1], "long": body + b"x"}.get(fault, fault)
        return None

    hub.fault = fail_once
    assert snapshot(made(REPO, out)) == snapshot(llama)


def test_a_lasting_fault_gives_up_with_status_3(hub, llama, out):
    hub.publish(REPO, llama)
    hub.fault = lambda read, _: 503 if is_weights(read) else None
    with pytest.raises(TransientError, match=r"HTTP 503 for model.safetensors") as error:
        run(REPO, out)
    assert error.value.exit_code == 3
    assert list(out.parent.iterdir()) == []


@pytest.mark.parametrize("validate", ["none", "bytes"])
def test_a_corrupt_shard_of_the_right_size_fails_the_job_and_is_not_kept(hub, llama, out, validate):
    hub.publish(REPO, llama)
    hub.fault = lambda read, body: bytes([body[0] ^ 1]) + body[1:] if is_weights(read) else None
    with pytest.raises(CkptflowError, match=r"model.safetensors arrived damaged"):
        run(REPO, out, validate=validate)
    assert not out.exists()
    hub.fault = lambda *_: None
    assert_same_weights(made(REPO, out, validate=validate), llama)


def test_the_report_says_when_no_checksum_covers_a_download(hub, llama, tmp_path, out):
    hub.publish(REPO, llama)
    assert "Only part of model.safetensors" in run(REPO, out, layers=2).report.not_checked[-1]
    assert "Only part" not in run(REPO, tmp_path / "whole").report.not_checked[-1]


def test_a_header_that_arrived_damaged_does_not_stay_in_the_cache(hub, llama, out):
    hub.publish(REPO, llama)
    hub.fault = lambda read, body: b"?" + body[1:] if read.start == 8 else None
    refuses("not valid JSON", REPO, out)
    hub.fault = lambda *_: None
    assert_same_weights(made(REPO, out), llama)


def test_a_listing_that_never_ends_is_given_up(hub, llama, out, monkeypatch):
    hub.publish(REPO, llama)
    released = threading.Event()
    monkeypatch.setattr(hub_module, "LISTING_SECONDS", 0.01)
    monkeypatch.setattr(hub_module.hub_client, "list_files", lambda *_: released.wait())
    with pytest.raises(TransientError, match="did not answer"):
        run(REPO, out)
    released.set()


def test_a_corrupt_config_is_fetched_again(hub, llama, out):
    hub.publish(REPO, llama)
    count = itertools.count()
    hub.fault = lambda read, body: body.replace(b"5000.0", b"6000.0") if next(count) == 0 else None
    assert snapshot(made(REPO, out)) == snapshot(llama)
    assert [read.path for read in hub.reads[:2]] == ["config.json"] * 2


def test_bad_input_fetches_no_weights_and_is_not_retried(hub, llama, tmp_path, out, monkeypatch):
    hub.publish(REPO, llama)
    refuses("no local folder org/typo.*The Hub has no org/typo", "org/typo", out)
    refuses("no such revision", f"hf://{REPO}@v9", out)
    refuses("not of the form", "hf://model", out)
    refuses("it has 4 layers", REPO, out, layers=9)
    refuses("TP 3", REPO, out, to="megatron", tp=3)
    with monkeypatch.context() as patch:  # room for the output or the download, but not for both
        limit_free_space(patch, 300_000)
        refuses("too little disk", REPO, out)
    assert not any(map(is_weights, hub.reads))
    assert len(hub.reads) == len(set(hub.reads))
    hub.gated.add(REPO)
    shutil.rmtree(tmp_path / "cache")
    refuses("is gated", REPO, out)


def test_the_token_reaches_neither_the_cdn_nor_any_file(hub, llama, tmp_path, out):
    hub.publish(REPO, llama)
    run(REPO, out)
    assert {(read.path.endswith(".safetensors"), read.token) for read in hub.reads} == {
        (True, None),
        (False, f"Bearer {TOKEN}"),
    }
    assert not any(TOKEN.encode() in content for content in snapshot(tmp_path, but=None).values())


def test_a_rate_limit_is_waited_out_for_as_long_as_it_lasts(hub, llama, out, monkeypatch):
    monkeypatch.setattr(retries, "LONGEST_GUESSED_WAIT", 0.001)
    hub.publish(REPO, llama)
    count = itertools.count()
    hub.fault = lambda read, _: 429 if is_weights(read) and next(count) < 30 else None
    assert snapshot(made(REPO, out)) == snapshot(llama)


def test_the_hub_is_asked_once_where_a_file_lies_until_that_address_expires(hub, llama, out):
    hub.publish(REPO, llama)
    asked, count = [], itertools.count()
    hub.refuse = lambda _method, path: asked.append(path) if "/resolve/" in path else None
    hub.fault = lambda read, _: 403 if is_weights(read) and next(count) == 1 else None
    assert snapshot(made(REPO, out, unit_size=50_000)) == snapshot(llama)
    assert sum(map(is_weights, hub.reads)) > 5
    assert sum(path.endswith(".safetensors") for path in asked) == 2


@pytest.mark.parametrize("sends_on", [True, False], ids=["the Hub", "a mirror"])
def test_each_large_file_is_resolved_once_without_a_range(hub, llama, out, monkeypatch, sends_on):
    monkeypatch.setattr(retries, "DELAYS", ())
    monkeypatch.setattr(remote, "SMALLEST_SHARE", 1000)
    hub.publish(REPO, llama)
    hub.sends_on, asked = sends_on, []
    hub.refuse = lambda method, path: asked.append(method) if re.search("/resolve/.*safetensors", path) else None
    assert snapshot(made(REPO, out)) == snapshot(llama)
    assert (asked[0], set(asked[1:])) == ("HEAD", set() if sends_on else {"GET"})


def test_a_token_without_the_right_to_gated_repositories_is_named(hub, llama, out):
    hub.publish(REPO, llama)
    hub.refuse = lambda _method, path: 403 if "/resolve/" in path else None
    hub.reason = "Please enable access to public gated repositories in your fine-grained token settings"
    refuses("may not read gated repositories", REPO, out)


def test_missing_private_and_refused_each_have_their_message(hub, llama, out, monkeypatch):
    refuses("org/model: it does not exist", f"hf://{REPO}", out)
    hub.refuse = lambda *_: 403
    refuses("org/model is private", f"hf://{REPO}", out)
    hub.refuse = lambda *_: 401
    refuses("refused the token", f"hf://{REPO}", out)
    monkeypatch.delenv("HF_TOKEN")
    refuses("no token is set. If it is private", f"hf://{REPO}", out)


@pytest.mark.parametrize("status", [400, 401, 403, 404, 503])
@pytest.mark.parametrize("part", ["/revision/", "/tree/", "/resolve/"])
def test_an_error_names_the_request_and_the_servers_own_message(hub, llama, out, monkeypatch, status, part):
    quick = Mock(wraps=time, sleep=lambda _seconds: None)  # a listing's own retries wait for 23 s
    monkeypatch.setattr("huggingface_hub.utils._http.time", quick)
    hub.publish(REPO, llama)
    hub.refuse = lambda _method, path: status if part in path else None
    hub.reason = "See https://cdn.example/a?signature=secret\nnow"
    said = rf"GET {hub.endpoint}/\S*{part}\S+ gave HTTP {status}: See https://cdn.example/a now"
    with pytest.raises(CkptflowError, match=said):
        run(f"hf://{REPO}@main", out)


def test_a_head_that_cannot_be_listed_yet_is_asked_for_again(hub, llama, out, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    earlier, head = hub.publish(REPO, llama), hub.publish(REPO, llama)
    hub.refuse = lambda _method, path: 404 if path.endswith(f"/tree/{head}") else None
    with pytest.raises(TransientError, match=rf"is at {head}, but does not list that commit.*/tree/{head} gave"):
        run(REPO, out)
    assert run(f"{REPO}@{earlier}", out, dry_run=True).revision == earlier
    refusals = [404]
    hub.refuse = lambda _method, path: refusals.pop() if "/tree/" in path and refusals else None
    assert run(REPO, out).revision == head


@pytest.mark.parametrize("memory", ["128MB", "8MB"])
def test_a_stream_keeps_nothing_and_fetches_only_what_is_kept(hub, tmp_path, out, memory):
    sizes = {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 512}
    hub.publish(REPO, source := make_llama(tmp_path / "source", **sizes))
    options = {"layers": 3, "to": "megatron-ranks", "tp": 2, "validate": "none"}
    result = run(REPO, out, stream=True, memory=memory, **options)
    assert snapshot(out) == snapshot(made(source, tmp_path / "local", **options))
    assert result.bytes_downloaded < result.bytes_to_download * 1.15
    assert not (tmp_path / "cache").exists()
