"""Writing to the Hub over Xet, with the real hf_xet and a stand-in for its service."""

import subprocess
import sys
import threading
import time

import pytest
from huggingface_hub import constants

from ckptflow import BadInputError, Recipe, TransientError
from ckptflow.errors import StoppedError
from ckptflow.pipeline.job import Job
from ckptflow.pipeline.run import direct
from ckptflow.storage.uploads.xet import _config
from support.jobs import run, snapshot
from support.models import make_llama
from support.xet import StandInXet

REPO = "org/converted"
TARGET = f"hf://{REPO}"


@pytest.fixture
def xet(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.delenv("HF_HUB_DISABLE_XET")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_XORB_COMPRESSION_POLICY", "none")
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "0")
    hub.xet = StandInXet(hub.keep)
    yield hub.xet
    hub.xet.close()


def test_the_files_arrive_whole_without_bars_and_without_the_hub_s_token(hub, xet, llama, tmp_path, capfd):
    run(llama, tmp_path / "local", max_shard_size="150KB")
    capfd.readouterr()
    run(llama, f"{TARGET}@a/b", max_shard_size="150KB")
    shards = {name: content for name, content in snapshot(tmp_path / "local").items() if name.endswith(".safetensors")}
    assert shards.items() <= hub.files(REPO, "a/b").items()
    assert (len(xet.blocks), xet.tokens, *capfd.readouterr()) == (len(shards), {"Bearer xet-secret"}, "", "")


def test_a_fault_is_retried_and_a_lasting_one_named_without_its_address(hub, xet, llama):
    xet.refuse = lambda _path: (503, "busy")
    with pytest.raises(TransientError, match=r"^The transfer to org/converted failed \(HTTP 503\)\.$"):
        run(llama, TARGET)
    refusals = [(401, "expired"), (503, "busy")]
    xet.refuse = lambda path: refusals.pop() if refusals and path == "/v1/shards" else None
    run(llama, TARGET)
    assert (refusals, hub.files(REPO)["model.safetensors"]) == ([], snapshot(llama)["model.safetensors"])


def test_a_full_quota_is_not_taken_for_a_bad_token(hub, xet, llama):
    hub.refuse = lambda _method, path: 403 if "xet-write-token" in path else None
    hub.reason = "Private repository storage limit reached"
    with pytest.raises(BadInputError, match=r"^The Hub has no room.*storage limit reached"):
        run(llama, TARGET)
    hub.refuse, xet.refuse = lambda *_: None, lambda _path: (403, "quota")
    with pytest.raises(BadInputError, match="quota may be full"):
        run(llama, TARGET)


@pytest.mark.parametrize("route", ["/v1/xorbs/", "/v1/shards"])
def test_silence_ends_at_a_stop_and_at_a_deadline(hub, xet, llama, tmp_path, monkeypatch, route):
    job, awake = Job(Recipe(source=llama, destination=TARGET), tmp_path / "cache"), threading.Event()
    xet.refuse = lambda path: (job.stop.set() or awake.wait()) and (500, "") if route in path else None
    try:
        with pytest.raises(StoppedError):
            direct.run(job)
        monkeypatch.setattr("ckptflow.storage.uploads.xet.silence_limit", lambda: 0.003)
        with pytest.raises(TransientError):
            run(llama, TARGET)
    finally:
        awake.set()


def test_the_connections_follow_the_budget_unless_they_are_set(monkeypatch):
    name = "client.ac_max_upload_concurrency"
    assert [_config(memory).get(name) for memory in (10**6, 128 * 10**6, 1 << 30, 1 << 40)] == [1, 1, 13, 64]
    monkeypatch.setenv("HF_XET_CLIENT_AC_MAX_UPLOAD_CONCURRENCY", "7")
    assert _config(10**6).get(name) == 7


PEAK = """
import sys
from ckptflow.cli import main
try:
    main()
finally:
    print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.mark.faults
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_slow_service_does_not_fill_the_memory(hub, xet, tmp_path, capsys):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 8}
    source = make_llama(tmp_path / "source", **sizes)
    xet.refuse = lambda path: time.sleep(1) if "/xorbs/" in path else None
    arguments = ["convert", source, TARGET, "--direct", "--memory", "64MB", "--max-shard-size", "300MB"]
    done = subprocess.run([sys.executable, "-c", PEAK, *arguments], capture_output=True, text=True, check=True)
    peak = int(done.stdout.split()[-1]) >> 10
    with capsys.disabled():
        print(f"\nXet under --memory 64MB: {peak} MiB for {sum(map(len, hub.stored.values())) / 1e9:.2f} GB")
    assert peak < 400
