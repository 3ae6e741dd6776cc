"""Megatron-LM 0.21 builds each model from the flags that are printed, and what it saves is read from its args alone."""

import pytest
from safetensors.torch import load_file

from ckptflow.families.common.registry import model_of
from support import current, families
from support.jobs import made, run
from support.megatron_lm import failures_of, flags_of
from support.models import assert_same_weights, read_json, weights
from support.oracles import largest_difference
from support.sampling import sampled

pytestmark = pytest.mark.conformance

OLDER = (
    "deepseek_v3-plain",
    "current moonlight",
    "current sarvam_mla",
)  # their jobs warn that they need Megatron-LM 0.16
CASES = sampled(
    name for name in (*(f"current {name}" for name in current.CASES), *families.MODELS) if name not in OLDER
)
OPTIONS = {"dtype": "fp32", "allow": "different-arithmetic"}
STILL = ["--lr", "0", "--weight-decay", "0", "--moe-router-bias-update-rate", "0"]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("megatron-lm")


@pytest.fixture(scope="module")
def sources(work):
    """For each case, the folder, its logits and the EP to write it at."""
    found = {}
    for case in CASES:
        if (name := case.removeprefix("current ")) != case:
            found[case] = current.case(name) / "hf", current.right_logits(name), current.experts(name)
        else:
            tiny = families.make(name, work / name)
            found[case] = tiny.folder, tiny.logits, 1 + (name in families.WITH_EXPERTS)
    return found


@pytest.fixture(scope="module")
def failures(work, sources):
    jobs = {}
    for case, (folder, _, ep) in sources.items():
        cut = {"to": "megatron-ranks", "tp": 2, "pp": current.stages(case.split()[-1]), "ep": ep, "etp": 1}
        for form, layout in {"whole": {"to": "megatron"}, "cut": cut}.items():
            if flags := flags_of(run(folder, work / f"{case}.{form}", **layout, **OPTIONS)):
                saving = ["--save", work / f"{case}.{form}.saved", *STILL, "--vocab-size", vocabulary(folder)]
                jobs[case, form] = {"flags": [*flags, *saving], "step": True, "save": True}
                jobs[case, form] |= {"logits": work / f"{case}.logits"} if form == "whole" else {}
    return failures_of(jobs)


def vocabulary(folder):
    return model_of(read_json(folder / "config.json")).facts.vocab_size


def require_run(failures, case, form):
    if (case, form) not in failures:
        pytest.skip("the job says that Megatron-LM cannot express this model")
    assert not failures[case, form], failures[case, form]


@pytest.mark.parametrize("case", CASES)
def test_the_printed_flags_give_the_logits_of_transformers(work, sources, failures, case):
    require_run(failures, case, "whole")
    padded, right = load_file(work / f"{case}.logits")["logits"], sources[case][1]
    assert largest_difference(padded[:, : right.shape[1]], right) < 1e-4


@pytest.mark.parametrize("form", ["whole", "cut"])
@pytest.mark.parametrize("case", CASES)
def test_what_the_run_saves_is_the_model_that_it_loaded(work, sources, failures, tmp_path, case, form):
    require_run(failures, case, form)
    start = made(work / f"{case}.whole", tmp_path / "start", to="hf", **OPTIONS)
    config = read_json(start / "config.json")
    end = made(work / f"{case}.{form}.saved", tmp_path / "end", to="hf", model_type=config["model_type"], **OPTIONS)
    assert_same_weights(weights(end), weights(start))
    assert not model_of(config).facts.differences(model_of(read_json(end / "config.json")).facts)
