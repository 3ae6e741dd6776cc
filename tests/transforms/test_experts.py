"""--experts, judged by transformers: the cut model equals the source with the other experts barred."""

import pytest
import torch

from support.jobs import made, refuses, run
from support.models import IDS, edit_json, edit_weights, load_strictly, logits, read_json, weights
from support.tiny import save_tiny

BARRED = -1e4


@pytest.mark.parametrize(
    ("model_type", "bias"), [("deepseek_v3", "mlp.gate.e_score_correction_bias"), ("gpt_oss", "mlp.router.bias")]
)
def test_the_kept_experts_compute_as_before(tmp_path, out, model_type, bias):
    source = save_tiny(model_type, tmp_path / "source")
    run(source, out, experts=4)
    barred = {
        name: torch.cat([item[:4], item[4:] + BARRED]) for name, item in weights(source).items() if name.endswith(bias)
    }
    whole = logits(source)
    edit_weights(source, barred)
    torch.testing.assert_close(logits(out), logits(source))
    assert not torch.allclose(logits(out), whole)


@pytest.mark.parametrize("stacked", [False, True])
@torch.no_grad()
def test_both_forms_of_experts_keep_their_first_rows(tmp_path, out, stacked):
    source = save_tiny("mixtral", tmp_path / "source", save_original_format=not stacked)
    assert any(".experts.0." in name for name in weights(source)) != stacked
    whole, cut = load_strictly(source), load_strictly(made(source, out, experts=3, layers=2))
    for name, tensor in cut.state_dict().items():
        assert torch.equal(tensor, whole.state_dict()[name][: 3 if ".mlp." in name else None])
    assert cut(torch.tensor([IDS])).logits.isfinite().all()


@pytest.mark.parametrize(("kept", "routing"), [(6, (4, 3, 2)), (4, (4, 2, 2)), (3, (3, 1, 1)), (2, (2, 1, 1))])
def test_routing_stays_possible(tmp_path, out, kept, routing):
    fields = {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
    source = save_tiny("deepseek_v3", tmp_path / "source", fields=fields | {"num_hidden_layers": 4})
    config = read_json(made(source, out, experts=kept) / "config.json")
    assert tuple(config[name] for name in fields) == routing
    assert logits(out).isfinite().all()


def test_a_routers_rows_for_no_expert_stay(tmp_path, out):
    source, name = save_tiny("longcat_flash", tmp_path / "source"), "model.layers.0.mlp.router.classifier.weight"
    assert torch.equal(weights(made(source, out, experts=3))[name], weights(source)[name][[0, 1, 2, 8, 9]])


@pytest.fixture
def moe(tmp_path):
    return save_tiny("qwen3_moe", tmp_path / "moe", fields={"num_hidden_layers": 4})


def test_scales_and_listed_modules_go_with_their_experts(moe, out):
    modules = [f"model.layers.3.mlp.experts.{expert}.up_proj" for expert in (1, 7)]
    edit_weights(moe, {f"{module}.weight_scale_inv": torch.ones(1, 1) for module in modules})
    edit_json(moe / "config.json", quantization_config={"quant_method": "fp8", "modules_to_not_convert": modules})
    run(moe, out, experts=2)
    assert [name for name in weights(out) if "scale" in name] == [f"{modules[0]}.weight_scale_inv"]
    assert read_json(out / "config.json")["quantization_config"]["modules_to_not_convert"] == modules[:1]


def test_what_cannot_be_cut_is_refused(moe, llama, out):
    refuses("has none of num_experts", llama, out, experts=2)
    refuses("it has 8 experts", moe, out, experts=9)
    router = "model.layers.3.mlp.gate"
    edit_json(moe / "config.json", quantization_config={"quant_method": "gptq"})
    edit_weights(moe, {f"{router}.weight": None})
    refuses("no tensor of model.layers.3. is named as a router", moe, out, experts=2)
    edit_weights(moe, {f"{router}.qweight": torch.zeros(8, 8, dtype=torch.int32)})
    refuses("gate.qweight: the router is quantised", moe, out, experts=2)


def test_a_cut_fp8_model_loads_and_computes_as_the_cut_of_its_dequantised_twin(tmp_path, out):
    fields = {"num_hidden_layers": 4, "moe_intermediate_size": 32, "mlp_only_layers": [], "decoder_sparse_step": 1}
    twin, source = (save_tiny("qwen3_moe", tmp_path / name, fields=fields) for name in ("twin", "fp8"))
    plain = ["lm_head", "model.layers.1.self_attn", "model.layers.3.self_attn.o_proj"]
    quantised, restored = {}, {}
    for name, weight in weights(twin).items():
        if name.endswith("_proj.weight") and not name.startswith(tuple(plain)):
            scales = 2.0 ** -torch.randint(7, 10, (weight.shape[0] // 16, weight.shape[1] // 16))
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            quantised |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            restored[name] = quantised[name].float() * spread
    edit_weights(source, quantised)
    edit_weights(twin, restored)
    method = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": plain}
    edit_json(source / "config.json", quantization_config=method)
    cut = {"layers": "0,3", "experts": 3}
    torch.testing.assert_close(logits(made(source, out, **cut)), logits(made(twin, tmp_path / "expected", **cut)))
    listed = read_json(out / "config.json")["quantization_config"]["modules_to_not_convert"]
    assert listed == ["lm_head", "model.layers.1.self_attn.o_proj"]


def test_an_unknown_spelling_of_the_experts_per_token_is_a_hazard(moe, out):
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}, "picks": 4}
    edit_json(moe / "config.json", remove=["num_experts_per_tok"], **own)
    refuses("at most 2.*--allow guessed-setting", moe, out, experts=2)
