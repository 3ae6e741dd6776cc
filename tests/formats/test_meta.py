"""Meta's and Mistral's consolidated files, read from what their code saved and written for it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ckptflow.formats.meta.names import FOR_LLAMA_2
from ckptflow.formats.meta.params_json import WidthFormula
from support.jobs import made, refuses, run, snapshot
from support.llama_formats import SCALED, copy_of, other_family, plain_llama, unpack
from support.models import assert_same_weights, edit_json, logits, read_json, weights

CASES = {"llama2-2shards": 2, "llama3-2shards": 2, "llama31-1shard": 1}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return unpack("meta", tmp_path_factory.mktemp("meta"))


@pytest.fixture
def source(samples, tmp_path):
    return copy_of(samples / "llama3-2shards" / "checkpoint", tmp_path)


def shard(folder, rank=0):
    return torch.load(folder / f"consolidated.{rank:02d}.pth", weights_only=True)


def edit_shard(folder, rank, changes):
    torch.save(shard(folder, rank) | changes, folder / f"consolidated.{rank:02d}.pth")


@pytest.mark.parametrize("case", CASES)
def test_the_samples_become_their_hugging_face_twins(samples, out, case):
    result = run(samples / case / "checkpoint", out, to="hf")
    assert_same_weights(out, samples / case / "hf")
    torch.testing.assert_close(
        logits(out), load_file(samples / case / "logits.safetensors")["logits"], atol=1e-5, rtol=0
    )
    ours, theirs = (read_json(folder / "config.json") for folder in (out, samples / case / "hf"))
    assert ours["max_position_embeddings"] == theirs["max_position_embeddings"]
    assert ("rope.freqs" in result.report.model_dump_json()) == (case == "llama2-2shards")


@pytest.mark.parametrize(("case", "ranks"), CASES.items())
def test_the_shards_are_those_that_metas_code_saved(samples, tmp_path, out, case, ranks):
    """Llama 2's embedding axis is remembered through one file, which cannot show it."""
    saved = samples / case / "checkpoint"
    start = made(saved, tmp_path / "one", tp=1) if case == "llama2-2shards" else samples / case / "hf"
    run(start, out, to="meta", tp=ranks, unit_size=20_000)
    for rank in range(ranks):
        expected = {name: tensor for name, tensor in shard(saved, rank).items() if name != "rope.freqs"}
        assert_same_weights(shard(out, rank), expected)
    assert read_json(out / "params.json").get("rope_theta") == read_json(saved / "params.json").get("rope_theta")


def test_a_tied_model_returns_with_its_config_and_side_files(tmp_path, out):
    start = plain_llama(tmp_path / "llama", torch.bfloat16, tie_word_embeddings=True)
    (start / "tokenizer.model").write_bytes(b"pieces")
    run(start, out, to="meta", tp=4)
    assert torch.equal(shard(out, 3)["output.weight"], weights(start)["model.embed_tokens.weight"][75:])
    assert (out / "tokenizer.model").read_bytes() == b"pieces"
    back = made(out, tmp_path / "back", to="hf")
    assert read_json(back / "config.json") == read_json(start / "config.json")
    assert snapshot(back) | {"config.json": b""} == snapshot(start) | {"config.json": b""}


def test_llama_2_is_known_by_its_vocabulary(tmp_path, out):
    start = plain_llama(tmp_path / "llama", vocab_size=32000, rope_theta=10000.0, num_hidden_layers=1)
    assert "Llama 2" in run(start, out, to="meta", tp=2).how_to_load
    assert shard(out)["tok_embeddings.weight"].shape == (32000, 24)
    params = read_json(out / "params.json")
    assert (params["vocab_size"], "rope_theta" in params) == (-1, False)


def test_layers_dtype_and_the_tokenizer(samples, source, tmp_path, out):
    (source / "tokenizer.model").write_bytes(b"ranks")
    (source / "checklist.chk").write_text("sums")
    options = {"layers": "1-1", "dtype": "fp32"}
    run(source, out, **options)
    assert {path.name for path in out.glob("*.*")} - {"ckptflow.json"} == {
        *("consolidated.00.pth", "consolidated.01.pth", "params.json", "tokenizer.model")
    }
    back = made(
        made(out, tmp_path / "megatron", to="megatron", tp=2, allow="no-tokenizer"),
        tmp_path / "back",
        to="hf",
        allow="no-tokenizer",
    )
    assert_same_weights(back, made(samples / "llama3-2shards" / "hf", tmp_path / "cut", **options))
    assert (back / "tokenizer.model").read_bytes() == b"ranks"
    assert not any(FOR_LLAMA_2.encode() in content for content in snapshot(tmp_path / "megatron").values())


def test_copies_of_a_norm_may_differ_in_their_last_bit_only(samples, source, tmp_path, out):
    name = "layers.1.ffn_norm.weight"
    norm = shard(source)[name].clone()
    norm.view(torch.int16)[3] += 1
    edit_shard(source, 1, {name: norm})
    warnings = run(source, tmp_path / "near", to="hf").report.warnings
    assert any(f"{name} is not equal to its copy in consolidated.01.pth: 1 of 64" in text for text in warnings)
    assert_same_weights(tmp_path / "near", samples / "llama3-2shards" / "hf")
    edit_shard(source, 1, {name: norm * 2})
    out.parent.mkdir()
    refuses(name, source, out, to="hf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "consolidated.01.pth").unlink(), "has 1 of the consolidated files, but the model needs 2"),
        (lambda at: (at / "consolidated.00.pth").unlink(), "without a gap"),
        (lambda at: (at / "consolidated.01.pth").write_bytes(b"version https://git-lfs"), "LFS pointer"),
        (lambda at: (at / "consolidated.safetensors").touch(), "both consolidated.safetensors and"),
        (lambda at: edit_shard(at, 1, {"output.weight": torch.zeros(2, 64)}), "not shards of one.*output.weight"),
        (lambda at: [edit_shard(at, rank, {"a.lora": torch.ones(2, 2)}) for rank in (0, 1)], "no place for a.lora"),
        (lambda at: (at / "params.json").unlink(), "has no params.json"),
        (lambda at: edit_json(at / "params.json", multiple_of=256), "w1.weight has the shape"),
        (lambda at: edit_json(at / "params.json", n_layers=1), "no place for layers.1"),
        (
            lambda at: edit_json(at / "params.json", n_heads="8"),
            "params.json, n_heads is .8., but should be a valid integer",
        ),
        (lambda at: edit_json(at / "params.json", use_scaled_rope="no"), "use_scaled_rope is .no., but"),
        (lambda at: edit_json(at / "params.json", moe={"num_experts": 8}), "has moe = "),
    ],
)
def test_a_broken_source_is_refused(source, out, damage, message):
    damage(source)
    refuses(message, source, out, to="hf")


def test_an_unstated_theta_is_not_guessed_where_the_loaders_differ(samples, tmp_path, out):
    source = copy_of(samples / "llama31-1shard" / "checkpoint", tmp_path)
    edit_json(source / "params.json", remove=["rope_theta", "use_scaled_rope"])
    refuses("has no rope_theta", source, out, to="hf")
    run(source, out, to="hf", config=samples / "llama31-1shard" / "checkpoint" / "params.json")
    assert read_json(out / "config.json")["rope_scaling"] == SCALED


def test_a_given_config_must_agree_with_params(samples, tmp_path, out):
    case, config = samples / "llama31-1shard", tmp_path / "config.json"
    fields = read_json(case / "hf" / "config.json")
    config.write_text(json.dumps(fields | {"rms_norm_eps": 1e-6}))
    refuses("rms_norm_eps is 1e-06 in --config, but 1e-05", case / "checkpoint", out, to="hf", config=config)
    fields["rope_parameters"]["factor"] = 32.0  # as for Llama 3.2
    config.write_text(json.dumps(fields))
    assert read_json(made(case / "checkpoint", out, to="hf", config=config) / "config.json") == fields


@pytest.mark.parametrize("file", ["consolidated.safetensors", "consolidated.00.pth"])
def test_mistrals_variant(tmp_path, out, file):
    twin = other_family(tmp_path / "twin", "mistral", head_dim=8, sliding_window=4, rope_theta=1e6)
    renames = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
    renames |= {"post_attention_layernorm": "ffn_norm", "mlp": "feed_forward", "self_attn": "attention"}
    renames |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"} | {f"{x}_proj": f"w{x}" for x in "qkvo"}
    tensors = {}
    for name, tensor in weights(twin).items():
        for old, new in renames.items():
            name = name.replace(old, new)
        is_rotated = name.endswith(("wq.weight", "wk.weight"))
        tensors[name] = tensor.view(-1, 2, 4, 48).transpose(1, 2).reshape(-1, 48) if is_rotated else tensor
    (source := tmp_path / "source").mkdir()
    (save_file if file.endswith("safetensors") else torch.save)(tensors, source / file)
    params = {"dim": 48, "n_layers": 2, "head_dim": 8, "hidden_dim": 56, "n_heads": 4, "n_kv_heads": 2}
    params |= {"norm_eps": 1e-6, "vocab_size": 100, "rope_theta": 1e6, "sliding_window": "4"}
    (source / "params.json").write_text(json.dumps(params))
    (source / "config.json").write_bytes((twin / "config.json").read_bytes())
    words = {"config": {"pattern": r"\S+|\s"}, "vocab": [{"token_bytes": code} for code in ("YQ==", "Yg==", "YWI=")]}
    words["special_tokens"] = [{"rank": at, "token_str": text} for at, text in enumerate(("<unk>", "<s>", "</s>"))]
    (source / "tekken.json").write_text(json.dumps(words))

    refuses("sliding_window = 4, head_dim = 8", source, out)
    run(source, out, to="hf")
    assert_same_weights(out, twin)
    assert torch.equal(logits(out), logits(twin))
    assert (read_json(out / "config.json")["model_type"], (out / "tekken.json").exists()) == ("mistral", True)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("abb") == [1, 5, 4]


def test_hugging_face_weights_beside_them_come_first(samples, source, out):
    for path in (samples / "llama31-1shard" / "hf").iterdir():
        (source / path.name).write_bytes(path.read_bytes())
    assert_same_weights(made(source, out), samples / "llama31-1shard" / "hf")


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"head_dim": 4}, {}, "cannot express this model's head_dim = 4"),
        ({"attention_bias": True}, {}, "qkv_bias = True, attention_bias = True"),
        ({"mlp_bias": True}, {}, "mlp_bias = True"),
        ({"rope_scaling": SCALED | {"factor": 32.0}, "max_position_embeddings": 9000}, {}, "rope_scaling = llama3"),
        ({}, {"tp": 8}, "does not divide num_key_value_heads = 4, vocab_size = 100.*--tp 1, 2, 4"),
        ({"vocab_size": 101}, {"tp": 2}, "vocab_size = 101"),
        ({}, {"pp": 2}, "--pp does not apply to meta"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(tmp_path, out, fields, options, message):
    refuses(message, plain_llama(tmp_path / "llama", **fields), out, to="meta", **options)


@pytest.mark.parametrize("to", ["meta", "mindspore"])
@pytest.mark.parametrize(
    ("family", "field"), [("qwen3", "qk_norm"), ("mixtral", "num_experts"), ("gemma", "hidden_act")]
)
def test_other_families_are_refused_by_field(tmp_path, out, to, family, field):
    refuses(f"cannot express.*{field} = ", other_family(tmp_path / "model", family, head_dim=12), out, to=to)


def test_any_feed_forward_size_can_be_stated():
    assert WidthFormula.giving(11008, 4096) == WidthFormula(256, None)
    assert WidthFormula.giving(28672, 8192).ffn_dim_multiplier == 1.3
    for dim in (48, 576, 16384):
        for size in range(1, 60000, 131):
            found = WidthFormula.giving(size, dim)
            hidden = int((found.ffn_dim_multiplier or 1) * int(2 * 4 * dim / 3))
            assert found.multiple_of * ((hidden + found.multiple_of - 1) // found.multiple_of) == size
