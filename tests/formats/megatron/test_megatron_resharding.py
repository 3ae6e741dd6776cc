"""Any chain of reshardings returns the original bits, and an impossible layout is refused with ones that work."""

import itertools
import json
import math
import re
import shutil

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from ckptflow import BadInputError
from ckptflow.cli.app import run as cli
from ckptflow.families.common.hugging_face import HUGGING_FACE
from ckptflow.families.common.registry import model_of
from ckptflow.formats.parallel_sizes import allowed_sizes, stage_layers
from ckptflow.model import Layout
from support.current import case
from support.jobs import made, refuses, run
from support.models import assert_same_weights, read_json, weights
from support.ranks import edit_args, load_rank

FORMATS = ["megatron-ranks", "megatron", "bridge", "nemo2"]
TINY_MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 2, "hidden_size": 8, "intermediate_size": 6}
TINY_MIXTRAL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 20, "num_local_experts": 4}


def random_bits(folder, config, *, finite=True):
    """Any bit pattern, since nothing may be computed."""
    torch.manual_seed(0)
    shapes = HUGGING_FACE.shapes(model_of(config))
    tensors = {name: torch.randint(-(2**15), 2**15, shape, dtype=torch.int16) for name, shape in shapes.items()}
    tensors = {name: bits & ~0x80 if finite else bits for name, bits in tensors.items()}
    folder.mkdir()
    save_file({name: bits.view(torch.bfloat16) for name, bits in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@st.composite
def configs(draw):
    groups, per_group = draw(st.sampled_from([1, 2, 3, 4])), draw(st.sampled_from([1, 2, 3]))
    family = draw(
        st.sampled_from(["llama", "qwen2", "phi3", "nemotron", "gemma2", "mixtral", "qwen3_moe", "deepseek_v3"])
    )
    config = {"model_type": family, "num_hidden_layers": draw(st.integers(1, 5)), "hidden_size": 5}
    config |= {"num_attention_heads": groups * per_group, "num_key_value_heads": groups}
    config |= {"head_dim": draw(st.sampled_from([2, 6])), "intermediate_size": draw(st.sampled_from([12, 24]))}
    config |= {"vocab_size": draw(st.integers(1, 300)), "tie_word_embeddings": draw(st.booleans())}
    config |= {"num_local_experts": draw(st.sampled_from([2, 3, 4])), "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": 12, "first_k_dense_replace": draw(st.integers(0, 2))}
    config |= {"mlp_only_layers": draw(st.sampled_from([[], [0]])), "n_group": 1, "topk_group": 1}
    config |= {"q_lora_rank": 3, "kv_lora_rank": 7, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3}
    config |= {"num_nextn_predict_layers": 0}  # which NeMo 2 could not hold
    return config | dict.fromkeys(["attention_bias", "mlp_bias"], family == "llama" and draw(st.booleans()))


@st.composite
def layouts(draw, model):
    allowed, layers = allowed_sizes(model), model.facts.num_hidden_layers
    layout = {axis: draw(st.sampled_from(sizes[::-1])) for axis, sizes in allowed.items()}
    layout |= {"to": draw(st.sampled_from(FORMATS)), "vocab_multiple": draw(st.sampled_from([1, 7, 128]))}
    if layout["to"] == "nemo2" and model.facts.num_key_value_heads % layout["tp"]:
        layout["tp"] = 1
    if layout["to"] == "megatron-ranks" and "etp" in layout:
        layout["etp"] = math.gcd(layout["etp"], layout["tp"])
    if layers > 2 and draw(st.booleans()):
        first = draw(st.integers(1, layers - 2))
        layout |= {"pp": 3, "first_stage_layers": first, "last_stage_layers": draw(st.integers(1, layers - first - 1))}
    return layout


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(configs(), st.data())
def test_any_chain_of_reshardings_returns_the_original_bits(tmp_path_factory, config, data):
    work = tmp_path_factory.mktemp("chain")
    folder = source = random_bits(work / "source", config, finite=False)
    for step, layout in enumerate(data.draw(st.lists(layouts(model_of(config)), min_size=2, max_size=3))):
        if folder != source and read_json(folder / "ckptflow.json")["recipe"]["to"] == layout["to"]:
            layout["layers"] = config["num_hidden_layers"]  # so that uneven stages are not inherited
        folder = made(folder, work / str(step), validate="none", allow=["different-arithmetic", "non-finite"], **layout)
    assert_same_weights(made(folder, work / "back", to="hf", validate="none", allow="non-finite"), source)
    assert read_json(work / "back" / "config.json") == config


def test_the_uneven_split_that_a_refusal_advises_works():
    for layers, pp, fewest in itertools.product([3, 4, 10, 28, 61, 94], range(2, 17), [1, 3]):
        if pp - 1 + fewest <= layers and (layers % pp or layers // pp < fewest):
            with pytest.raises(BadInputError) as refusal:
                stage_layers(layers, Layout(pp=pp), fewest)
            first, last = map(int, re.findall(r"-stage-layers (\d+)", str(refusal.value)))
            stages = stage_layers(layers, Layout(pp=pp, first_stage_layers=first, last_stage_layers=last), fewest)
            assert len(stages[0]) >= fewest
            assert ([layer for stage in stages for layer in stage], len(stages)) == (list(range(layers)), pp)


def test_deepseeks_61_layers_go_over_8_stages(tmp_path, out):
    source = random_bits(tmp_path / "source", TINY_MIXTRAL | {"model_type": "mistral", "num_hidden_layers": 61})
    refuses(
        "allows --pp 1, 61, or --pp 8 --first-stage-layers 7 --last-stage-layers 6", source, out, to="megatron", pp=8
    )
    run(source, out, to="megatron-ranks", pp=8, first_stage_layers=7, last_stage_layers=6)
    states = [load_rank(out, f"00_00{stage}")["model"] for stage in range(8)]
    assert [sum(name.endswith("fc2.weight") for name in state) for state in states] == [7, 8, 8, 8, 8, 8, 8, 6]


def test_each_expert_rank_numbers_its_experts_from_zero(tmp_path, out):
    source = random_bits(tmp_path / "source", TINY_MIXTRAL)
    second = load_rank(made(source, out, to="megatron-ranks", ep=2), "00_001")["model"]
    ours = {local: second[f"decoder.layers.1.mlp.experts.local_experts.{local}.linear_fc2.weight"] for local in (0, 1)}
    name = "model.layers.1.block_sparse_moe.experts.{}.w2.weight"
    assert_same_weights(ours, {local: weights(source)[name.format(2 + local)] for local in (0, 1)})


def test_experts_have_a_tensor_parallel_size_of_their_own(tmp_path, out):
    source = random_bits(tmp_path / "source", TINY_MIXTRAL)
    result = run(source, out, to="megatron-ranks", tp=2, ep=4, etp=1)
    assert "--expert-tensor-parallel-size 1" in result.how_to_load
    assert sorted(path.name[8:] for path in (out / "release").iterdir()) == ["00_000", "00_002", "01_001", "01_003"]
    ours = load_rank(out, "01_003")["model"]["decoder.layers.1.mlp.experts.local_experts.0.linear_fc2.weight"]
    assert_same_weights({"": ours}, {"": weights(source)["model.layers.1.block_sparse_moe.experts.3.w2.weight"]})
    assert run(out, tmp_path / "kept", ep=2).etp == 1
    assert_same_weights(made(out, tmp_path / "back", to="hf"), source)


@pytest.mark.parametrize("to", FORMATS)
def test_the_experts_follow_tp_as_far_as_they_can_and_inspect_shows_it(tmp_path, capsys, to):
    for width, etp in {6: 2, 5: 1}.items():
        source = random_bits(tmp_path / f"source{width}", TINY_MIXTRAL | {"intermediate_size": width})
        out = tmp_path / f"out{width}"
        assert run(source, out, to=to, tp=2).etp == etp
        cli(["inspect", str(out)])
        assert f"TP 2, PP 1, ETP {etp}" in capsys.readouterr().out


def test_uneven_stages_of_a_hybrid_count_whole_layers(tmp_path, out):
    source = made(case("qwen3_5_text") / "hf", tmp_path / "source", to="megatron-ranks", pp=2, first_stage_layers=1)
    assert "--decoder-first-pipeline-num-layers 2" in run(source, out).how_to_load


def test_grouped_experts_stay_grouped(fixtures, tmp_path, out):
    grouped = fixtures / "mixtral-ranks-tp2-pp2"
    result = run(grouped / "checkpoint", out, tp=1, pp=1, ep=2)
    assert "decoder.layers.1.mlp.experts.linear_fc1.weight1" in load_rank(out, "00_001")["model"]
    assert "--moe-grouped-gemm" in result.how_to_load
    assert_same_weights(made(out, tmp_path / "back", to="hf"), grouped / "hf")


def test_impossible_layouts_are_refused_with_the_sizes_that_work(tmp_path, llama, out):
    source = random_bits(tmp_path / "source", TINY_MIXTRAL | {"intermediate_size": 5})
    refuses("EP 3 does not divide the 4 experts. This model allows --ep 1, 2, 4", source, out, to="bridge", ep=3)
    refuses("ETP 2 does not divide an expert's intermediate size, 5.*--etp 1, 5\\.", source, out, to="nemo2", etp=2)
    refuses("Rank files cannot hold ETP 5 with TP 2", source, out, to="megatron-ranks", tp=2, etp=5)
    refuses("ETP 2 needs a model with experts", llama, out, to="megatron", tp=2, etp=2)
    refuses("--etp does not apply to hf", source, out, etp=5)
    refuses("ETP 2 would cut experts with biases.*--etp 1\\.", case("gpt_oss") / "hf", out, to="bridge", tp=2, etp=2)
    refuses("PP 4 does not divide the 2 layers", case("qwen3_5_text") / "hf", out, to="bridge", pp=4)
    refuses("2 key/value heads, as NeMo 2 needs. This model allows --tp 1, 2\\.", llama, out, to="nemo2", tp=4)
    refuses("EP 2 needs a model with experts", llama, out, to="megatron", ep=2)
    edit_args(ranks := made(source, tmp_path / "ranks", to="megatron-ranks"), expert_tensor_parallel_size=2)
    refuses("Rank files cannot hold ETP 2 with TP 1", ranks, out, to="hf")


@pytest.mark.parametrize(("tp", "multiple", "rows"), [(1, 128, 128), (2, 128, 128), (2, 20, 60), (4, 1, 26)])
def test_the_vocabulary_is_padded_to_the_multiple_times_tp(llama, out, tp, multiple, rows):
    saved = load_rank(made(llama, out, to="megatron-ranks", tp=tp, vocab_multiple=multiple), "00")
    assert len(saved["model"]["output_layer.weight"]) == rows
    assert (saved["args"].padded_vocab_size, saved["args"].make_vocab_size_divisible_by) == (rows * tp, multiple)


def test_an_unknown_vocabulary_can_be_padded_further(llama, tmp_path, out):
    shutil.rmtree((ranks := made(llama, tmp_path / "ranks", to="megatron-ranks")) / "huggingface")
    edit_args(ranks, vocab_size=None)
    wider = made(ranks, tmp_path / "wider", tp=4)
    assert len(load_rank(made(wider, tmp_path / "narrow", tp=1), "00")["model"]["output_layer.weight"]) == 128
    refuses("vocab_size.*--config", wider, out, to="hf")
    assert "counts all 128 rows" in run(wider, tmp_path / "nemo", to="nemo2").report.warnings[0]
    assert_same_weights(made(wider, out, to="hf", config=llama / "config.json"), llama)
