"""The contract with transformers: each private name does what its public counterpart shows."""

import base64
import json
import math
import re

import pytest
import torch
import transformers

from ckptflow.transforms.in_transformers import empty_model, internals
from support.environment import ROOT
from support.models import SIZES, read_json, weights

TOKENS = [*(bytes([byte]) for byte in range(256)), b"ab"]
SPELLED = [base64.b64encode(token).decode() for token in TOKENS]


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_local_experts=2, tie_word_embeddings=True)
    return internals.build(transformers.MixtralForCausalLM, config, torch.bfloat16)


def test_no_other_file_imports_from_within_transformers():
    sources = [path for top in ROOT.glob("[!.]*/__init__.py") for path in top.parent.rglob("*.py")]
    inner = re.compile(r"^ *(from|import) transformers\.", re.MULTILINE)
    assert [path.name for path in sources if inner.search(path.read_text())] == ["internals.py"]


def test_a_config_has_the_infinity_that_was_saved(tmp_path):
    transformers.Mamba2Config(time_step_limit=(0.0, math.inf)).save_pretrained(tmp_path)
    loaded = internals.config_from(transformers.Mamba2Config, read_json(tmp_path / "config.json"))
    assert loaded.time_step_limit[1] == math.inf


def test_the_saved_tensors_are_those_in_the_file(tmp_path):
    (model := mixtral())._keys_to_ignore_on_save = ["model.norm.weight"]
    model.save_pretrained(tmp_path)
    forms = [
        {name: (tensor.shape, tensor.dtype) for name, tensor in side.items()}
        for side in (internals.saved_tensors(model), weights(tmp_path))
    ]
    assert forms[0] == forms[1]
    assert forms[0]["model.layers.0.block_sparse_moe.experts.1.w2.weight"] == ((40, 56), torch.bfloat16)
    assert internals.tied_names(model) == {"lm_head.weight": "model.embed_tokens.weight"}


def test_stored_names_lead_to_those_in_memory():
    rename, stored, loaded = internals.renamer(mixtral()), "model.layers.0.block_sparse_moe", "model.layers.0.mlp"
    assert rename(f"{stored}.gate.weight") == (f"{loaded}.gate.weight", False)
    assert rename(f"{stored}.experts.1.w2.weight") == (f"{loaded}.experts.down_proj", True)
    assert rename("norm.weight") == ("model.norm.weight", False)


def test_initialising_restores_a_table_of_positions():
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=0, hidden_size=12, vocab_size=3))
    model.embeddings.position_ids.zero_()
    internals.initialise(model, model.embeddings)
    assert model.embeddings.position_ids[0, :3].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_is_declared_float32_is_loaded_so(tmp_path, dtype):
    class Model(transformers.LlamaForCausalLM):
        _keep_in_fp32_modules, _keep_in_fp32_modules_strict = ["lm_head"], ["layers.*.mlp"]

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    state = Model.from_pretrained(tmp_path, dtype=dtype).state_dict()
    is_declared = internals.declared_float32([Model], in_float16=dtype == torch.float16)
    assert [*filter(is_declared, state)] == [name for name in state if state[name].dtype == torch.float32] != []


def test_a_class_comes_from_a_folder(tmp_path):
    (tmp_path / "contract.py").write_text("class Own:\n    answer = 42\n")
    assert internals.class_in_own_code("contract.Own", tmp_path).answer == 42


def test_special_tokens_follow_a_file_of_ranks(tmp_path):
    (path := tmp_path / "ranks").write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(SPELLED)))
    assert internals.tokenizer_from_ranks(path, ["<x>", "<y>"]).encode("abc<y>").ids == [256, ord("c"), 258]


def test_special_tokens_precede_a_tekken_vocabulary(tmp_path):
    content = {
        "config": {"pattern": r"\w+", "default_vocab_size": 260, "default_num_special_tokens": 3, "version": "v7"},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(SPELLED)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (path := tmp_path / "tekken.json").write_text(json.dumps(content))
    tokenizer = internals.tokenizer_from_tekken(path)
    assert tokenizer.encode("abc</s>", add_special_tokens=False).ids == [259, ord("c") + 3, 2]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "bert"}, "BertForMaskedLM"),
        ({"model_type": "bert", "is_decoder": True}, "BertLMHeadModel"),
        ({"model_type": "t5"}, "T5ForConditionalGeneration"),
        ({"model_type": "vit"}, "ViTModel"),
    ],
)
def test_a_config_that_names_no_class_gets_one_with_a_head(config, name):
    assert empty_model.model_class(config).__name__ == name
