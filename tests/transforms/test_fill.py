"""--fill: test checkpoints from a config alone, judged by transformers."""

import pytest
import torch
import transformers

from support.jobs import made, refuses, run, snapshot
from support.models import (
    SIDE_FILES,
    SIZES,
    assert_same_weights,
    edit_json,
    edit_weights,
    load_strictly,
    logits,
    read_json,
    save_random,
    weights,
)

MOE = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
CONFIGS = {
    "llama": SIZES,
    "gpt2": {"n_layer": 4, "n_embd": 40, "n_head": 4, "vocab_size": 101},
    "qwen3_moe": MOE,
    "mamba": {"num_hidden_layers": 4, "hidden_size": 16, "vocab_size": 101},
}


def config_only(folder, model_type="llama", **fields):
    transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type] | fields).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(SIDE_FILES["tokenizer.json"])
    return folder


def in_name_order(tensors):
    return [
        tensors[name]
        for name in sorted(
            tensors, key=lambda name: [part.zfill(4) * part.isdigit() or part for part in name.split(".")]
        )
    ]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_ith_of_n_tensors_holds_i_over_n(tmp_path, out, model_type):
    source = config_only(tmp_path / "source", model_type)
    filled = weights(made(source, out, fill="constant", layers=2, dtype="bf16"))
    for number, tensor in enumerate(in_name_order(filled), 1):
        assert torch.equal(tensor, torch.full(tensor.shape, number / len(filled)).bfloat16())
    assert load_strictly(out).config.num_hidden_layers == 2
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    saved = weights(save_random(transformers.AutoConfig.from_pretrained(out), tmp_path / "saved"))
    assert {name: item.shape for name, item in filled.items()} == {name: item.shape for name, item in saved.items()}


@pytest.mark.parametrize("model_type", CONFIGS)
def test_random_weights_run_and_do_not_depend_on_memory(tmp_path, out, model_type):
    source = config_only(tmp_path / "source", model_type)
    scores = logits(made(source, out, fill="random"))
    assert scores.isfinite().all()
    assert 0.05 < scores.std() < 5
    assert snapshot(made(source, tmp_path / "again", fill="random", memory="40KB", unit_size=20_000)) == snapshot(out)
    assert len({item.numpy().tobytes() for item in weights(out).values()}) == len(weights(out))


def test_a_deep_random_model_stays_finite_in_float16(tmp_path, out):
    run(config_only(tmp_path / "source", num_hidden_layers=96), out, fill="random", dtype="fp16")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    states = model(torch.tensor([[1, 2, 3]]), output_hidden_states=True).hidden_states
    assert model.dtype == torch.float16
    assert max(state.abs().max() for state in states) < 100


@pytest.mark.parametrize("fill", ["constant", "random"])
@pytest.mark.parametrize("target", [{"to": "hf-bin"}, {"to": "megatron"}, {"to": "megatron-ranks", "tp": 2, "pp": 2}])
def test_every_format_holds_the_same_values(tmp_path, out, fill, target):
    source = config_only(tmp_path / "source")
    other = made(source, tmp_path / "other", fill=fill, **target)
    assert_same_weights(made(other, out, to="hf"), made(source, tmp_path / "plain", fill=fill))
    assert_same_weights(made(other, tmp_path / "refilled", fill=fill, to="hf"), out)


def test_weight_files_are_not_opened(llama, out):
    (llama / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "lm_head.weight" in weights(made(llama, out, fill="constant"))


def test_a_quantised_config_gives_plain_weights_and_says_so(tmp_path, out):
    source = config_only(tmp_path / "source", "qwen3_moe", dtype="bfloat16")
    edit_json(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
    assert "unquantised" in run(source, out, fill="random").report.warnings[0]
    assert "quantization_config" not in read_json(out / "config.json")
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.bfloat16}
    assert logits(out).isfinite().all()


def test_a_model_with_its_own_code_takes_its_shapes_from_the_headers(llama, tmp_path, out):
    own = {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoConfig": "own.Config"}}
    edit_json(llama / "config.json", **own)
    edit_weights(llama, {"model.order": torch.tensor([3, 1, 2])})
    (llama / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    filled = weights(made(llama, out, fill="constant"))
    assert filled.keys() == weights(llama).keys()
    assert filled["model.norm.weight"].unique().tolist() == [1]
    assert filled["model.order"].tolist() == [3, 1, 2]
    (llama / "model.safetensors").unlink()
    refuses("own code is never run", llama, out, fill="constant", overwrite=True)
    assert not (tmp_path / "ran").exists()


def test_a_config_that_builds_no_model_is_refused(tmp_path, out):
    source = config_only(tmp_path / "source", "gpt2", n_head=7)
    refuses("cannot build a gpt2 model", source, out, fill="random")
    (source / "config.json").unlink()
    refuses("config.json is missing", source, out, fill="random")
