"""A written unit is checked while the next are written, by the worker that wrote it."""

from itertools import chain

import pytest

from ckptflow import CheckFailedError, Recipe
from ckptflow.errors import DamagedDownloadError
from ckptflow.pipeline.job import Job, Progress
from ckptflow.pipeline.manifest import Receipt
from ckptflow.pipeline.plan.planning import plan_job
from ckptflow.pipeline.run import direct, execution, sharing, validation
from ckptflow.pipeline.run.early_check import EarlyCheck
from ckptflow.pipeline.run.output_check import OutputCheck
from ckptflow.pipeline.run.survey import survey
from ckptflow.pipeline.staging import DiskStaging
from ckptflow.tasks.shares import divide
from support.jobs import After, flip_bit, interrupt, run, snapshot
from support.models import make_llama

UNIT = 20_000
PLAIN = {"head_dim": 10, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _one_unit_at_a_time(monkeypatch):
    monkeypatch.setattr(direct, "PARALLEL_UNITS", 1)


class Left(Progress):
    """The share of the check that had no receipt when the validate step began."""

    total = share = None

    def begin(self, phase, total_bytes):
        self.total = total_bytes if phase == "validate" else None

    def advance(self, phase, size):
        if phase == "validate" and self.total and self.share is None:
            self.share = 1 - size / self.total


def after_writing(monkeypatch, action):
    def write(job, work, unit):
        original(job, work, unit)
        action(work, unit)

    original = execution.write
    monkeypatch.setattr(execution, "write", write)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "fp16"},
        {"quantize": "fp8"},
        {"to": "megatron", "tp": 2},
        {"to": "megatron-ranks", "tp": 2, "pp": 2},
        {"to": "meta"},
        {"to": "mindspore"},
    ],
    ids=str,
)
def test_little_is_left_for_the_end_and_the_report_is_the_same(tmp_path, out, options):
    llama = make_llama(tmp_path / "plain", **PLAIN)
    report = run(llama, out, UNIT // 2, left := Left(), **options).report
    assert left.share < 0.4
    assert report.checks == run(llama, tmp_path / "whole", **options).report.checks


def test_the_same_on_s3(s3, llama):
    run(s3.publish("source", llama), s3.url("out"), UNIT, left := Left(), stream=True, to="megatron")
    assert left.share < 0.4


@pytest.mark.parametrize("part", ["tensor", "header"])
@pytest.mark.parametrize("to", ["megatron", "megatron-ranks"])
@pytest.mark.parametrize("number", [2, 5])
def test_a_bit_that_is_wrong_once_written_is_found(llama, out, monkeypatch, to, part, number):
    def spoil(work, unit):
        if unit.number == number:
            headers = [
                item for item in chain(*unit.glue().values()) if isinstance(item.content, bytes) and item.content
            ]
            item = unit.bundles[0][0] if part == "tensor" else headers[0]
            flip_bit(work.staging.files / item.lane.file, item.offset)

    after_writing(monkeypatch, spoil)
    with pytest.raises(CheckFailedError, match="Nothing was published"):
        run(llama, out, UNIT, to=to)


def test_a_unit_that_writes_over_a_checked_one_is_found(llama, out, monkeypatch):
    def stray(work, unit):
        if unit.number == 5:
            work.finished[5].files["model.safetensors"].parts[0].offset -= 1

    after_writing(monkeypatch, stray)
    monkeypatch.setattr(OutputCheck, "_check", lambda self, unit: Receipt(fingerprint=""))
    with pytest.raises(CheckFailedError, match="overlap"):
        run(llama, out, UNIT)


def test_a_damaged_header_is_not_blamed_on_a_download(tmp_path, out, monkeypatch):
    def spoil(work, _unit):
        path = work.staging.files / "model.ckpt"
        if (at := path.read_bytes().find(b"layers.3.feed_forward.w1")) > 0:
            flip_bit(path, at + 23)

    after_writing(monkeypatch, spoil)
    with pytest.raises(CheckFailedError, match="Nothing was published"):
        run(make_llama(tmp_path / "plain", num_hidden_layers=6, **PLAIN), out, UNIT // 2, to="mindspore")


def checked_as_written(job):
    work = survey(job, plan_job(job))
    early = EarlyCheck(job, work, work.units)
    for unit in work.units:
        execution.write(job, work, unit)
    early.finish()
    return work


def test_a_file_that_no_unit_wrote_is_found(llama, tmp_path, out, monkeypatch):
    def forget(work, unit):
        if work.finished[unit.number].files.pop("load_flags.txt", None):
            flip_bit(work.staging.files / "load_flags.txt", 0)

    after_writing(monkeypatch, forget)
    monkeypatch.setattr(DiskStaging, "rewritten", lambda *_: [])
    with Job(Recipe(source=llama, destination=out, workers=2, to="megatron"), tmp_path, None, UNIT) as job:
        work = checked_as_written(job)
        with pytest.raises(CheckFailedError, match=r"load_flags\.txt overlap, or leave a gap"):
            validation.validate(job, work)


@pytest.mark.parametrize("ends", [True, False], ids=["to its end", "and dies"])
def test_a_unit_that_a_lost_worker_writes_again_is_checked_again(llama, tmp_path, out, ends):
    with Job(Recipe(source=llama, destination=out, workers=2), tmp_path, None, UNIT) as job:
        work = checked_as_written(job)
        unit = work.units[2]
        with work.staging.sinks(work.blueprint.plan, unit, UNIT):
            flip_bit(work.staging.files / "model.safetensors", unit.bundles[1][0].offset)
        if ends:
            work.staging.add_entry(work.finished[3].model_copy(update={"stamp": "another"}))
        with pytest.raises(CheckFailedError, match="is wrong in"):
            validation.validate(job, work)


def test_a_retry_keeps_what_was_checked_before_the_writing_ended(llama, out):
    with pytest.raises(KeyboardInterrupt):
        run(llama, out, UNIT // 2, After(150_000, interrupt))
    run(llama, out, UNIT // 2, left := Left())
    assert (left.share < 0.4, snapshot(out)) == (True, snapshot(llama))


def test_no_receipt_rests_on_a_download_that_fails_its_checksum(hub, llama, out, monkeypatch):
    hub.publish("org/model", llama)
    monkeypatch.setattr("ckptflow.storage.cache.remote.matches_checksum", lambda file, *_: file.size < 100_000)
    monkeypatch.setattr("ckptflow.pipeline.staging.Staging.add_receipt", lambda *_: pytest.fail("It passed."))
    with pytest.raises(DamagedDownloadError):
        run("org/model", out, 100_000)


def test_each_worker_downloads_its_share_once_and_checks_it(s3, tmp_path, out):
    source = make_llama(tmp_path / "wide", intermediate_size=256, num_hidden_layers=8)
    recipe = Recipe(source=s3.publish("source", source), destination=out, workers=2, to="megatron")
    own, other = (Job(recipe, tmp_path / name, Left(), 50_000) for name in ("own", "other"))
    with own, other:
        work = survey(own, plan_job(own))
        joined = sharing.join(other, sharing.ticket_for(own, work))
        for job, seen, share in zip((own, other), (work, joined), divide(work.waves()[0], 2), strict=True):
            early = EarlyCheck(job, seen, share)
            for unit in share:
                execution.write(job, seen, unit)
            early.finish()
        sharing.collect(own, work)
        for unit in work.pending():
            execution.write(own, work, unit)
        execution.upload(own, work, validation.validate(own, work))
    size = (source / "model.safetensors").stat().st_size
    assert own.progress.share < 0.1
    assert max(own.bytes_downloaded, other.bytes_downloaded) < 0.65 * size
