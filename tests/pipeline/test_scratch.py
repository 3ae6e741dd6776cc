"""The temporary folders that validation keeps in the cache."""

import signal
import subprocess
import sys

from ckptflow.cli.app import run
from ckptflow.pipeline.job import find_cache_dir
from ckptflow.pipeline.scratch import scratch_folder

KILLED = """
import os, signal
from ckptflow.pipeline.job import find_cache_dir
from ckptflow.pipeline.scratch import scratch_folder
with scratch_folder(find_cache_dir(), create=True) as folder:
    (folder / "0.npy").write_bytes(b"states")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def leave_one_behind():
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    (left,) = find_cache_dir().glob("*/0.npy")
    return left.parent


def test_prune_removes_what_a_killed_job_left_and_spares_a_living_one():
    with scratch_folder(find_cache_dir(), create=True) as living:
        (living / "logits.npy").write_bytes(b"states")
        left = leave_one_behind()
        assert run(["cache", "prune", "--older-than", "30"]) == 0
        assert (left.exists(), (living / "logits.npy").exists()) == (False, True)
    assert not any(find_cache_dir().iterdir())


def test_the_next_validation_removes_it_too():
    left = leave_one_behind()
    with scratch_folder(find_cache_dir(), create=True):
        assert not left.exists()


def test_a_folder_of_the_user_s_with_a_like_name_stays():
    (own := find_cache_dir() / "validate-baseline").mkdir(parents=True)
    (own / "notes.txt").write_text("mine")
    assert run(["cache", "prune"]) == 0
    assert (own / "notes.txt").exists()
