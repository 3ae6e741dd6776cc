"""Writing to the Hub, with the real client and a stand-in server."""

import hashlib
import json

import pytest
import yaml
from huggingface_hub import constants

from ckptflow import BadInputError
from ckptflow.storage import retries
from ckptflow.storage.uploads import hub_upload
from support.environment import TOKEN
from support.jobs import After, interrupt, made, run, snapshot
from support.models import make_llama

REPO = "org/converted"
TARGET = f"hf://{REPO}"
ADDED = ("README.md", "ckptflow.json", ".gitattributes")
CARD = "---\r\nlicense: other\r\nlicense_name: é-1\r\nmodel-index: []\r\n---\r\nA fine model.\r\n"


def uploaded(hub, branch="main"):
    return without_added(hub.files(REPO, branch))


def without_added(files):
    return {name: content for name, content in files.items() if name not in ADDED}


def test_a_new_repository_is_private_and_gets_everything_in_one_commit(hub, llama, tmp_path, out):
    result = run(llama, TARGET, max_shard_size="150KB")
    assert uploaded(hub) == without_added(snapshot(made(llama, tmp_path / "local", max_shard_size="150KB")))
    assert (result.destination, hub.private, len(hub.history[REPO])) == (TARGET, {REPO}, 2)
    assert not any(TOKEN.encode() in content for content in hub.files(REPO).values())
    assert list((tmp_path / "cache" / "staging").iterdir()) == []
    assert without_added(snapshot(made(TARGET, out))) == without_added(snapshot(llama))


def test_public_applies_to_a_new_repository_only(hub, llama):
    assert run(llama, TARGET, public=True).report.warnings == []
    assert hub.private == set()
    assert "exists and is public" in run(llama, TARGET, layers=1, overwrite=True).report.warnings[0]


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_the_card_says_what_was_made_from_what_under_which_licence(hub, llama, to):
    (llama / "README.md").write_bytes(CARD.encode("utf-8-sig"))
    commit = hub.publish("org/model", llama)
    run("org/model", TARGET, to=to, layers=2, dtype="bf16")
    _, header, text = hub.files(REPO)["README.md"].decode().split("---\n", 2)
    expected = {"license": "other", "license_name": "é-1", "base_model": "org/model", "tags": ["ckptflow"]}
    assert yaml.safe_load(header) == expected | ({"library_name": "transformers"} if to == "hf" else {})
    assert all(fact in text for fact in (commit, f"`{to}`", "--layers 2", "from 4 layers", "cast from", "A fine model"))
    assert hub.files(REPO)["LICENSE"] == (llama / "LICENSE").read_bytes()


MERGES = "a0: &a0 {k: v}\n" + "\n".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(40))


@pytest.mark.parametrize("front", ["gated: !!bool perhaps", MERGES], ids=["bad tag", "merges that multiply"])
def test_front_matter_that_cannot_be_read_stays_in_the_text(hub, llama, front):
    (llama / "README.md").write_text(f"---\n{front}\n---\nA fine model.")
    run(llama, TARGET)
    assert front in hub.files(REPO)["README.md"].decode()


def test_a_second_run_commits_nothing_and_keeps_an_edited_card(hub, llama):
    run(llama, TARGET, validate="none")
    hub.commit(REPO, hub.files(REPO) | {"README.md": b"Edited."})
    assert run(llama, TARGET, validate="none", memory="1MB").up_to_date
    assert (len(hub.history[REPO]), [read for read in hub.reads if "safetensors" in read.path]) == (3, [])
    assert run(llama, TARGET).bytes_written == 0
    assert json.loads(hub.files(REPO)["ckptflow.json"])["report"]["level"] == "bytes"
    assert hub.files(REPO)["README.md"] == b"Edited."


def test_a_changed_file_is_replaced_only_with_overwrite(hub, llama):
    run(llama, TARGET)
    before = uploaded(hub)
    hub.commit(REPO, hub.files(REPO) | {"model.safetensors": before["model.safetensors"][::-1], "plot.png": b"."})
    with pytest.raises(BadInputError, match=r"has changed model\.safetensors"):
        run(llama, TARGET)
    assert run(llama, TARGET, overwrite=True).files_written == 1
    assert (uploaded(hub), len(hub.uploads)) == (before | {"plot.png": b"."}, 1)


def test_a_branch_is_made_without_the_default_branch_s_model(hub, llama):
    run(llama, TARGET)
    before, seen = hub.files(REPO), []
    run(llama, f"{TARGET}@small/v1", layers=1, progress=After(1, lambda: seen.append(uploaded(hub, "small/v1"))))
    assert (seen, hub.files(REPO)) == ([{}], before)
    assert json.loads(uploaded(hub, "small/v1")["config.json"])["num_hidden_layers"] == 1


def test_overwrite_removes_what_would_be_loaded_and_keeps_the_rest(hub, llama, tmp_path):
    old = make_llama(tmp_path / "old", seed=1, max_shard_size="100KB")
    for name in ("added_tokens.json", "pytorch_model.bin", "paper.pdf"):
        (old / name).write_text("{}")
    hub.publish(REPO, old)
    with pytest.raises(BadInputError, match=r"already holds .*--overwrite"):
        run(llama, TARGET)
    run(llama, TARGET, overwrite=True)
    assert uploaded(hub) == without_added(snapshot(llama)) | {"paper.pdf": b"{}"}
    assert len(hub.history[REPO]) == 2


def test_an_interrupted_upload_shows_nothing_and_sends_no_file_twice(hub, llama):
    hub.refuse = lambda _method, path: 400 if "/commit/" in path else None
    with pytest.raises(BadInputError, match="HTTP 400"):
        run(llama, TARGET, max_shard_size="150KB")
    assert uploaded(hub) == {}
    hub.refuse = lambda *_: None
    assert run(llama, TARGET, max_shard_size="150KB").bytes_written == 0
    shards = [content for name, content in uploaded(hub).items() if name.endswith(".safetensors")]
    assert sorted(hub.uploads) == sorted(hashlib.sha256(content).hexdigest() for content in shards)


@pytest.mark.s3
def test_staging_on_s3_needs_no_disk(hub, s3, llama, tmp_path):
    source, options = s3.publish("source", llama), {"stream": True, "staging": s3.url("work"), "unit_size": 50_000}
    with pytest.raises(KeyboardInterrupt):
        run(source, TARGET, progress=After(170_000, interrupt), **options)
    assert run(source, TARGET, **options).bytes_reused > 0
    assert uploaded(hub) == without_added(snapshot(llama))
    assert (s3.leftovers(), (tmp_path / "cache").exists()) == ([], False)


@pytest.mark.parametrize("exists", [False, True])
def test_a_missing_or_read_only_token_is_found_before_any_weight_moves(hub, llama, monkeypatch, exists):
    hub.publish("org/model", llama)
    if exists:
        hub.commit(REPO, {})
    hub.may_write = False
    with pytest.raises(BadInputError, match="may not write to org/converted"):
        run("org/model", TARGET)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(BadInputError, match="needs a token with write access"):
        run("org/model", TARGET, dry_run=True)
    assert hub.bytes_served(".safetensors") < 10_000


def test_a_dry_run_creates_nothing(hub, llama):
    assert "README.md" in run(llama, TARGET, dry_run=True).files
    assert hub.history == {}


def test_a_commit_by_someone_else_during_the_job_is_not_overwritten(hub, llama):
    with pytest.raises(BadInputError, match="Something else wrote"):
        run(llama, TARGET, progress=After(1, lambda: hub.commit(REPO, {"model.safetensors": b"theirs"})))
    assert uploaded(hub) == {"model.safetensors": b"theirs"}


def test_a_file_that_the_repository_ignores_is_not_left_out_in_silence(hub, llama):
    hub.ignored = {"model.safetensors"}
    with pytest.raises(BadInputError, match=r"excludes model\.safetensors"):
        run(llama, TARGET)
    assert uploaded(hub) == {}


def test_the_source_is_not_a_destination_but_another_branch_is(hub, llama):
    commit = hub.publish(REPO, llama)
    for target, match in [(f"{TARGET}@main", "is the source"), (f"{TARGET}@{commit}", "names a commit")]:
        with pytest.raises(BadInputError, match=match):
            run(REPO, target, layers=1, overwrite=True)
    run(REPO, f"{TARGET}@cut", layers=1, overwrite=True)
    assert hub.branches[REPO, "main"] == commit


def test_a_source_that_is_pinned_to_the_head_is_not_a_destination(hub, llama):
    with pytest.raises(BadInputError, match="is the source"):
        run(f"{TARGET}@{hub.publish(REPO, llama)}", TARGET, layers=1, overwrite=True)


def test_a_branch_of_a_repository_with_one_commit_starts_empty_and_resumes(hub, llama):
    hub.publish(REPO, llama)
    with pytest.raises(KeyboardInterrupt):
        run(llama, f"{TARGET}@cut", layers=1, progress=After(1, interrupt))
    assert uploaded(hub, "cut") == {}
    assert run(llama, f"{TARGET}@cut", layers=1).layers == 1


def test_a_card_that_the_hub_refuses_is_found_before_converting(hub, llama):
    hub.refuse = lambda _method, path: 400 if path.endswith("validate-yaml") else None
    with pytest.raises(BadInputError, match="Correct the top of the source's README"):
        run(llama, TARGET)
    assert hub.history == {}


def test_a_card_keeps_norwegian(hub, llama):
    (llama / "README.md").write_text("---\nlanguage: no\ndatasets: [on, 1.10, 2024-01-02]\nlicense:\n---\n")
    run(llama, TARGET)
    header = yaml.safe_load(hub.files(REPO)["README.md"].decode().split("---\n")[1])
    assert [header[name] for name in ("language", "datasets", "license")] == ["no", ["on", "1.10", "2024-01-02"], None]


@pytest.mark.parametrize(("part", "status", "times"), [("/commit/", 409, 9), ("/lfs/", 403, 2)])
def test_a_commit_under_way_and_a_cdn_s_403_are_waited_out(hub, llama, monkeypatch, part, status, times):
    monkeypatch.setattr(retries, "LONGEST_GUESSED_WAIT", 0.001)
    refusals = [status] * times
    hub.refuse = lambda _method, path: refusals.pop() if refusals and part in path and "batch" not in path else None
    run(llama, TARGET)
    assert (refusals, uploaded(hub), len(hub.history[REPO])) == ([], without_added(snapshot(llama)), 2)


@pytest.mark.parametrize("part", ["/batch", "/commit/"])
def test_a_full_quota_is_not_taken_for_a_bad_token(hub, llama, part):
    hub.refuse = lambda _method, path: 403 if part in path else None
    hub.reason = "Private repository storage limit reached"
    with pytest.raises(BadInputError, match=r"^The Hub has no room.*storage limit reached"):
        run(llama, TARGET)


def test_a_file_that_is_too_large_for_the_hub_is_refused_when_planning(hub, llama, monkeypatch):
    monkeypatch.setattr(hub_upload, "LARGEST_WITHOUT_XET", 200_000)
    for dry_run in (True, False):
        with pytest.raises(BadInputError, match=r"above 200.0 kB without Xet.*model.safetensors.*HF_HUB_DISABLE_XET"):
            run(llama, TARGET, dry_run=dry_run)
    assert hub.history == {}
    assert run(llama, TARGET, max_shard_size="150KB", dry_run=True).files
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    assert run(llama, TARGET, dry_run=True).files


def test_a_sha256_repository_is_written_and_read(hub, llama, out):
    hub.algorithm = "sha256"
    hub.publish("org/model", llama)
    run("org/model", TARGET)
    assert run("org/model", TARGET).up_to_date
    commit = hub.branches[REPO, "main"]
    assert len(commit) == 64
    assert run(f"{TARGET}@{commit}/config.json", out).revision == commit
    assert without_added(snapshot(out)) == without_added(snapshot(llama))
    with pytest.raises(BadInputError, match="names a commit"):
        run(llama, f"{TARGET}@{commit}")
