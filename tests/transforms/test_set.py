"""--set, judged by what transformers makes of the output."""

import pytest
import torch
import transformers
from pydantic import ValidationError

from ckptflow import Recipe
from ckptflow.cli.app import run as cli
from ckptflow.transforms.setting.sizes import flattened, following
from support import current, families, nemo
from support.jobs import made, refuses, run, snapshot
from support.models import (
    IDS,
    assert_same_weights,
    edit_json,
    load_strictly,
    logits,
    make_llama,
    read_json,
    save_random,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
SMALL = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 90}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("source") / "llama")


def with_end_token(folder, end):
    (folder / "tokenizer_config.json").write_text("{}")
    edit_json(folder / "tokenizer_config.json", eos_token="<e>", added_tokens_decoder={str(end): {"content": "<e>"}})


def test_each_way_to_give_fields_is_the_same_recipe():
    ways = [["b=1e-5", "a = [1, 2]", "c=silu", "d=True"], {"d": True, "c": "silu", "a": [1, 2], "b": 0.00001}]
    found = {Recipe(source="a", destination="b", set=way).set for way in ways}
    assert found == {("a=[1,2]", "b=1e-05", "c=silu", "d=true")}
    assert Recipe(source="a", destination="b", set={"a": "true"}).set == ('a="true"',)


@pytest.mark.parametrize("given", ["eos_token_id", "=2", "a=", "a={b:1}", "a=NaN", ["a=1", "a=2"]])
def test_what_is_no_assignment_is_refused(given):
    with pytest.raises(ValidationError):
        Recipe(source="a", destination="b", set=given)


def test_the_config_changes_the_weights_stay_and_the_job_is_another(llama, out):
    with_end_token(llama, 2)
    command = ["convert", str(llama), str(out), "--direct", "--set", "eos_token_id=[7,9]"]
    assert cli([*command, "--set", "max_position_embeddings=512", "--set", "temperature=0.5"]) == 0
    model, record = load_strictly(out), read_json(out / "ckptflow.json")
    assert (model.config.eos_token_id, model.config.max_position_embeddings) == ([7, 9], 512)
    assert (model.generation_config.eos_token_id, model.generation_config.temperature) == ([7, 9], 0.5)
    assert_same_weights(out, llama)
    assert record["recipe"]["set"] == ["eos_token_id=[7,9]", "max_position_embeddings=512", "temperature=0.5"]
    assert all(text in str(record["report"]["warnings"]) for text in ("does not stop at 2", "do_sample"))
    assert run(llama, out, set=record["recipe"]["set"][::-1]).up_to_date
    refuses("another recipe", llama, out, set="eos_token_id=7")


def test_a_value_that_a_field_has_already_changes_nothing(source, tmp_path, out):
    assert snapshot(made(source, out, set={"hidden_size": 40, "num_attention_heads": 8})) == snapshot(
        made(source, tmp_path / "plain")
    )


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("fields", "rope"),
    [
        ({"rope_theta": 70}, {"rope_theta": 70.0}),
        ({"rope_parameters.rope_theta": 70}, {"rope_theta": 70.0}),
        ({"rope_scaling": YARN}, YARN),
        ({"rope_scaling.type": "linear", "rope_scaling.factor": 2}, {"rope_type": "linear", "factor": 2.0}),
    ],
)
def test_rope_changes_in_both_spellings(llama, out, fields, rope, is_old):
    if is_old:
        edit_json(llama / "config.json", ["rope_parameters"], rope_theta=5000.0, rope_scaling=None)
    rope = {"rope_type": "default", "rope_theta": 5000.0} | rope
    right = transformers.LlamaForCausalLM.from_pretrained(
        made(llama, out.with_name("plain")), config=config_with(llama, rope)
    )
    made(llama, out, set=fields)
    for spelling in ([], ["rope_parameters"]):
        edit_json(out / "config.json", spelling)
        assert torch.equal(logits(out), right(torch.tensor([IDS])).logits[0])
    assert not torch.equal(logits(out), logits(llama))


def config_with(folder, rope):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.rope_parameters = rope
    return config


def test_a_nested_config_follows_and_a_tower_is_named(tmp_path, out):
    fields = {"eos_token_id": 7, "max_position_embeddings": 77, "rope_theta": 70, "vision_config.layer_norm_eps": 0.5}
    config = current.load(made(current.case("gemma3") / "hf", out, set=fields)).config
    text = config.text_config
    assert (config.eos_token_id, text.eos_token_id, text.max_position_embeddings) == (7, 7, 77)
    assert (text.rope_parameters["full_attention"]["rope_theta"], config.vision_config.layer_norm_eps) == (70, 0.5)
    assert text.rope_parameters["sliding_attention"]["rope_theta"] != 70
    refuses("has the shape", current.case("gemma3") / "hf", tmp_path / "no", set="vision_config.intermediate_size=7")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("hidden_size=64", r"--set hidden_size=64: .* has the shape .* would need"),
        ("vocab_size=100", "embed_tokens.weight has the shape"),
        ("num_hidden_layers=2", "would not use model.layers.2.*--layers"),
        ("attention_bias=true", "The weights have no .*bias"),
        ("tie_word_embeddings=true", "would not use lm_head"),
        (["num_attention_heads=4", "num_key_value_heads=1", "head_dim=12"], "laid out for the num_attention_heads"),
        ("eos_token=2", "no field eos_token. Did you mean eos_token_id"),
        ("text_config.eos_token_id=2", "no part text_config"),
        ("eos_token_id=two", "must be a token's number"),
        ("pad_token_id=101", "the last id is 100"),
        ("max_position_embeddings=8k", "must be a whole number"),
        ("max_position_embeddings=1.5", "must be a whole number"),
        ("max_position_embeddings=null", "must be a whole number"),
        ("max_position_embeddings=0", "max_position_embeddings is 0"),
        ("use_cache=1", "true or false"),
        ("hidden_act=sillu", "sillu"),
        ("torch_dtype=float16", "Use --dtype"),
        ("model_type=mistral", "--config"),
        ("rope_scaling.factor=2", "needs a rope_type"),
        ("rope_scaling.facter=2", "has no facter"),
        (["eos_token_id=3", "generation_config.eos_token_id=4"], "same field"),
    ],
)
def test_refusals_name_the_field(source, out, fields, cause):
    refuses(cause, source, out, set=fields)


def test_a_model_of_no_family_is_judged_by_transformers(tmp_path, out):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 8, "vocab_size": 40}
    transformers.OPTForCausalLM(transformers.OPTConfig(**sizes)).save_pretrained(opt := tmp_path / "opt")
    refuses("embed_positions.weight has the shape", opt, out, set="max_position_embeddings=9")
    refuses("laid out for the num_attention_heads", opt, out, set="num_attention_heads=4")
    assert load_strictly(made(opt, out, set="dropout=0")).config.dropout == 0


def test_a_model_with_its_own_code_takes_only_what_no_shape_depends_on(llama, out):
    edit_json(llama / "config.json", model_type="own", architectures=["Own"], auto_map={"AutoModel": "m.Own"}, rank=4)
    refuses("own code could tell whether the weights depend on rank", llama, out, set="rank=8")
    made(llama, out, set="max_position_embeddings=8")
    assert read_json(out / "config.json")["max_position_embeddings"] == 8


@pytest.mark.parametrize("to", ["megatron", "bridge", "nemo2", "nemo", "meta", "mindspore"])
def test_other_formats_take_it_and_give_it_back(tmp_path, to):
    source = make_llama(tmp_path / "llama", hidden_size=48)
    there = made(source, tmp_path / "there", to=to, set={"rms_norm_eps": 0.01, "eos_token_id": 7})
    if to != "nemo":
        there = made(there, tmp_path / "again", set="max_position_embeddings=64")
    config = read_json(made(there, tmp_path / "back", to="hf", set="bos_token_id=5") / "config.json")
    assert [config[name] for name in ("rms_norm_eps", "eos_token_id", "bos_token_id")] == [0.01, 7, 5]
    assert config["max_position_embeddings"] == (96 if to == "nemo" else 64)


def test_what_a_format_cannot_carry_is_refused(tmp_path, out):
    with_end_token(llama := make_llama(tmp_path / "llama", hidden_size=48), 2)
    refuses("--set do_sample: gguf has no place", llama, out, to="gguf", set="do_sample=true")
    refuses("gguf always stops at 2", llama, out, to="gguf", set="eos_token_id=7")
    refuses("rope_scaling", llama, out, to="meta", set={"rope_scaling": YARN})
    refuses("from nemo to nemo", nemo.saved("gpt"), out, set="eos_token_id=7")


def test_logits_are_checked_with_the_new_values(source, out):
    report = run(source, out, to="megatron", layers=2, set="rope_theta=70", validate="logits").report
    assert "logits" in [check.name for check in report.checks]


def test_a_small_test_model_is_one_job(tmp_path, out):
    transformers.LlamaConfig(num_key_value_heads=8, eos_token_id=[31998, 2], pad_token_id=31999).save_pretrained(
        tmp_path / "big"
    )
    (tmp_path / "big" / "vocab.json").write_text(str({f"t{at}": at for at in range(200)}).replace("'", '"'))
    result = run(tmp_path / "big", out, fill="random", set=SMALL | {"num_hidden_layers": 2, "intermediate_size": 32})
    config = load_strictly(out).config
    assert (config.head_dim, config.num_key_value_heads, config.pad_token_id, config.eos_token_id) == (
        16,
        4,
        89,
        [88, 2],
    )
    assert (logits(out).shape, result.bytes_written < 1e6) == ((len(IDS), 90), True)
    (warning,) = (text for text in result.report.warnings if "tokenizer" in text)
    assert ("vocab.json" in result.files, "tokenizer is left out" in warning) == (False, True)


@pytest.mark.parametrize(
    ("case", "fields"),
    [
        ("deepseek_v3", {"n_routed_experts": 4, "qk_rope_head_dim": 6}),
        ("qwen3_moe", {"num_experts": 12}),
        ("gpt_oss", {"num_hidden_layers": 7}),
        ("nemotron_h", {"num_hidden_layers": 3}),
        ("qwen3_vl", {"head_dim": 32}),
    ],
)
def test_sizes_that_depend_on_others_follow(out, case, fields):
    scores = current.logits(made(current.case(case) / "hf", out, fill="random", set=SMALL | fields))
    text = current.load(out).config.get_text_config()
    assert (scores.isfinite().all(), {name: getattr(text, name) for name in SMALL | fields}) == (True, SMALL | fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [("num_key_value_heads=3", "divide"), ("head_dim=5", "cannot be 5 wide"), ("num_experts_per_tok=99", "experts")],
)
def test_sizes_that_would_not_run_are_refused(tmp_path, out, fields, cause):
    refuses(cause, families.make("mixtral", tmp_path / "source").folder, out, fill="random", set=fields)


@pytest.mark.parametrize("kind", ["glm4v_moe", "glm4v"])
def test_sizes_that_are_left_to_transformers_follow_too(tmp_path, out, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(big := tmp_path / "big")
    config = read_json(big / "config.json")
    assert "mrope_section" not in str(config)
    config["text_config"]["hidden_size"] = config["vision_config"].pop("out_hidden_size")
    del config["image_token_id"]
    edit_json(big / "config.json", **config)
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 16}
    fields = SMALL | {"num_hidden_layers": 1, "intermediate_size": 32}
    fields |= {f"vision_config.{name}": size for name, size in tower.items()}
    result = run(big, out, fill="random", set=fields)
    assert (current.logits(out).isfinite().all(), "mrope_section=" in str(result.report.warnings)) == (True, True)
    config = transformers.AutoConfig.from_pretrained(out)
    assert (config.vision_config.out_hidden_size, config.image_token_id < 90) == (64, True)
    for fill in ("random", "real"):
        refuses("must add up to", out, tmp_path / "no", fill=fill, set="rope_scaling.mrope_section=[1,1,1]")


@pytest.mark.parametrize("is_set_too", [False, True])
def test_another_length_does_not_become_the_one_that_a_rope_was_trained_with(llama, out, is_set_too):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    scaled = made(llama, out.with_name("scaled"), set=yarn)
    made(llama if is_set_too else scaled, out, set=yarn | {"max_position_embeddings": 4096})
    assert torch.equal(logits(out), logits(scaled))


def test_longrope_keeps_its_factor_and_states_its_length_once(tmp_path, out):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    lengths = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
    config = transformers.Phi3Config(**sizes, **lengths, vocab_size=101, pad_token_id=0, rope_parameters=rope)
    phi = save_random(config, tmp_path / "phi")
    refuses("add --set rope_scaling.factor=4", phi, out, set="max_position_embeddings=64")
    made(phi, out, set=["max_position_embeddings=64", "rope_scaling.factor=4"])
    assert torch.equal(logits(out), logits(phi))
    for prefix in ("", "rope_scaling."):
        made(phi, out, set=f"{prefix}original_max_position_embeddings=64", overwrite=True)
        stated = flattened(read_json(out / "config.json"))
        assert {value for name, value in stated if "original_max" in name} == {64}


def test_labels_change_both_ways_and_padding_that_positions_count_from_stays(tmp_path, out):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    for kind in ("roberta", "bert"):
        config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=9, id2label={0: "a", 1: "b"})
        config.label2id = {"a": 0, "b": 1}
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / kind)
    refuses("counts positions from pad_token_id", tmp_path / "roberta", out, set="pad_token_id=3")
    made(tmp_path / "bert", out, set=["pad_token_id=3", "id2label.1=good"])
    assert read_json(out / "config.json")["label2id"] == {"a": 0, "good": 1}


def test_the_kinds_of_layers_follow_the_window(tmp_path, out):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 101}
    window = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}
    full = save_random(transformers.Qwen2Config(**sizes), tmp_path / "full")
    sliding = save_random(transformers.Qwen2Config(**sizes, **window), tmp_path / "sliding")
    assert not torch.equal(logits(full), logits(sliding))
    refuses("which need sliding_window", full, out, set={"layer_types": ["sliding_attention"] * 2})
    refuses("which need sliding_window", current.case("gemma3") / "hf", out, set="sliding_window=null")
    assert torch.equal(logits(made(full, out, set=window)), logits(sliding))
    assert torch.equal(logits(made(sliding, tmp_path / "off", set="use_sliding_window=false")), logits(full))


def test_a_tower_whose_hidden_size_is_its_output_width_follows():
    before = {"text_config": {"hidden_size": 96}, "vision_config": {"embed_dim": 32, "hidden_size": 96}}
    after = following(before, before | {"text_config": {"hidden_size": 64}})
    assert after["vision_config"] == {"embed_dim": 32, "hidden_size": 64}


def test_default_sections_that_a_model_cannot_be_built_with_are_named(tmp_path, out):
    sizes = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"depth": 1}}
    transformers.AutoConfig.for_model("ernie4_5_vl_moe", **sizes).save_pretrained(tmp_path / "big")
    refuses("set rope_scaling.mrope_section too", tmp_path / "big", out, fill="random", set=SMALL)
