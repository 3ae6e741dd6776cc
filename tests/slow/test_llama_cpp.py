"""llama.cpp gives transformers' logits and token ids from the files that are written."""

import random
from itertools import product

import pytest
import tokenizers
import torch
import transformers

from ckptflow.families.common.llama_cpp import SPLITTERS
from ckptflow.families.common.registry import for_transformers
from support import current, demo, llama_cpp
from support.environment import with_real_hub
from support.gguf_models import FAMILIES, case, contents, make
from support.jobs import command, made, run
from support.llama_formats import SCALED, copy_of
from support.models import read_json
from support.oracles import largest_difference
from support.sampling import sampled
from support.splitters import PRE_TOKENIZERS, TEXTS, retrain

pytestmark = pytest.mark.conformance

IDS = random.Random(0).choices(range(448), k=40)  # enough for a wrong rope to show
TOLERANCES = {"gemma3_text": 0.02, "gpt_oss": 0.02}  # as the files of its own converter need
PLAIN = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "rope_theta": 5000.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2, 3, 4, 5], "long_factor": [2.0, 3, 5, 7, 9, 11]}
SLIDING, FULL = "sliding_attention", "full_attention"
REMOVED = [["tokenizer.model"], ["tokenizer.json"], ["tokenizer.json", "tokenizer_config.json"]]
UNUSUAL = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
    "short Llama 3 rope": ("llama", {"rope_parameters": SCALED | {"original_max_position_embeddings": 64}}, {}),
    "linear": ("mistral", {"rope_parameters": LINEAR}, {}),
    "yarn": ("qwen3", {"rope_parameters": YARN}, {}),
    "longrope, short": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 4096}, {}),
    "longrope, long": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 32}, {}),
    "latent yarn": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, {}),
    "lesser yarn": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}, {}),
    "plain queries": ("deepseek_v3", {"q_lora_rank": None, "norm_topk_prob": False, "n_shared_experts": 2}, {}),
    "no experts left": ("deepseek_v3", {}, {"layers": 1}),
    "one group left": ("deepseek_v3", {}, {"experts": 4}),
    "one expert": ("mixtral", {}, {"experts": 1}),
    "sinks, plain rope": ("gpt_oss", PLAIN, {}),
    "sinks, rounded yarn": ("gpt_oss", {"rope_parameters": YARN}, {}),
    "two ropes": ("gemma3_text", {"rope_parameters": {FULL: LINEAR, SLIDING: PLAIN["rope_parameters"]}}, {}),
    "short pattern": ("gemma3_text", {"layer_types": [SLIDING, SLIDING, FULL] * 2}, {"layers": 5}),
    "no window left": ("gemma3_text", {}, {"layers": "5-5"}),
}


@torch.no_grad()
def distance(file, folder):
    config = transformers.AutoConfig.for_model(**for_transformers(read_json(folder / "config.json")))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    return largest_difference(llama_cpp.logits(file, IDS), model(torch.tensor([IDS])).logits[0])


@pytest.mark.parametrize("model_type", sampled(FAMILIES))
def test_each_family_from_transformers_and_from_megatron(tmp_path, model_type):
    source = make(model_type, tmp_path / "source")
    file = made(source, tmp_path / "model.gguf", dtype="fp32")
    assert distance(file, source) < TOLERANCES.get(model_type, 1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for text in ("def main(args):\n\treturn 12345 + naïve['日本語'] 🙂", f"It's  over.{tokenizer.eos_token}"):
        assert llama_cpp.token_ids(file, text) == tokenizer(text).input_ids
    core = made(source, tmp_path / "core", to="bridge", tp=2, dtype="fp32")
    assert distance(made(core, tmp_path / "back.gguf"), source) < TOLERANCES.get(model_type, 1e-4)
    assert distance(made(source, tmp_path / "narrow.gguf"), source) < 0.5
    assert llama_cpp.logits(made(source, tmp_path / "small.gguf", quantize="q4_0")).isfinite().all()


@pytest.mark.parametrize("name", sampled(own for own in current.TEXT_CASES if own in FAMILIES))
def test_checkpoints_that_bridge_wrote(tmp_path, name):
    options = {"model_type": name, "dtype": "fp32", "exclude": "tokenizer*"}
    file = made(current.case(name) / "checkpoint", tmp_path / "model.gguf", **options)
    assert largest_difference(llama_cpp.logits(file), current.right_logits(name)) < TOLERANCES.get(name, 1e-4)


@pytest.mark.parametrize("name", sampled(UNUSUAL))
def test_unusual_settings(tmp_path, name):
    model_type, fields, cut = UNUSUAL[name]
    source = make(model_type, tmp_path / "source", **fields)
    file = made(source, tmp_path / "model.gguf", dtype="fp32", **cut)
    assert distance(file, made(source, tmp_path / "cut", **cut)) < (0.02 if model_type == "gemma3_text" else 1e-4)


def test_smollm2(tmp_path):
    done = command("convert", demo.PINNED, source := tmp_path / "hf", "--direct", env=with_real_hub(tmp_path))
    assert done.returncode == 0, done.stderr
    file = made(made(source, tmp_path / "core", to="megatron", tp=3), tmp_path / "model.gguf", dtype="fp32")
    assert distance(file, source) < 1e-3
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for text in (
        TEXTS[0],
        TEXTS[2],
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False),
    ):
        assert llama_cpp.token_ids(file, text) == tokenizer(text).input_ids


def test_the_control_without_the_rotary_order_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptflow.model.rules._reordered", lambda tensor, _axis, _order: tensor)
    source = case("llama") / "hf"
    assert distance(made(source, tmp_path / "model.gguf", dtype="fp32"), source) > 1


def test_a_file_without_a_tokenizer_takes_ids(tmp_path):
    source = case("llama") / "hf"
    run(source, file := tmp_path / "model.gguf", dtype="fp32", exclude="tokenizer*")
    assert distance(file, source) < 1e-4


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_llama_quantize_makes_the_same_bytes_and_takes_the_file_for_k_quants(tmp_path, kind):
    source = case("qwen3_moe") / "hf"
    plain = made(source, tmp_path / "plain.gguf")
    theirs = llama_cpp.quantise(plain, kind, tmp_path / "theirs.gguf", "--pure")
    assert contents(made(source, tmp_path / "ours.gguf", quantize=kind))[1] == contents(theirs)[1]
    assert llama_cpp.logits(llama_cpp.quantise(plain, "q4_k_m", tmp_path / "k.gguf")).isfinite().all()


@pytest.mark.parametrize("name", sampled(SPLITTERS))
def test_a_retrained_vocabulary_gives_its_own_ids(tmp_path, name):
    source = retrain(copy_of(case("qwen3_moe") / "hf", tmp_path), PRE_TOKENIZERS[name], SPLITTERS[name][1])
    file, tokenizer = made(source, tmp_path / "model.gguf"), tokenizers.Tokenizer.from_file(f"{source}/tokenizer.json")
    for text in TEXTS:
        assert llama_cpp.token_ids(file, text) == tokenizer.encode(text).ids, text


@pytest.mark.parametrize(("name", "removed"), sampled(product(["llama", "gemma3_text"], REMOVED)))
def test_pieces_from_either_file(tmp_path, name, removed):
    source = copy_of(case(name) / "hf", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for own in removed:
        (source / own).unlink()
    file = made(source, tmp_path / "model.gguf")
    for text in TEXTS:
        assert llama_cpp.token_ids(file, text)[-len(ids := tokenizer(text).input_ids[1:]) :] == ids, text
