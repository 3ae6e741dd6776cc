"""Like make_case.py, for the cases of current-text.tar.xz. Their configs also have what the releases' do."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from make_case import IDS, Sizes, Tensors, configs, predictor, random_like, save_tokenizer
from safetensors.torch import load_file, save_file

Fields = dict[str, Any]
JOINING = ("enorm", "hnorm")


class Case(NamedTuple):
    """`released` is added to config.json, `more` gives tensors that transformers does not save, and `sets` is for
    the oracle's import."""

    model_type: str
    fields: Fields
    released: Fields = {}
    more: Callable[[Tensors], Tensors] = lambda _tensors: {}
    sets: Fields = {}


def like(tensors: Tensors, source: str, target: str, without: str = "?") -> Tensors:
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(source) and without not in name}
    return {target + name.removeprefix(source): random_like(name, tensor) for name, tensor in own.items()}


def joining(tensors: Tensors, projection: str, *norms: str) -> Tensors:
    norm = next(tensor for name, tensor in tensors.items() if name.endswith((".norm_f.weight", "model.norm.weight")))
    shapes = dict.fromkeys(norms, norm) | {projection: norm.new_empty(len(norm), 2 * len(norm))}
    return {f"{name}.weight": random_like(name, tensor) for name, tensor in shapes.items()}


def under_mtp(layer: int) -> Callable[[Tensors], Tensors]:
    norms = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
    return lambda tensors: like(tensors, f"model.layers.{layer}.", "mtp.layers.0.") | joining(tensors, "mtp.fc", *norms)


def numbered(tensors: Tensors, at: str, last: str = "") -> Tensors:
    return joining(tensors, f"{at}eh_proj", *(at + name for name in JOINING), f"{last or at}final_layernorm")


def nemotron_predictor(tensors: Tensors) -> Tensors:
    layers = like(tensors, "backbone.layers.2.", "mtp.layers.0.") | like(tensors, "backbone.layers.1.", "mtp.layers.1.")
    return layers | numbered(tensors, "mtp.layers.0.", "mtp.layers.1.")


def mimo_predictors(tensors: Tensors) -> Tensors:
    found = {}
    for at in ("model.mtp.layers.0.", "model.mtp.layers.1."):
        found |= like(tensors, "model.layers.2.", at, without=".mlp.") | numbered(tensors, at)
        found |= like(tensors, "model.layers.0.mlp.", f"{at}mlp.")
    return {name.replace("post_attention_", "pre_mlp_"): tensor for name, tensor in found.items()}


def cases(s: Sizes) -> dict[str, Case]:
    known = {name: fields for name, (_, fields) in configs(s).items()}
    dense, rope = known["llama"], known["llama"]["rope_parameters"]
    unrotated = {name: value for name, value in dense.items() if name != "rope_parameters"}
    routed = dict(moe_intermediate_size=s.expert, num_experts_per_tok=2, num_experts=s.experts)
    kinds = ["sliding_attention", "full_attention"] * 2
    windowed = dict(num_hidden_layers=4, sliding_window=4, layer_types=kinds)
    late = dict(mlp_layer_types=["dense"] + ["sparse"] * 3)
    llama3 = dict(factor=16.0, low_freq_factor=1.0, high_freq_factor=4.0)
    llama3 |= rope | dict(rope_type="llama3", original_max_position_embeddings=8192)
    yarn = dict(type="yarn", factor=4.0, original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0)
    yarn |= dict(beta_fast=32, beta_slow=1)
    plain_queries = known["kimi_k2"] | dict(q_lora_rank=None)
    falcon = dict(mamba_n_heads=s.value_heads, mamba_d_head=s.value, mamba_d_ssm=s.value_heads * s.value)
    falcon |= dict(mamba_n_groups=s.key_heads, mamba_d_state=s.key, mamba_chunk_size=4, mamba_norm_before_gate=False)
    falcon |= dict(embedding_multiplier=1.5, lm_head_multiplier=0.7, key_multiplier=0.6, mlp_multipliers=[0.8, 1.3])
    falcon |= dict(attention_in_multiplier=1.2, attention_out_multiplier=0.9, ssm_in_multiplier=1.1)
    falcon |= dict(rms_norm_eps=1e-5, ssm_out_multiplier=0.4, ssm_multipliers=[0.5, 1.4, 0.75, 1.25, 0.35])
    ropes = {
        kind: rope | dict(partial_rotary_factor=0.5, rope_theta=base)
        for kind, base in zip(kinds[:2], (300.0, 5000.0), strict=True)
    }
    mimo = dict(rope_theta=5000.0, swa_rope_theta=300.0, partial_rotary_factor=0.5, hybrid_layer_pattern=[1, 0, 1, 0])
    mimo |= dict(sliding_window_size=3, layernorm_epsilon=1e-6, swa_num_key_value_heads=2 * s.groups)
    mimo |= dict(moe_layer_freq=[0, 1, 1, 1], scoring_func="sigmoid", attention_chunk_size=3)
    sarvam = dict(num_experts=s.experts, num_shared_experts=1)
    return {
        "moonlight": Case("deepseek_v3", plain_queries),
        "qwen3_5_moe_text": Case("qwen3_5_moe_text", known["qwen3_5_moe"]["text_config"], more=under_mtp(1)),
        "qwen3_next_mtp": Case("qwen3_next", known["qwen3_next"], more=under_mtp(1), sets=dict(mtp_num_layers=1)),
        "nemotron_h_mtp": Case(
            "nemotron_h",
            known["nemotron_h"] | dict(moe_latent_size=12, num_nextn_predict_layers=1),
            more=nemotron_predictor,
        ),
        "glm_moe_dsa_mtp": Case(
            "glm_moe_dsa",
            known["glm_moe_dsa"] | dict(num_hidden_layers=4, indexer_types=["full", "shared"] * 2),
            dict(num_nextn_predict_layers=1),
            lambda own: predictor(own, 3) | like(own, *(f"model.layers.{at}.self_attn.indexer." for at in (2, 4))),
            dict(mtp_num_layers=1, mtp_hybrid_override_pattern="DE"),
        ),
        "exaone4": Case("exaone4", dense | windowed | dict(rope_parameters=llama3, max_position_embeddings=16384)),
        "exaone_moe": Case(
            "exaone_moe",
            dense | routed | windowed | late,
            dict(num_nextn_predict_layers=1),
            under_mtp(0),
        ),
        "exaone_moe_plain": Case("exaone_moe", dense | routed | windowed | late),
        "ernie4_5_moe": Case(
            "ernie4_5_moe",
            unrotated | dict(moe_intermediate_size=s.expert, moe_k=2, moe_num_experts=s.experts),
        ),
        "hy_v3": Case(
            "hy_v3",
            dense | routed | dict(dtype="bfloat16"),
            dict(num_nextn_predict_layers=1, first_k_dense_replace=1, qk_norm=True, route_norm=True),
            lambda own: like(own, "model.layers.1.", "model.layers.2.") | numbered(own, "model.layers.2."),
        ),
        "falcon_h1": Case("falcon_h1", dense | falcon | dict(mamba_rms_norm=True)),
        "falcon_h1_plain": Case("falcon_h1", dense | falcon | dict(tie_word_embeddings=True)),
        "mimo_v2_flash": Case(
            "mimo_v2_flash",
            unrotated
            | windowed
            | late
            | dict(moe_intermediate_size=s.expert, num_experts_per_tok=2, n_routed_experts=s.experts)
            | dict(v_head_dim=s.head - 4, rope_parameters=ropes),
            mimo,
            mimo_predictors,
            dict(window_size=4),
        ),
        "beam": Case(
            "beam",
            unrotated
            | routed
            | windowed
            | late
            | dict(n_group=2, topk_group=1, rope_parameters={kinds[0]: rope, kinds[1]: None}),
        ),
        "sarvam_moe": Case(
            "sarvam_moe", dense | routed, sarvam | dict(architectures=["SarvamMoEForCausalLM"], rope_theta=5000.0)
        ),
        "sarvam_mla": Case(
            "sarvam_mla",
            {name: value for name, value in plain_queries.items() if name != "rope_parameters"}
            | dict(rope_theta=5000.0, rope_scaling=yarn),
            sarvam | dict(architectures=["SarvamMLAForCausalLM"], rope_theta=5000.0),
        ),
    }


@torch.no_grad()
def make(case: Case, folder: Path, sizes: Sizes) -> None:
    torch.manual_seed(sizes.seed)
    auto, hf = transformers.AutoModelForCausalLM, folder / "hf"
    model = auto.from_config(transformers.AutoConfig.for_model(case.model_type, **case.fields))
    for key, tensor in model.state_dict().items():
        tensor.copy_(random_like(key, tensor).to(model.dtype))  # Bridge may round float32 routers to it
    model.save_pretrained(hf)
    save_tokenizer(hf, sizes.vocab)
    config = json.loads((hf / "config.json").read_text()) | case.released
    (hf / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    saved = auto.from_pretrained(hf, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    logits = saved(input_ids=torch.tensor([IDS]), use_cache=False).logits[0]
    save_file({"logits": logits}, folder / "logits.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(hf / "model.safetensors").items()}
    more = {key: tensor.to(model.dtype).to(tensor.dtype) for key, tensor in case.more(tensors).items()}
    save_file(tensors | more, hf / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=cases(Sizes()))
    lines = []
    for name in parser.parse_args().names:
        make(case := cases(Sizes())[name], Path(name), Sizes())
        sets = [f"--set={field}={json.dumps(value)}" for field, value in case.sets.items()]
        lines.append(["import", f"{name}/hf", f"{name}/checkpoint", *sets])
    Path("imports.json").write_text(json.dumps(lines))
