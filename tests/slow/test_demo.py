"""`make demo` in a fresh copy of the project, on the real Hub, judged by Megatron-Core and transformers."""

import re
import subprocess

import pytest

from support import demo, manual
from support.environment import copy_of_project, with_real_hub
from support.jobs import command, snapshot
from support.oracles import largest_difference, oracle_logits

pytestmark = pytest.mark.hub

# From SmolLM2's config: a tied embedding, the final norm and four layers, in bfloat16.
KEPT_BYTES = 2 * (49152 * 576 + 576 + 4 * (2 * 576 * 576 + 2 * 192 * 576 + 3 * 1536 * 576 + 2 * 576))


def test_the_readme_shows_the_summary_of_the_demo(tmp_path):
    [shown] = [block.text for block in manual.blocks(manual.PAGES[0]) if block.mark == "demo"]
    done = command(*demo.PINNED_ARGUMENTS.split(), cwd=tmp_path, env=with_real_hub(tmp_path))
    assert done.returncode == 0, done.stderr
    printed = done.stdout.replace(str(tmp_path.resolve()), "/src")
    varying = re.compile(r"in [\d.]+ s\b|downloaded [\d.]+")  # the next test bounds the download
    assert varying.sub("", printed) == varying.sub("", shown)


def test_the_demo(tmp_path):
    project, env = copy_of_project(tmp_path / "my ckptflow-main"), with_real_hub(tmp_path)

    def make_demo():
        done = subprocess.run(["make", "demo"], cwd=project, env=env, capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stderr
        return done

    first, output = make_demo(), project / "out" / "smol"
    assert f"ckptflow {demo.PINNED_ARGUMENTS}" in first.stdout
    assert "embedded" in first.stderr
    needed = KEPT_BYTES + sum(map(len, snapshot(output / "huggingface").values()))
    reported = float(re.search(r"downloaded ([\d.]+) MB", first.stdout)[1]) * 1e6
    cached = sum(map(len, snapshot(tmp_path / "cache").values()))
    assert KEPT_BYTES < min(reported, cached) <= max(reported, cached) <= 1.05 * needed

    expected = oracle_logits("hf", demo.original(tmp_path / "original", env), "--layers", 4, env=env)
    options = ["--config", output / "huggingface" / "config.json", "--tp", 3, "--extra-state", "engine"]
    assert largest_difference(oracle_logits("megatron", output, *options), expected) < 1e-3

    again = make_demo().stdout
    assert "no weights were moved" in again
    assert "downloaded 0 B, wrote 0 B" in again
