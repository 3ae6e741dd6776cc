"""What surrounds the weights is right too: stop ids, rope, context length, trained rows and tokenizers."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tiktoken
import torch
import transformers
import yaml
from transformers.convert_slow_tokenizer import TikTokenConverter

from ckptflow.families.common.registry import in_both_spellings
from support import families
from support.jobs import made, refuses, run
from support.llama_formats import plain_llama
from support.models import assert_same_weights, edit_json, load_strictly, logits, read_json, weights
from support.training_runs import word_tokenizer, write_bridge, write_megatron

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

LLAMA3 = {"rope_type": "llama3", **families.LLAMA3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
TEXT = "It's the quick brown fox,  12345 times.\nNaïve?"


def tiny(folder, name="llama", **changes):
    return load_strictly(families.make(name, folder, tie_word_embeddings=False, **changes).folder)


def stops(folder):
    ids = load_strictly(folder).generation_config.eos_token_id
    return ids if isinstance(ids, list) else [ids]


def test_a_bridge_run_stops_at_its_tokenizers_end_token(tmp_path, out):
    write_bridge(tiny(tmp_path / "hf"), tmp_path / "run", word_tokenizer(end=70))
    assert stops(made(tmp_path / "run", out, to="hf")) == [70]


@pytest.mark.parametrize("has_generation_config", [True, False])
@pytest.mark.parametrize("is_given", [True, False])
def test_the_end_token_joins_the_stop_ids(tmp_path, out, has_generation_config, is_given):
    tiny(source := tmp_path / "hf")
    word_tokenizer(end=70).save_pretrained(tmp_path / "words" if is_given else source)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    assert stops(made(source, out, tokenizer=tmp_path / "words" if is_given else None)) == [2, 70]


def test_stop_ids_that_are_right_stay_as_they_are(tmp_path, out):
    tiny(source := tmp_path / "hf")
    word_tokenizer().save_pretrained(source)
    made(source, out)
    assert all(read_json(out / name) == read_json(source / name) for name in ("config.json", "generation_config.json"))


@pytest.mark.parametrize(
    ("scaling", "args"),
    [
        (LLAMA3, {"rope_scaling": LLAMA3}),
        (YARN, {"rope_scaling": json.dumps(YARN)}),
        ({"type": "linear", "factor": 2.0}, {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ({"type": "dynamic", "factor": 2.0}, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        (LLAMA3, {"rope_scaling_type": "llama3", "rope_scaling_factor": 32.0, **families.LLAMA3}),
        (
            YARN,
            {"position_embedding_type": "yarn", "yarn_rotary_scaling_factor": 4.0}
            | {"yarn_original_max_position_embeddings": 24},
        ),
    ],
)
def test_a_rope_scaling_is_read_in_each_trainers_spelling(tmp_path, scaling, args):
    length = 131072 if scaling is LLAMA3 else 96
    model = tiny(source := tmp_path / "hf", rope_scaling=scaling, max_position_embeddings=length)
    write_megatron(model, tmp_path / "run", **args)
    for name, config in {"derived": None, "given": source / "config.json"}.items():
        out = made(tmp_path / "run", tmp_path / name, to="hf", config=config)
        assert torch.equal(logits(out), logits(source))
        assert read_json(out / "config.json")["rope_parameters"]["factor"] == scaling["factor"]


def test_a_rope_scaling_without_its_values_is_refused(tmp_path, out):
    write_megatron(tiny(tmp_path / "hf"), tmp_path / "run", rope_scaling="yarn")
    refuses("rope scaling 'yarn', but not its factor", tmp_path / "run", out, to="hf")


@pytest.mark.parametrize("framework", ["megatron", "bridge"])
@pytest.mark.parametrize(("trained_at", "length"), [(32, 96), (512, 512)])
def test_a_run_may_lengthen_the_context_and_does_not_shorten_it(tmp_path, out, framework, trained_at, length):
    model, folder = tiny(tmp_path / "hf"), tmp_path / "run"
    if framework == "bridge":
        write_bridge(model, folder, word_tokenizer(), seq_length=trained_at)
    else:
        write_megatron(model, folder, seq_length=trained_at, max_position_embeddings=trained_at)
    model.config.save_pretrained(folder / "huggingface")
    assert read_json(made(folder, out, to="hf") / "config.json")["max_position_embeddings"] == length


@pytest.mark.parametrize("is_given", [True, False])
def test_rows_that_the_tokenizer_has_tokens_for_are_no_padding(tmp_path, out, is_given):
    model, words, folder = tiny(tmp_path / "hf"), word_tokenizer(98), tmp_path / "run"
    words.add_tokens(["<plan>", "</plan>", "<tool>"], special_tokens=True)
    write_megatron(model, folder, vocab_size=None)
    base = tmp_path / "base" if is_given else folder / "huggingface"
    words.save_pretrained(base)
    shutil.copy(tmp_path / "hf" / "config.json", base)
    edit_json(base / "config.json", vocab_size=98)
    made(folder, out, to="hf", **({"config": base, "tokenizer": base} if is_given else {}))
    assert_same_weights(out, tmp_path / "hf")
    assert torch.equal(logits(out), logits(tmp_path / "hf"))


def test_tokens_without_rows_are_refused(tmp_path, out):
    tiny(source := tmp_path / "hf")
    (words := word_tokenizer()).add_tokens(["<plan>"])
    words.save_pretrained(tmp_path / "words")
    padded = made(source, tmp_path / "padded", to="megatron")
    refuses("102 tokens.*only 101.*--allow tokenizer-mismatch", padded, out, to="hf", tokenizer=tmp_path / "words")
    result = run(padded, out, to="hf", tokenizer=tmp_path / "words", allow="tokenizer-mismatch")
    assert result.report.allowed == read_json(out / "ckptflow.json")["report"]["allowed"] == ["tokenizer-mismatch"]


def test_an_edited_or_derived_config_has_both_spellings_of_rope(tmp_path):
    write_megatron(tiny(source := tmp_path / "hf"), tmp_path / "run")
    assert "rope_theta" not in read_json(source / "config.json")
    for folder in (made(source, tmp_path / "cut", layers=2), made(tmp_path / "run", tmp_path / "derived", to="hf")):
        config = read_json(folder / "config.json")
        assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 5000


@pytest.mark.parametrize("model_type", ["gemma3", "gpt_oss", "gpt_neox", "modernbert", "phi3", "qwen2_5_vl", "olmo3"])
def test_either_spelling_alone_gives_the_same_rope(model_type):
    def without_new(config):
        kept = {name: part for name, part in config.items() if name != "rope_parameters"}
        return {name: without_new(part) if isinstance(part, dict) else part for name, part in kept.items()}

    config = transformers.AutoConfig.for_model(model_type)
    rope = config.get_text_config().rope_parameters
    for kind in rope.values() if "full_attention" in rope else [rope]:
        kind["rope_theta"] = 1234.0
    both = json.dumps(in_both_spellings(config.to_dict()))
    for spelled in (json.loads(both), without_new(json.loads(both))):
        found = type(config).from_dict(spelled).get_text_config().rope_parameters
        assert "1234" in str(found)
        assert found == rope or model_type == "olmo3"


def test_megatrons_flags_name_a_tokenizer_that_transformers_4_loads(tmp_path, out):
    tiny(source := tmp_path / "hf")
    word_tokenizer().save_pretrained(source)
    named = run(source, out, to="megatron").how_to_load.rpartition("--tokenizer-model ")[2].strip("\"'")
    assert read_json(out / named / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert transformers.AutoTokenizer.from_pretrained(named).encode("<5> <9>") == [5, 9]


def test_gemma_3_has_the_window_of_the_current_bridge(tmp_path, out):
    families.make("gemma3_text", source := tmp_path / "hf")
    assert "Bridge 0.4 or later" in " ".join(run(source, out, to="bridge").report.warnings)
    assert yaml.safe_load((out / "iter_0000000" / "run_config.yaml").read_text())["model"]["window_size"] == 3
    shutil.rmtree(out / "huggingface")
    assert read_json(made(out, tmp_path / "back", to="hf") / "config.json")["sliding_window"] == 3


def test_gemma_2_slides_in_the_odd_layers_in_nemo(tmp_path, out):
    families.make("gemma2", usual := tmp_path / "usual")
    refuses("odd layers.*up to 3 tokens.*--allow different-arithmetic", usual, out, to="nemo2")
    kinds = ["full_attention", "sliding_attention"] * 2
    families.make("gemma2", odd := tmp_path / "odd", layer_types=kinds)
    shutil.rmtree(made(odd, out, to="nemo2") / "huggingface")
    assert read_json(made(out, tmp_path / "back", to="hf") / "config.json")["layer_types"] == kinds


def test_groups_that_megatron_ranks_otherwise_are_refused_on_the_way_in_and_after_training(tmp_path, out):
    families.make("deepseek_v3", source := tmp_path / "hf", num_experts_per_tok=3)
    refuses("best 3 scores.*--allow different-arithmetic", source, out, to="megatron")
    there = made(source, tmp_path / "there", to="megatron", allow="different-arithmetic")
    assert_same_weights(made(there, tmp_path / "back", to="hf"), source)
    (there / "release").rename(there / "iter_0000010")
    (there / "latest_checkpointed_iteration.txt").write_text("10")
    assert not run(there, tmp_path / "resharded", tp=2).report.allowed
    refuses("best 3 scores", there, out, to="hf")


def as_meta(tmp_path, vocab_size, raw):
    meta = made(plain_llama(tmp_path / "hf", vocab_size=vocab_size), tmp_path / "meta", to="meta")
    shutil.rmtree(meta / "huggingface")
    (meta / "tokenizer.model").write_bytes(raw)
    return meta


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_metas_sentencepiece_model_becomes_a_tokenizer(tmp_path, out, kind):
    options = {"model_type": kind, "byte_fallback": True, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9), model_writer=(raw := io.BytesIO()), vocab_size=310, **options
    )
    made(as_meta(tmp_path, 320, raw.getvalue()), out, to="hf")
    own = sentencepiece.SentencePieceProcessor(model_proto=raw.getvalue())
    assert transformers.AutoTokenizer.from_pretrained(out).encode(TEXT) == own.encode(TEXT, add_bos=True)
    assert stops(out) == [own.eos_id()]


def test_llama_3s_ranks_become_a_tokenizer_with_its_special_tokens(tmp_path, out):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"ow", b"12"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    raw = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    made(as_meta(tmp_path, 261 + 256, raw), out, to="hf")
    own = tiktoken.Encoding("own", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={})
    words = transformers.AutoTokenizer.from_pretrained(out)
    assert words.encode(TEXT + "<|eot_id|>") == [261, *own.encode(TEXT), 270]
    assert (len(words), stops(out)) == (weights(out)["lm_head.weight"].shape[0], [262, 269, 270])


def test_a_raw_tokenizer_that_is_none_is_refused(tmp_path, out):
    refuses("cannot convert tokenizer.model.*--allow no-tokenizer", as_meta(tmp_path, 64, b"\nx"), out, to="hf")


def test_the_config_of_a_quantised_release_describes_a_run_in_floats(tmp_path, out):
    write_megatron(tiny(source := tmp_path / "hf"), tmp_path / "run")
    edit_json(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert "quantization_config" not in read_json(made(tmp_path / "run", out, to="hf", config=source) / "config.json")
