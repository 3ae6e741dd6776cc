"""One writer per destination on S3, and workers that outlive the job that they helped."""

import json
import os
import subprocess
import sys
import threading

import pytest

from ckptflow import BadInputError, Recipe
from ckptflow.pipeline.job import Job, find_cache_dir
from ckptflow.pipeline.plan import planning
from ckptflow.pipeline.run import execution, sharing, validation
from ckptflow.pipeline.run.survey import survey
from ckptflow.storage.s3 import lease
from support.jobs import After, made, run, snapshot
from support.models import make_llama

pytestmark = pytest.mark.s3

LOCK = ".out.ckptflow/lock"


def foreign_lock(seconds, count=0):
    holder = {"host": "elsewhere", "machine": "other", "process": 7, "started": "1", "token": "theirs"}
    return json.dumps(holder | {"seconds": seconds, "count": count}).encode()


def job_for(source, destination, **options):
    return Job(Recipe(source=source, destination=destination, **options), find_cache_dir(), unit_size=60_000)


def test_a_second_job_is_told_who_holds_the_destination(s3, llama):
    def compete():
        with pytest.raises(BadInputError, match=rf"Another job \(process {os.getpid()} on .*\) is writing s3://"):
            run(llama, s3.url("out"), layers=1, overwrite=True)
        competed.append(True)

    competed = []
    run(llama, s3.url("out"), progress=After(1, compete))
    assert (competed, s3.snapshot("out")) == ([True], snapshot(llama))


def test_a_killed_job_s_lock_is_free_at_once_on_the_same_host(s3, llama):
    script = (
        "import os, sys; from ckptflow.storage.s3 import lease; from support.jobs import After, run;"
        "lease.LEASE_SECONDS = 3600;"
        "run(*sys.argv[1:], unit_size=50_000, progress=After(170_000, lambda: os.kill(os.getpid(), 9)))"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script, llama, s3.url("out")], env=env).returncode == -9
    assert (LOCK in s3.list(), s3.list("out/")) == (True, [])
    assert run(llama, s3.url("out"), unit_size=50_000).bytes_reused > 0
    assert (s3.snapshot("out"), s3.leftovers()) == (snapshot(llama), [])


def test_a_lock_from_another_host_is_taken_once_its_lease_has_run_out(s3, llama):
    s3.put(LOCK, foreign_lock(seconds=1))
    run(llama, s3.url("out"))
    assert (s3.snapshot("out"), s3.leftovers()) == (snapshot(llama), [])


def test_a_lock_that_another_host_renews_is_respected(s3, llama):
    s3.put(LOCK, foreign_lock(600))
    s3.proxy.fault = lambda _request: s3.put(LOCK, foreign_lock(600, len(s3.proxy.requests)))
    with pytest.raises(BadInputError, match=r"Another job \(process 7 on elsewhere\)"):
        run(llama, s3.url("out"))
    assert s3.list() == [LOCK]


def test_a_running_job_renews_its_lease(s3, llama, monkeypatch):
    monkeypatch.setattr(lease, "RENEWALS_PER_LEASE", 1000)
    renewed = threading.Event()
    s3.proxy.fault = lambda request: (
        renewed.set() if request.path.endswith(LOCK) and request.headers["If-Match"] else None
    )
    seen = []
    run(llama, s3.url("out"), progress=After(1, lambda: seen.append(renewed.wait(60))))
    assert (seen, s3.leftovers()) == ([True], [])


def test_a_job_that_lost_its_lease_publishes_and_removes_nothing(s3, llama):
    with pytest.raises(BadInputError, match="has taken over"):
        run(llama, s3.url("out"), progress=After(1, lambda: s3.put(LOCK, foreign_lock(600))))
    assert (s3.list("out/"), s3.get(LOCK)) == ([], foreign_lock(600))


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_another_worker_writes_units_through_the_staging(s3, llama, tmp_path, out, place):
    destination, options = out if place == "disk" else s3.url("out"), {"to": "megatron", "tp": 2}
    with job_for(llama, destination, **options) as job:
        work = survey(job, planning.plan_job(job))
        ticket = sharing.ticket_for(job, work)
        with job_for(llama, destination, **options) as helper:
            share = sharing.join(helper, ticket)
            for unit in share.waves()[0][::2]:
                execution.write(helper, share, unit)
        sharing.collect(job, work)
        assert len(work.finished) == len(share.written) > 1
        for unit in work.pending():
            execution.write(job, work, unit)
        execution.upload(job, work, validation.validate(job, work))
    assert (snapshot(out) if place == "disk" else s3.snapshot("out")) == snapshot(
        made(llama, tmp_path / "one", **options)
    )
    with pytest.raises(BadInputError, match="cannot reach it, or the job has ended"):
        sharing.join(job_for(llama, destination, **options), ticket)


def test_a_worker_of_a_dead_job_cannot_write_into_the_next_one(llama, tmp_path, out):
    with job_for(llama, out) as dead:
        helper = job_for(llama, out)
        share = sharing.join(helper, sharing.ticket_for(dead, survey(dead, planning.plan_job(dead))))

    def write_late():
        with pytest.raises(BadInputError, match="not this job's"):
            execution.write(helper, share, share.units[0])

    newer = make_llama(tmp_path / "newer", seed=1)
    assert snapshot(
        made(newer, out, unit_size=60_000, validate="none", progress=After(200_000, write_late))
    ) == snapshot(newer)
