"""Real Megatron-Core loads what is written at odd layouts and dtypes. test_conformance.py covers the families."""

import pytest
import torch
from safetensors.torch import load_file

from ckptflow.model import Rule
from support import families
from support.jobs import made
from support.oracles import batch_logits, largest_difference

pytestmark = pytest.mark.frameworks

FIXTURES = ["llama-dist-per-layer", "llama-tied-dist-tp2-pp2", "llama-ranks-tp2-pp2", "llama-tied-ranks-tp2-pp2"]
FIXTURES += ["mixtral-ranks-tp2-pp2", "mixtral-dist-singleton", "gemma-dist-tp2", "nemotron-dist-tp2", "llama-nemo2"]
# The model and its dtype, how it is written, and the sizes that a torch_dist checkpoint is then loaded at.
WRITTEN = {
    "one rank": ("llama", torch.float32, {"to": "megatron-ranks"}, []),
    "more ranks than groups": ("llama", torch.float32, {"to": "megatron-ranks", "tp": 4}, []),
    "tied over four stages": ("llama-3.1", torch.bfloat16, {"to": "megatron-ranks", "pp": 4}, []),
    "float16": ("llama-biased", torch.float16, {"to": "megatron-ranks", "tp": 2, "pp": 2}, []),
    "uneven": ("deepseek_v3", torch.float32, {"to": "megatron-ranks", "tp": 2, "pp": 2, "first_stage_layers": 1}, []),
    "four expert ranks": ("mixtral", torch.float32, {"to": "megatron-ranks", "ep": 4}, []),
    "merged on loading": ("llama", torch.float32, {"to": "megatron", "tp": 4, "pp": 2, "last_stage_layers": 1}, []),
    "experts merged on loading": ("qwen3_moe", torch.bfloat16, {"to": "megatron", "tp": 2, "ep": 4}, []),
    "cut on loading": ("llama-biased", torch.float16, {"to": "megatron", "tp": 2}, ["--tp", 4]),
}


@pytest.fixture(scope="module")
def outcomes(fixtures, tmp_path_factory):
    """For each case, Megatron-Core's logits and the right ones."""
    work, lines, right = tmp_path_factory.mktemp("core"), {}, {}
    for case in FIXTURES:
        config = fixtures / case / "hf" / "config.json"
        out = made(fixtures / case / "checkpoint", work / case, to="megatron-ranks", tp=2, pp=2, config=config)
        lines[case], right[case] = (
            [out, "--config", config],
            load_file(fixtures / case / "logits.safetensors")["logits"],
        )
    for case, (name, dtype, options, loading) in WRITTEN.items():
        tiny = families.make(name, work / f"{case}.hf", dtype)
        lines[case] = [made(tiny.folder, work / case, **options), "--config", tiny.twin / "config.json", *loading]
        right[case] = tiny.logits
    with pytest.MonkeyPatch.context() as patch:
        # Q, K and V are not interleaved, in either direction, so validation passes.
        patch.setattr(Rule, "_groups", lambda *_: 1)
        wrong = made(work / "one rank.hf", work / "mistake", to="megatron")
    lines["mistake"], right["mistake"] = [wrong, *lines["one rank"][1:]], right["one rank"]
    return {case: (logits, right[case]) for case, logits in batch_logits("megatron", lines).items()}


@pytest.mark.parametrize("case", FIXTURES)
def test_fixtures_give_their_logits_from_our_rank_files(outcomes, case):
    assert largest_difference(*outcomes[case]) < 1e-5


@pytest.mark.parametrize("case", WRITTEN)
def test_what_is_written_gives_the_logits_of_transformers(outcomes, case):
    assert largest_difference(*outcomes[case]) < 1e-4


def test_the_oracle_sees_a_mistake_that_a_round_trip_cannot(outcomes):
    assert largest_difference(*outcomes["mistake"]) > 0.1
