"""The bytes check goes in units, which a retry does not repeat and which other workers can take."""

from collections import Counter

import pytest
import torch

from ckptflow import BadInputError, CheckFailedError, Recipe
from ckptflow.pipeline.job import Job, Progress, find_cache_dir
from ckptflow.pipeline.plan.planning import plan_job
from ckptflow.pipeline.run import execution, sharing, validation
from ckptflow.pipeline.run.early_check import EarlyCheck
from ckptflow.pipeline.run.output_check import OutputCheck
from ckptflow.pipeline.run.survey import survey
from support.jobs import flip_bit, made, run, snapshot
from support.models import edit_weights, make_llama

UNIT = 20_000


@pytest.fixture(autouse=True)
def _all_is_left_for_the_end(monkeypatch):
    monkeypatch.setattr(EarlyCheck, "catch_up", lambda self: None)


@pytest.fixture
def checked(monkeypatch):
    """The numbers of the units that were really checked."""

    def check(self, unit):
        receipt = original(self, unit)
        numbers.append(unit.number)
        return receipt

    numbers, original = [], OutputCheck._check
    monkeypatch.setattr(OutputCheck, "_check", check)
    return numbers


class DiesValidating(Progress):
    def __init__(self, share):
        self.share = share

    def begin(self, phase, total_bytes):
        self.left = total_bytes * self.share if phase == "validate" else None

    def advance(self, phase, size):
        if phase == "validate" and self.left is not None:
            self.left -= size
            if self.left < 0:
                raise KeyboardInterrupt


class ForgetsRequests(Progress):
    """Those before the check."""

    def __init__(self, s3):
        self.s3 = s3

    def begin(self, phase, total_bytes):
        if phase == "validate":
            self.s3.proxy.reset()


def die_validating(source, destination, share=0.9, **options):
    with pytest.raises(KeyboardInterrupt):
        run(source, destination, UNIT, DiesValidating(share), **options)


def source_bytes(s3):
    spans = filter(None, (each.headers["Range"] for each in s3.proxy.requests if "/source/model" in each.path))
    return sum(int(last) + 1 - int(first) for first, last in (span[6:].split("-") for span in spans))


def test_a_retry_checks_only_what_has_no_receipt(llama, tmp_path, out, checked):
    die_validating(llama, out, to="megatron", tp=2)
    before = len(checked)
    report = run(llama, out, UNIT, to="megatron", tp=2).report
    assert 0 < len(checked) - before < before / 2
    assert checked == list(range(1, len(checked) + 1))
    assert report.checks == run(llama, tmp_path / "whole", to="megatron", tp=2).report.checks


def test_a_retry_on_s3_reads_little_again(s3, tmp_path):
    source = make_llama(tmp_path / "wide", intermediate_size=1024, num_hidden_layers=8)
    location, options = s3.publish("source", source), {"stream": True}
    with pytest.raises(KeyboardInterrupt):
        run(location, s3.url("out"), 200_000, DiesValidating(0.9), **options)
    s3.proxy.reset()
    size = run(location, s3.url("out"), 200_000, **options).files["model.safetensors"]
    assert 0 < source_bytes(s3) < 0.2 * size
    assert (s3.snapshot("out"), s3.leftovers()) == (snapshot(source), [])


@pytest.mark.parametrize("to", ["megatron", "megatron-ranks"])
def test_checking_an_output_on_s3_takes_no_request_for_each_tensor(s3, tmp_path, to):
    source = make_llama(tmp_path / "deep", num_hidden_layers=24)
    run(source, s3.url("out"), progress=ForgetsRequests(s3), to=to, tp=2)
    assert 0 < sum("Range" in request.headers for request in s3.proxy.requests) < 24


def test_a_unit_that_is_written_again_is_checked_again(llama, out, checked):
    die_validating(llama, out)
    (staged,) = out.parent.glob(".*/files/model.safetensors")
    flip_bit(staged, 9000)
    before = len(checked)
    assert snapshot(made(llama, out, unit_size=UNIT)) == snapshot(llama)
    assert 0 < len(set(checked[:before]) & set(checked[before:])) < before / 2


def test_a_receipt_that_cannot_be_read_is_no_receipt(llama, out, checked):
    die_validating(llama, out)
    next(out.parent.glob(".*/receipts/*.json")).write_text("{")
    run(llama, out, UNIT)
    assert Counter(Counter(checked).values())[2] == 1


def test_what_a_check_found_outlives_its_attempt(llama, out, checked):
    edit_weights(llama, {"model.layers.0.mlp.up_proj.weight": torch.full((56, 40), torch.nan)})
    die_validating(llama, out)
    with pytest.raises(BadInputError, match=r"NaN or infinity in model\.layers\.0\.mlp\.up_proj"):
        run(llama, out, UNIT)
    assert len(checked) == len(set(checked))


def test_the_errors_of_a_quantised_output_add_up_over_attempts(llama, tmp_path, out):
    die_validating(llama, out, 0.4, quantize="fp8")
    resumed, whole = run(llama, out, UNIT, quantize="fp8"), run(llama, tmp_path / "whole", quantize="fp8")
    assert resumed.report.checks == whole.report.checks


def job_for(source, destination, cache, **options):
    return Job(Recipe(source=source, destination=destination, workers=2, **options), cache, unit_size=UNIT)


def written(job):
    work = survey(job, plan_job(job))
    for unit in work.units:
        execution.write(job, work, unit)
    return work


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_another_worker_checks_units_through_the_staging(s3, llama, out, checked, place):
    destination, options = out if place == "disk" else s3.url("out"), {"to": "megatron-ranks", "tp": 2}
    with job_for(llama, destination, find_cache_dir(), **options) as job:
        work = written(job)
        with job_for(llama, destination, find_cache_dir(), **options) as helper:
            validation.check_share(helper, sharing.join(helper, sharing.ticket_for(job, work)), {2, 3})
        assert checked == [2, 3]
        execution.upload(job, work, validation.validate(job, work))
    assert sorted(checked) == list(range(1, max(checked) + 1))


def test_another_worker_finds_damage_in_its_share(llama, out):
    with job_for(llama, out, find_cache_dir()) as job:
        work = written(job)
        flip_bit(work.staging.files / "model.safetensors", 100_000)
        with job_for(llama, out, find_cache_dir()) as helper, pytest.raises(CheckFailedError, match="is wrong in"):
            validation.check_share(helper, sharing.join(helper, sharing.ticket_for(job, work)), range(99))
        with pytest.raises(CheckFailedError, match="is wrong in"):
            validation.validate(job, work)


def test_the_jobs_own_worker_downloads_no_more_than_its_share(hub, tmp_path, out):
    hub.publish("org/model", source := make_llama(tmp_path / "shards", max_shard_size="40KB"))
    with job_for("org/model", out, tmp_path / "own") as job, job_for("org/model", out, tmp_path / "other") as helper:
        work = survey(job, plan_job(job))
        share = sharing.join(helper, sharing.ticket_for(job, work))
        for unit in share.units:
            execution.write(helper, share, unit)
        validation.check_share(helper, share, range(99))
        sharing.collect(job, work)
        before = job.bytes_downloaded
        report = validation.validate(job, work)
    assert job.bytes_downloaded - before < sum(path.stat().st_size for path in source.glob("*.safetensors")) / 10
    assert not any("checksum" in line for line in report.not_checked)
