"""Real processes that are killed, starved and refused. `make faults` runs these and prints the counts.

FAULT_KILLS sets the number of SIGKILLs, and FAULT_SEED their moments and the failing requests.
"""

import json
import os
import random
import shutil
import subprocess
import time
from collections import Counter
from itertools import cycle, islice, product

import pytest

from ckptflow import CkptflowError
from ckptflow.pipeline.plan.source import open_source
from ckptflow.storage import Storage
from support import demo, environment
from support import s3 as s3_support
from support.hub import StandInHub
from support.jobs import COMMAND, command, made, snapshot
from support.models import assert_same_weights, make_llama
from support.proxy import FAULTS, Proxy

pytestmark = pytest.mark.faults

KILLS = int(os.environ.get("FAULT_KILLS", 100))
SEED = int(os.environ.get("FAULT_SEED", 0))
SIZES = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 8000}
TARGETS = [{"max_shard_size": "10MB"}, {"to": "megatron"}, {"to": "megatron-ranks", "tp": 2}]
SMALL_UNITS = {"CKPTFLOW_UNIT_SIZE": "6MB"}


def flags(options):
    return [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", str(value))]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models that differ only in their weights, so that a mixture of them would load, and their outputs."""
    folder = tmp_path_factory.mktemp("models")
    sources = {age: make_llama(folder / age, seed=seed, **SIZES) for seed, age in enumerate(("old", "new"))}
    outputs = {
        (age, number): made(sources[age], folder / f"{age}-{number}", **options)
        for age, (number, options) in product(sources, enumerate(TARGETS))
    }
    return sources["new"], outputs


class OnDisk:
    def __init__(self, folder):
        self.path, self.staging = folder / "out", folder / ".out.ckptflow"
        self.location = str(self.path)

    def start_with(self, old):
        shutil.rmtree(self.path, ignore_errors=True)
        if old:
            shutil.copytree(old, self.path)

    def content(self):
        return snapshot(self.path)

    def has_leftovers(self):
        return self.staging.exists()

    def entries(self):
        return [json.loads(path.read_bytes()) for path in self.staging.glob("manifest/*.json")]


class OnS3:
    def __init__(self, bucket):
        self.bucket, self.location = bucket, bucket.url("out")

    def start_with(self, old):
        self.bucket.empty()
        if old:
            self.bucket.publish("out", old)

    def content(self):
        return self.bucket.snapshot("out")

    def has_leftovers(self):
        return bool(self.bucket.leftovers())

    def entries(self):
        return [json.loads(self.bucket.get(key)) for key in self.bucket.list(".out.ckptflow/manifest/")]


def loads(location, tmp_path):
    """Our readers are the most lenient loaders: they also take an iteration's folder with no tracker."""
    try:
        return not open_source(Storage(tmp_path, stream=1 << 20), location, None).checkpoint.obstacle
    except CkptflowError:
        return False


def run_until(arguments, place, seconds):
    """Kill the job that long after it has begun to stage. Returns how long it ran from then, or None if killed."""
    job = subprocess.Popen([*COMMAND, *arguments], env=os.environ | SMALL_UNITS, stdout=subprocess.DEVNULL)
    is_on_s3 = isinstance(place, OnS3)
    seen = len(place.bucket.proxy.requests) if is_on_s3 else 0
    while job.poll() is None and not (len(place.bucket.proxy.requests) > seen if is_on_s3 else place.has_leftovers()):
        time.sleep(0.001)
    started = time.monotonic()
    while job.poll() is None and time.monotonic() < started + seconds:
        time.sleep(0.001)
    job.kill()
    assert job.wait() in (0, -9)
    while is_on_s3 and place.bucket.proxy.under_way:  # the server still carries out what it has received
        time.sleep(0.01)
    return None if job.returncode else time.monotonic() - started


def test_killed_jobs_are_never_half_done_and_continue(models, s3, tmp_path, show):
    source, outputs = models
    chance, counts, durations = random.Random(SEED), Counter(), {}
    cases = cycle(product([OnDisk(tmp_path / "disk"), OnS3(s3)], [False, True]))
    for place, overwrite in islice(cases, KILLS):
        number = chance.randrange(len(TARGETS))
        old, new = (snapshot(outputs[age, number]) for age in ("old", "new"))
        arguments = ["convert", str(source), place.location, "--direct", *flags(TARGETS[number])]
        arguments += ["--overwrite"] * overwrite
        # The first run of a kind is undisturbed, and gives the span from which moments are drawn.
        while True:
            place.start_with(outputs["old", number] if overwrite else None)
            span = durations.get((place, number))
            took = run_until(arguments, place, chance.uniform(0, span) if span else 600)
            if took is None:
                break
            assert place.content() == new
            durations[place, number] = took

        left = place.content()
        if left in (new, old if overwrite else {}):
            counts["kills that left the " + ("new content" if left == new else "old content, or none")] += 1
        else:
            assert isinstance(place, OnS3)
            assert left.items() <= old.items() or left.items() <= new.items()
            assert not loads(place.location, tmp_path)
            counts["kills during S3's switch, which left nothing that loads"] += 1
        parts = [part for entry in place.entries() for file in entry["files"].values() for part in file["parts"]]
        counts["finished units found after a kill"] += len(place.entries())

        memory = chance.choice(["1MB", "20MB", "128MB"])
        rerun = command(*arguments, "--json", "--memory", memory, env=os.environ | SMALL_UNITS)
        assert rerun.returncode == 0, rerun.stderr
        assert (place.content() == new, place.has_leftovers()) == (True, False)
        result = json.loads(rerun.stdout)
        assert result["bytes_written"] <= sum(result["files"].values()) - sum(part["size"] for part in parts)
        counts[f"kills on {'S3' if isinstance(place, OnS3) else 'disk'}{' with --overwrite' * overwrite}"] += 1
        counts["reruns that gave the right files and wrote no finished unit again"] += 1
    assert counts["finished units found after a kill"]
    show(f"{KILLS} SIGKILLs", dict(sorted(counts.items())))


def test_jobs_finish_when_one_request_in_five_fails(models, s3, tmp_path, show):
    source, outputs = models
    hub = StandInHub()
    fronts = [Proxy(int(address.rpartition(":")[2])) for address in (hub.endpoint, hub.cdn)]
    hub.endpoint, hub.cdn = (front.endpoint for front in fronts)
    hub.lfs_part = 2_000_000
    hub.publish("org/model", source)
    for number, proxy in enumerate([*fronts, s3.proxy]):
        proxy.fail_at_random(0.2, SEED + number)
    env = os.environ | SMALL_UNITS | {"HF_ENDPOINT": hub.endpoint, "CKPTFLOW_TIMEOUT": "2"}
    try:
        for arguments in [
            ("org/model", s3.url("streamed"), "--stream", *flags(TARGETS[2])),
            (s3.url("streamed"), tmp_path / "back", "--to", "hf"),
            ("org/model", "hf://org/copy", "--layers", "1", "--dtype", "bf16"),
        ]:
            done = command("convert", *arguments, "--direct", env=env)
            assert (done.returncode, "secret" in done.stderr) == (0, False), done.stderr
    finally:
        for server in (hub, *fronts):
            server.close()
    assert (s3.snapshot("streamed") == snapshot(outputs["new", 2]), s3.leftovers()) == (True, [])
    assert_same_weights(tmp_path / "back", source)
    expected = snapshot(made(source, tmp_path / "cut", layers=1, dtype="bf16"))
    assert (
        hub.files("org/copy")["model.safetensors"] == expected["model.safetensors"],
        len(hub.history["org/copy"]),
    ) == (True, 2)
    injected = sum((proxy.injected for proxy in [*fronts, s3.proxy]), Counter())
    assert all(injected[fault] for fault in FAULTS)
    counts = {"requests": injected.total(), **{f"failed: {fault}": injected[fault] for fault in FAULTS}}
    show("One request in five failing", counts | {"jobs that gave the right bytes": 3})


def refused(match, *arguments, **options):
    done = command("convert", *arguments, "--direct", "--overwrite", **options)
    assert (done.returncode, match in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    return {done.stderr.strip().splitlines()[-1]: 1}


def test_the_old_content_survives_refusals(models, s3, show):
    source, outputs = models
    s3.publish("out", outputs["old", 0])
    wrong_key = {"env": os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}}
    s3.proxy.fault = lambda _request: None if s3_support.MINIO else (403, "SignatureDoesNotMatch")  # moto takes any
    errors = refused("refused the credentials", source, s3.url("out"), **wrong_key)
    s3.proxy.fault = lambda request: (403, "ExpiredToken") if "x-amz-copy-source" in request.headers else None
    errors |= refused("refused the credentials", source, s3.url("out"))
    s3.proxy.fault = lambda request: (507, "XMinioStorageFull") if request.size > 10**6 else None
    errors |= refused("is full", source, s3.url("out"), "--dtype", "bf16")
    s3.proxy.reset()
    errors |= refused("bucket no-such-bucket does not exist", source, "s3://no-such-bucket/out")
    errors |= refused("bucket no-such-bucket does not exist", source, s3.url("out"), "--staging", "s3://no-such-bucket")
    assert s3.snapshot("out") == snapshot(outputs["old", 0])
    show("Refusals that the old content survived", errors)


def test_the_old_content_survives_a_disk_that_fills_up(models, hub, tmp_path, show):
    source, outputs = models
    size = sum(map(len, snapshot(source).values()))
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size * 7 // 2}", "tmpfs", disk]).returncode:
        pytest.skip("only root can mount a small file system")

    def fill_up(read, _body):
        if read.start > size // 2 and not (disk / "ballast").exists():
            with (disk / "ballast").open("wb", buffering=0) as ballast:
                ballast.write(bytes(shutil.disk_usage(disk).free))

    try:
        shutil.copytree(outputs["old", 0], disk / "out")
        hub.publish("org/model", source)
        hub.fault = fill_up
        arguments = ("org/model", disk / "out", "--cache-dir", disk / "cache", *flags(TARGETS[0]))
        errors = refused("No space left on device", *arguments, env=os.environ | SMALL_UNITS)
        errors |= refused("space", *arguments, env=os.environ | SMALL_UNITS)
        assert snapshot(disk / "out") == snapshot(outputs["old", 0])
        hub.fault = lambda *_: None
        (disk / "ballast").unlink()
        done = command("convert", *arguments, "--direct", "--overwrite", "--json", env=os.environ | SMALL_UNITS)
        assert json.loads(done.stdout)["bytes_reused"] > size // 5
        assert snapshot(disk / "out") == snapshot(outputs["new", 0])
    finally:
        subprocess.run(["umount", disk], check=True)
    show("A full disk, which the old content survived", errors)


def test_the_real_smollm2_streams_to_s3_and_comes_back_bit_for_bit(s3, tmp_path, show):
    env = environment.with_real_hub(tmp_path) | environment.s3_settings(tmp_path, s3.client.meta.endpoint_url)
    there = command("convert", demo.PINNED, s3.url("smol"), "--stream", "--to", "megatron", "--direct", env=env)
    assert (there.returncode, (tmp_path / "cache").exists()) == (0, False), there.stderr
    back = command("convert", s3.url("smol"), tmp_path / "back", "--to", "hf", "--direct", "--json", env=env)
    assert back.returncode == 0, back.stderr
    assert_same_weights(tmp_path / "back", demo.original(tmp_path / "original", env))
    show("SmolLM2 from the Hub to S3 to disk", {"parameters equal bit for bit": json.loads(back.stdout)["parameters"]})
