"""S3 as source, staging and destination, on a real server."""

import contextlib
import json
import os
import threading
from itertools import count

import pytest

from ckptflow import BadInputError, CheckFailedError, Recipe, TransientError
from ckptflow.pipeline.job import Job
from ckptflow.pipeline.run import direct, validation
from ckptflow.storage.uploads import s3_assembly
from support import s3 as s3_support
from support.environment import S3_KEY, S3_SECRET
from support.jobs import After, command, interrupt, limit_free_space, made, run, snapshot
from support.models import assert_same_weights, make_llama

pytestmark = pytest.mark.s3

RANKS = {"to": "megatron-ranks", "tp": 2, "pp": 2, "unit_size": 50_000}


@pytest.fixture
def expected(llama, tmp_path):
    return snapshot(made(llama, tmp_path / "undisturbed", **RANKS))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """46 MB, so that its objects have several parts."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 16_000}
    return make_llama(tmp_path_factory.mktemp("large") / "llama", **sizes)


def interrupted(source, destination, after=170_000, **options):
    with pytest.raises(KeyboardInterrupt):
        run(source, destination, progress=After(after, interrupt), **options)


def deletes_output(request):
    return request.method == "DELETE" and "/out/" in request.path and "uploadId" not in request.path


def staged_objects(s3):
    entries = [json.loads(s3.get(key)) for key in s3.list(".out.ckptflow/manifest/")]
    files = [file for entry in entries for file in entry["files"].values()]
    return [f".out.ckptflow/units/{item['name']}" for file in files for item in file["objects"] if item["size"] > 999]


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-ranks"])
def test_every_format_is_written_and_read_as_on_disk(s3, llama, tmp_path, out, to):
    options = {"to": to, "tp": 1 if to == "hf" else 2}
    result = run(llama, s3.url("models/a b+c/"), **options)
    assert s3.snapshot("models/a b+c") == snapshot(made(llama, tmp_path / "local", **options))
    assert (result.destination, result.bytes_downloaded, s3.leftovers()) == (s3.url("models/a b+c"), 0, [])
    assert snapshot(made(result.destination, out, to="hf", stream=to == "megatron")) == snapshot(llama)


def test_large_files_are_sent_in_parts_and_joined_on_the_server(s3, large, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_assembly, "COPIED_PART", 6 << 20)
    options = {"to": "megatron-ranks", "unit_size": 13_000_000}
    run(large, s3.url("out"), **options)
    assert s3.snapshot("out") == snapshot(made(large, tmp_path / "local", **options))
    parts = [request for request in s3.proxy.requests if "partNumber" in request.path]
    copied = [request for request in parts if "x-amz-copy-source" in request.headers]
    assert len(copied) >= 3
    assert sum(".ckptflow/units/" in request.path for request in parts) >= 6
    assert s3.leftovers() == []


@pytest.mark.parametrize("origin", ["hub", "s3"])
def test_a_streamed_job_uses_no_disk_and_few_requests(s3, hub, large, tmp_path, monkeypatch, origin):
    hub.publish("org/model", large)
    source = s3.publish("source", large) if origin == "s3" else "org/model"
    limit_free_space(monkeypatch, 0)
    with pytest.raises(BadInputError, match=r"too little disk space.*--stream"):
        run(source, s3.url("out"), to="megatron", tp=2)
    (tmp_path / "cache").rename(tmp_path / "headers")
    s3.proxy.reset()
    hub.reads.clear()

    result = run(source, s3.url("out"), to="megatron", tp=2, stream=True, validate="none")
    size = (large / "model.safetensors").stat().st_size
    assert size < result.bytes_downloaded < size * 1.02
    assert len(hub.reads) + sum("/source/" in request.path for request in s3.proxy.requests) < 30
    assert run(source, s3.url("out"), to="megatron", tp=2, stream=True).report.level == "bytes"
    assert not (tmp_path / "cache").exists()
    monkeypatch.undo()
    assert s3.snapshot("out") == snapshot(made(large, tmp_path / "local", to="megatron", tp=2))


def test_only_the_checkpoint_at_the_prefix_is_read_and_replaced(s3, llama, tmp_path, out):
    other = make_llama(tmp_path / "other", seed=1)
    for prefix, folder in [("model", llama), ("model/original", other), ("model-v2", other), ("out-v2", other)]:
        s3.publish(prefix, folder)
    assert snapshot(made(s3.url("model"), out)) == snapshot(llama)
    run(s3.url("model"), s3.url("out"), overwrite=True)
    assert (s3.snapshot("out"), s3.snapshot("out-v2")) == (snapshot(llama), snapshot(other))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("after", [1, 200_000])
def test_a_source_that_changes_fails_the_job(s3, llama, tmp_path, out, stream, after):
    newer = make_llama(tmp_path / "newer", seed=1)
    source, change = s3.publish("source", llama), After(after, lambda: s3.publish("source", newer))
    with pytest.raises(BadInputError, match=r"model.safetensors changed during the job"):
        run(source, out, stream=stream, validate="none", unit_size=50_000, progress=change)
    assert not out.exists()
    assert_same_weights(made(source, out, stream=stream, unit_size=50_000), newer)


def test_a_second_run_reads_no_weights_and_writes_nothing(s3, llama):
    run(llama, s3.url("out"), **RANKS)
    s3.proxy.reset()
    assert run(llama, s3.url("out"), **RANKS).up_to_date
    assert {request.method for request in s3.proxy.requests} == {"GET"}
    assert not any(".pt" in request.path for request in s3.proxy.requests)


def test_a_copy_of_an_output_is_recognised_by_its_hashes(s3, llama, tmp_path):
    assert run(llama, s3.publish("out", made(llama, tmp_path / "local", **RANKS)), **RANKS).up_to_date


@pytest.mark.parametrize("deleted", [False, True])
def test_a_published_file_that_was_changed_needs_overwrite_and_a_missing_one_does_not(s3, llama, expected, deleted):
    run(llama, s3.url("out"), **RANKS)
    key = next(key for key in s3.list() if "mp_rank_01_000" in key)
    s3.delete(key) if deleted else s3.put(key, s3.get(key)[::-1])
    if not deleted:
        with pytest.raises(BadInputError, match="has changed release/mp_rank_01_000"):
            run(llama, s3.url("out"), **RANKS)
    assert run(llama, s3.url("out"), overwrite=not deleted, **RANKS).files_written == 1
    assert (s3.snapshot("out"), s3.leftovers()) == (expected, [])
    assert run(llama, s3.url("out"), **RANKS).up_to_date


def test_an_interrupted_job_continues_within_a_file_and_with_another_budget(s3, large):
    interrupted(large, s3.url("out"), 30_000_000, unit_size=8_000_000)
    assert (s3.list("out/"), s3.open_uploads()) == ([], [])
    result = run(large, s3.url("out"), unit_size=8_000_000, memory="10MB")
    assert 15_000_000 < result.bytes_reused < 31_000_000
    assert (s3.snapshot("out"), s3.leftovers()) == (snapshot(large), [])


@pytest.mark.parametrize("deleted", [False, True])
def test_damage_in_staging_is_written_again(s3, llama, expected, deleted):
    interrupted(llama, s3.url("out"), **RANKS)
    key = staged_objects(s3)[0]
    s3.delete(key) if deleted else s3.put(key, s3.get(key)[::-1])
    run(llama, s3.url("out"), validate="none", **RANKS)
    assert s3.snapshot("out") == expected


def test_staging_of_another_source_is_never_reused(s3, llama, tmp_path):
    interrupted(llama, s3.url("out"), **RANKS)
    make_llama(llama, seed=1)
    assert run(llama, s3.url("out"), validate="none", **RANKS).bytes_reused < 2000
    assert (s3.snapshot("out"), s3.leftovers()) == (snapshot(made(llama, tmp_path / "fresh", **RANKS)), [])


def test_wrong_staged_bytes_are_not_published(s3, llama, monkeypatch):
    def validate(job, work):
        written = next(e.files["model.safetensors"] for e in work.finished.values() if "model.safetensors" in e.files)
        key = f".out.ckptflow/units/{written.objects[0].name}"
        s3.put(key, s3.get(key)[:-4] + b"????")
        written.objects[0].etag = s3.client.head_object(Bucket=s3.name, Key=key)["ETag"]
        return original(job, work)

    original = validation.validate
    monkeypatch.setattr(validation, "validate", validate)
    with pytest.raises(CheckFailedError, match="The output is wrong in"):
        run(llama, s3.url("out"))
    assert s3.list() == []


def test_other_content_needs_overwrite_which_leaves_nothing_stale(s3, llama, expected):
    run(llama, s3.url("out"), max_shard_size="50KB")
    with pytest.raises(BadInputError, match=r"output of another recipe.*--overwrite"):
        run(llama, s3.url("out"), **RANKS)
    run(llama, s3.url("out"), overwrite=True, **RANKS)
    assert (s3.snapshot("out"), s3.leftovers()) == (expected, [])


@pytest.mark.parametrize(
    ("options", "entry"),
    [
        ({"max_shard_size": "200KB"}, "config.json"),
        ({"to": "megatron-ranks", "tp": 2}, "latest_checkpointed_iteration.txt"),
    ],
)
def test_publishing_shows_no_false_model_at_any_step_and_can_be_finished(s3, llama, tmp_path, options, entry):
    """The same config and file names with other weights: the case in which a mixture would load."""
    old = snapshot(made(make_llama(tmp_path / "old", seed=1), tmp_path / "before", **options))
    new = snapshot(made(llama, tmp_path / "after", **options))
    s3.publish("out", tmp_path / "before")
    states, staged, lock = [], [], threading.Lock()

    def look(request):
        if request.method != "GET" and "/out/" in request.path:
            with lock, contextlib.suppress(s3.client.exceptions.NoSuchKey):
                states.append(s3.snapshot("out"))
                if deletes_output(request) and not staged:
                    staged.extend(s3.snapshot(".out.ckptflow").values())
                if request.method == "PUT" and request.path.endswith(f"/out/{entry}"):
                    return 403, "AccessDenied"
        return None

    s3.proxy.fault = look
    with pytest.raises(BadInputError, match="refused access"):
        run(llama, s3.url("out"), overwrite=True, **options)
    assert len(states) > 5
    assert all(state == old or entry not in state for state in states)
    assert all(any(name.endswith((".pt", ".safetensors")) for name in state) for state in states)
    assert {*new.values()} <= {*staged, *old.values()}
    assert all(state.items() <= old.items() or state.items() <= new.items() for state in states)

    s3.proxy.reset()
    with pytest.raises(BadInputError, match="left while it was publishing"):
        run(llama, s3.url("out"), layers=1)
    assert run(llama, s3.url("out"), **options).bytes_written == 0
    assert (s3.snapshot("out"), s3.leftovers()) == (new, [])


@pytest.mark.parametrize("refused", ["completion", "writing", "copying"])
def test_a_store_that_refuses_leaves_the_old_model_whole(s3, llama, large, tmp_path, refused):
    run(llama, s3.url("out"))
    before = s3.snapshot("out", but=None)

    def refuse(request):
        if refused == "writing":
            return (403, "AccessDenied") if request.method in ("PUT", "POST") and "/out/" in request.path else None
        if refused == "copying":
            return (403, "AccessDenied") if "x-amz-copy-source" in request.headers else None
        return (400, "InvalidPart") if request.method == "POST" and "uploadId" in request.path else None

    s3.proxy.fault = refuse
    with pytest.raises(BadInputError, match="S3 refused"):
        run(large, s3.url("out"), overwrite=True, staging=tmp_path / "staging", layers=1, dtype="bf16", validate="none")
    assert (s3.snapshot("out", but=None), s3.leftovers()) == (before, [])


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_model_that_differs_in_one_file_changes_in_one_step(s3, large, tmp_path, monkeypatch, in_parts):
    monkeypatch.setattr(s3_assembly, "COPIED_AT_ONCE", 0 if in_parts else 64 << 20)
    monkeypatch.setattr(s3_assembly, "COPIED_PART", 6 << 20)
    options = {"layers": 1, "dtype": "bf16", "unit_size": 7_000_000, "validate": "none"}
    run(large, s3.url("out"), fill="constant", **options)
    s3.proxy.reset()
    run(large, s3.url("out"), overwrite=True, **options)
    changes = [request for request in s3.proxy.requests if request.method in ("PUT", "DELETE")]
    paths = [(request.method, request.path.partition("/out/")[2]) for request in changes if "?" not in request.path]
    copy = [] if in_parts else [("PUT", "model.safetensors")]
    assert [item for item in paths if item[1]] == [("DELETE", "ckptflow.json"), *copy, ("PUT", "ckptflow.json")]
    assert (s3.snapshot("out"), s3.leftovers()) == (snapshot(made(large, tmp_path / "local", **options)), [])
    assert run(large, s3.url("out"), **options).up_to_date


def test_a_source_that_fails_midway_leaves_no_object_and_no_upload(s3, hub, large):
    hub.publish("org/model", large)
    hub.fault = lambda read, _: 503 if read.start > 25_000_000 else None
    with pytest.raises(TransientError):
        run("org/model", s3.url("out"), stream=True)
    assert any("partNumber" in request.path for request in s3.proxy.requests)
    assert (s3.list("out/"), s3.open_uploads()) == ([], [])


@pytest.mark.parametrize("destination", ["disk", "s3"])
@pytest.mark.parametrize("staging", ["disk", "s3"])
def test_staging_can_be_anywhere(s3, llama, tmp_path, out, expected, destination, staging):
    (shared := tmp_path / "shared").mkdir()
    (shared / "notes.txt").write_text("mine")
    target = out if destination == "disk" else s3.url("out")
    options = RANKS | {"staging": shared if staging == "disk" else s3.url("shared/")}
    interrupted(llama, target, **options)
    assert (len(os.listdir(shared)) == 2, bool(s3.list("shared/"))) == (staging == "disk", staging == "s3")
    assert run(llama, target, **options).bytes_reused > 50_000
    tracker = "latest_checkpointed_iteration.txt"
    (out / tracker).unlink() if destination == "disk" else s3.delete(f"out/{tracker}")
    assert run(llama, target, **options).files_written == 1
    assert (snapshot(out) if destination == "disk" else s3.snapshot("out")) == expected
    assert (os.listdir(shared), s3.leftovers(), list(tmp_path.glob("made/.*"))) == (["notes.txt"], [], [])


@pytest.mark.faults
@pytest.mark.parametrize("fault", ["reset", "lost answer", 500, 503, "short body"])
def test_every_request_is_sent_again_after_a_fault(s3, large, fault):
    source, attempts = s3.publish("source", large), {}

    def fail_first(request):
        is_first = next(attempts.setdefault((request.method, request.path, request.headers["Range"]), count())) == 0
        return fault if (is_first and "Range" not in request.headers) or (is_first and len(attempts) % 2) else None

    s3.proxy.fault = fail_first
    run(source, s3.url("out"), layers=1, dtype="bf16", stream=fault != 500)
    assert s3.proxy.injected[fault] > 20
    assert run(large, s3.url("plain"), layers=1, dtype="bf16", validate="none")
    assert (s3.snapshot("out"), s3.leftovers()) == (s3.snapshot("plain"), [])


def test_a_dry_run_writes_nothing(s3, llama):
    assert run(llama, s3.url("out"), dry_run=True).bytes_to_write
    assert {request.method for request in s3.proxy.requests} == {"GET"}


def test_bad_locations_are_named(s3, llama, out):
    source = s3.publish("models/source", llama)
    for match, arguments, options in [
        ("bucket no-such-bucket does not exist", (llama, "s3://no-such-bucket/out"), {}),
        ("bucket no-such-bucket does not exist", ("s3://no-such-bucket/model", out), {}),
        ("bucket no-such-bucket does not exist", (llama, out), {"staging": "s3://no-such-bucket"}),
        ("typo does not exist", (s3.url("typo"), out), {}),
        ("whole bucket", (llama, s3.url("")), {}),
        ("overlaps the source", (source, s3.url("models")), {"overwrite": True}),
        ("overlaps the source", (source, f"{source}/cut"), {}),
        ("staging .* overlaps the source", (source, out), {"staging": source}),
        ("staging .* overlaps the destination", (llama, out), {"staging": out}),
        ("--public applies only", (llama, s3.url("out")), {"public": True}),
        ("^A location cannot hold user:password@(?!.*secret)", (llama, "s3://user:secret@host/out"), {}),
    ]:
        with pytest.raises(BadInputError, match=match):
            run(*arguments, **options)
    assert (s3.snapshot("models/source"), s3.leftovers(), out.exists()) == (snapshot(llama), [], False)


def test_missing_and_wrong_credentials_are_named(s3, llama, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    if not s3_support.MINIO:  # moto accepts any
        s3.proxy.fault = lambda _request: (403, "SignatureDoesNotMatch")
    with pytest.raises(BadInputError, match="refused the credentials"):
        run(llama, s3.url("out"))
    assert len(s3.proxy.requests) == 1
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(BadInputError, match="No credentials were found"):
        run(llama, s3.url("out"))
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(BadInputError, match="typo"):
        run(llama, s3.url("out"))


@pytest.mark.parametrize("setting", ["profile", "fsspec"])
def test_profiles_and_endpoints_work_as_in_s3fs(s3, llama, tmp_path, setting):
    unset = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    if setting == "profile":
        keys = f"aws_access_key_id = {S3_KEY}\naws_secret_access_key = {S3_SECRET}"
        (tmp_path / "config").write_text(f"[profile lab]\n{keys}\n")
        env |= {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "lab"}
    else:
        env |= {"FSSPEC_S3_KEY": S3_KEY, "FSSPEC_S3_SECRET": S3_SECRET}
        env |= {"FSSPEC_S3_ENDPOINT_URL": s3.client.meta.endpoint_url}
    done = command("convert", llama, s3.url("out"), "--direct", "--json", env=env)
    assert (done.returncode, s3.snapshot("out")) == (0, snapshot(llama)), done.stderr
    assert bool(s3.proxy.requests) == (setting == "profile")
    assert S3_SECRET not in done.stdout + done.stderr + s3.get("out/ckptflow.json").decode()
    assert "Unclosed" not in done.stderr


def test_a_stop_during_the_switch_lets_it_end(s3, llama, tmp_path):
    s3.publish("out", make_llama(tmp_path / "old", seed=1))
    job = Job(Recipe(source=llama, destination=s3.url("out"), overwrite=True), tmp_path / "cache")
    s3.proxy.fault = lambda request: job.stop.set() if deletes_output(request) else None
    direct.run(job)
    assert (job.stop.is_set(), s3.snapshot("out"), s3.leftovers()) == (True, snapshot(llama), [])
