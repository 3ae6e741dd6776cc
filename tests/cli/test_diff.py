"""`ckptflow diff`. test_mutations.py plants the classic mistakes."""

import json
import os
import re
import shutil

import pytest
import tokenizers
import torch
import transformers

from ckptflow.cli.app import run as cli
from ckptflow.model import Rule
from support.jobs import command, made
from support.models import SIZES, edit_json, edit_weights, make_llama, read_json, save_random, weights
from support.mutations import DOWN, HF_MUTATIONS, NORM, interleave_pairs, padded
from support.ranks import edit_ranks


@pytest.fixture
def diff(capsys):
    def run(*arguments):
        status = cli(["diff", *map(str, arguments), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert status == found.get("exit_code", int(not found.get("equal")))
        return found

    return run


@pytest.fixture
def twin(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "twin")


def mistakes(found):
    return {tensor["mistake"] for tensor in found["tensors"].values()}


def test_infinity_is_the_same_in_the_spellings_of_transformers_4_and_5(llama, twin, diff):
    edit_json(llama / "config.json", time_step_limit=[0.0, float("inf")])
    edit_json(twin / "config.json", time_step_limit=[0.0, {"__float__": "Infinity"}])
    assert diff(llama, twin)["equal"]
    edit_json(twin / "config.json", time_step_limit=[0.0, {"__float__": "-Infinity"}])
    assert [*diff(llama, twin)["config"]] == ["time_step_limit"]


def test_every_fixture_equals_its_twin_without_a_config(fixtures, diff):
    cases = [case for case in sorted(fixtures.iterdir()) if (case / "checkpoint").is_dir() and (case / "hf").is_dir()]
    results = {case.name: diff(case / "checkpoint", case / "hf") for case in cases}
    assert len(results) > 5
    assert {name: found for name, found in results.items() if not found.get("equal")} == {}


def test_formats_layouts_and_locations_do_not_count(tmp_path, hub, diff):
    source = make_llama(tmp_path / "tied", tie_word_embeddings=True)
    hub.publish("org/model", source)
    ranks = made(source, tmp_path / "ranks", to="megatron-ranks", tp=2, pp=2)
    for other in (made(source, tmp_path / "dist", to="megatron", tp=4), made(source, tmp_path / "bin", to="hf-bin")):
        assert diff(ranks, other)["equal"]
    found = diff("hf://org/model", ranks)
    assert (found["equal"], found["compared"]) == (True, len(weights(source)))
    assert found["notes"] == ["A has 0 rows that are only vocabulary padding, and B has 155. They are not compared."]
    assert not (tmp_path / "cache").exists()


def test_the_largest_error_and_its_place(llama, twin, diff, monkeypatch):
    monkeypatch.setattr("ckptflow.pipeline.inspecting.difference.MEMORY", 4000)
    changed = weights(llama)[DOWN].clone()
    changed[1, 2] += 0.25
    changed[33, 50] -= 0.5
    edit_weights(twin, {DOWN: changed})
    [(name, found)] = diff(llama, twin)["tensors"].items()
    assert (name, found["count"], found["at"], found["mistake"]) == (DOWN, 2, [33, 50], None)
    assert found["largest_error"] == pytest.approx(0.5)
    assert diff(llama, twin, "--atol", 0.3)["tensors"][DOWN]["count"] == 1
    assert diff(llama, twin, "--atol", 0.6)["equal"]


def test_missing_and_spare_tensors_across_formats(llama, out, diff):
    made(llama, out, to="megatron", layers=3)
    edit_weights(llama, {NORM: None, "extra": torch.ones(2)})
    found = diff(llama, out)
    assert (found["spare"], found["tensors"]) == ([NORM], {})
    assert sorted(found["missing"]) == sorted(["extra", *(name for name in weights(llama) if ".3." in name)])
    assert found["config"] == {"num_hidden_layers": {"a": 4, "b": 3}}


def test_config_spellings_do_not_count_but_values_do(llama, twin, diff):
    edit_json(twin / "config.json", ["rope_parameters", "mlp_bias"], rope_theta=5000, transformers_version="4.1")
    assert diff(llama, twin)["equal"]
    edit_json(twin / "config.json", rope_theta=1e4, eos_token_id=7)
    assert diff(llama, twin, "--config", llama / "config.json")["config"] == {
        "rope_theta": {"a": 5000, "b": 10000},
        "eos_token_id": {"a": read_json(llama / "config.json")["eos_token_id"], "b": 7},
    }


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_cast_is_only_a_cast_and_hides_no_mistake(llama, out, diff, dtype):
    made(llama, out, dtype=dtype)
    assert mistakes(diff(llama, out)) == mistakes(diff(out, llama)) == {"only a dtype cast"}
    assert diff(llama, out, "--atol", 0.01)["equal"]
    for name in ("kv", "norm"):
        HF_MUTATIONS[name].plant(out)
    assert mistakes(diff(llama, out)) == {"only a dtype cast", "K and V swapped", "a norm off by one"}


def test_a_guess_must_fit_the_whole_tensor(llama, twin, diff):
    HF_MUTATIONS["gate-up"].plant(twin)
    tensors = weights(twin)
    changes = {
        name: tensor.clone()
        for name, tensor in tensors.items()
        if name.endswith(("gate_proj.weight", "up_proj.weight"))
    }
    changes |= {"lm_head.weight": padded(tensors["lm_head.weight"])}
    for tensor in changes.values():
        tensor[5, -1] += 1
    edit_weights(twin, changes)
    assert mistakes(diff(llama, twin)) == {None}


def test_nan_equals_nan_and_nothing_else(llama, twin, diff):
    spoiled = torch.tensor([torch.nan, torch.inf, *[1.0] * 38])
    edit_weights(llama, {NORM: spoiled})
    found = diff(llama, twin, "--atol", 100)["tensors"][NORM]
    assert (found["count"], found["largest_error"], found["at"]) == (2, None, [0])
    edit_weights(twin, {NORM: torch.cat([-spoiled[:1], spoiled[1:]])})
    assert (diff(llama, twin)["equal"], NORM in diff(llama, twin)["notes"][0]) == (True, True)


def test_mistakes_within_fused_tensors(tmp_path, diff):
    sizes = {name: value for name, value in SIZES.items() if name != "head_dim"} | {"hidden_size": 48}
    source = save_random(transformers.Phi3Config(**sizes, pad_token_id=0), tmp_path / "phi")
    tensors, twin = weights(source), shutil.copytree(source, tmp_path / "twin")
    first, second, mlp = (
        f"model.layers.{name}.weight" for name in ("0.self_attn.qkv_proj", "1.self_attn.qkv_proj", "0.mlp.gate_up_proj")
    )
    changes = {first: torch.cat([tensors[first][:48], tensors[first][60:], tensors[first][48:60]])}
    changes[second] = torch.cat([interleave_pairs(tensors[second][:60]), tensors[second][60:]])
    edit_weights(twin, changes | {mlp: torch.cat(tensors[mlp].chunk(2)[::-1])})
    assert {name: found["mistake"] for name, found in diff(source, twin)["tensors"].items()} == {
        first: "K and V swapped",
        second: "a missing rotary permutation",
        mlp: "gate and up swapped",
    }


def test_a_fused_qkv_that_is_not_interleaved(llama, out, diff, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Rule, "fuse", lambda _rule, *rest, fuse=Rule.fuse: fuse(Rule("", "", ()), *rest))
        made(llama, out, to="megatron", validate="none")
    assert mistakes(diff(llama, out)) == {"Q, K and V grouped in another order"}


def test_a_copy_that_differs_between_ranks(llama, out, diff):
    made(llama, out, to="megatron-ranks", tp=2)
    edit_ranks(out, lambda saved: saved["model"]["decoder.final_layernorm.weight"].mul_(2), only="01")
    [finding] = diff(llama, out)["findings"]
    assert finding.startswith("in B: decoder.final_layernorm.weight is not equal to its copy in mp_rank_01")


def test_a_fine_tune_is_a_few_lines_with_the_largest_first(llama, twin, capsys):
    changes = {name: tensor.bfloat16() for name, tensor in weights(llama).items()}
    for layer in (0, 1, 3):
        changes[f"model.layers.{layer}.self_attn.q_proj.weight"] += 0.125 * (1 + layer)
    changes[DOWN][1, 2] += 4
    edit_weights(twin, changes)
    assert cli(["diff", str(llama), str(twin)]) == 1
    *_, cast, largest, alike = lines = capsys.readouterr().out.splitlines()
    assert (len(lines), "only a dtype cast" in cast, DOWN in largest) == (6, True, True)
    assert re.search(
        r"layers.\{0-1,3\}.self_attn.q_proj.weight: 3 tensors; .* up to 0.5\d* in model.layers.3 at", alike
    )
    cli(["diff", str(llama), str(twin), "--tensors"])
    assert capsys.readouterr().out.count("float32 in A") == len(changes)


def test_trained_rows_are_not_called_padding(llama, twin, out, diff):
    table = weights(llama)["lm_head.weight"]
    for rows, is_padding in ((torch.zeros(2, 40), True), (table[[-1, -1]], True), (torch.eye(2, 40).flip(0), False)):
        edit_weights(twin, {"lm_head.weight": torch.cat([table, rows])})
        for found in (diff(llama, twin), diff(twin, llama)):
            assert ("padding" in json.dumps(found).replace(str(llama.parent), ""), found["equal"]) == (
                is_padding,
                False,
            )
    made(llama, out, to="megatron-ranks")
    edit_ranks(out, lambda saved: saved["model"]["output_layer.weight"][-1].fill_(1))
    assert "although B's hold values" in diff(llama, out)["notes"][0]


def save_tokenizer(folder, *added, lower=False, **settings):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<u>": 0, "<e>": 1, "hello": 2}, "<u>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.normalizer = tokenizers.normalizers.Lowercase() if lower else None
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=bool(settings))
    edit_json(folder / "tokenizer_config.json", **{"eos_token": "<e>"} | settings)


def test_tokenizers_templates_and_generation_configs_are_compared(llama, twin, diff):
    save_tokenizer(llama)
    save_tokenizer(twin, "<end>", lower=True, eos_token="<end>")
    (twin / "chat_template.jinja").write_text("{{ messages }}<end>")
    edit_json(twin / "generation_config.json", temperature=0.5)
    found = diff(llama, twin)
    assert (found["equal"], found["tensors"]) == (False, {})
    assert found["side_files"] == {
        "tokenizer": [
            "only B has '<end>' (3)",
            "tokenizer.json differs in its normalizer, and a sample text is read otherwise",
            "eos_token: '<e>' in A, '<end>' in B",
        ],
        "chat_template": [
            "the default template differs from line 1 on: '{{ messages }}' in A, '{{ messages }}<end>' in B"
        ],
        "generation_config": ["temperature: None in A, 0.5 in B"],
    }


def test_how_side_files_are_stored_does_not_count(llama, twin, out, diff):
    templates = [{"name": "default", "template": "{{ messages }}"}, {"name": "tools", "template": "{{ tools }}"}]
    save_tokenizer(llama)
    save_tokenizer(twin, eos_token={"content": "<e>"}, chat_template=templates)
    (twin / "chat_template.jinja").unlink()
    shutil.rmtree(twin / "additional_chat_templates")
    edit_json(twin / "generation_config.json", transformers_version="4.1", eos_token_id=[2])
    assert (diff(llama, twin)["equal"], diff(llama, twin)["notes"]) == (True, [])
    found = diff(llama, made(llama, out, to="megatron"))
    assert (found["equal"], "Only B's generation stops at 1" in found["notes"][-1]) == (True, True)
    (twin / "generation_config.json").unlink()
    assert diff(llama, twin)["notes"] == ["Only A has a generation config."]


def test_bad_input(llama, tmp_path, diff):
    assert diff(llama, tmp_path / "absent")["exit_code"] == diff(llama, llama, "--atol=-1")["exit_code"] == 2


def test_no_heavy_library_is_imported(llama, twin):
    HF_MUTATIONS["kv"].plant(twin)
    done = command("diff", llama, twin, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "K and V swapped" in done.stdout, "numpy" in imported) == (1, True, True)
    assert not imported & {"prefect", "torch", "transformers"}


def test_a_generation_default_is_the_same_whether_or_not_it_is_written_out(llama, twin, diff):
    edit_json(llama / "generation_config.json", ["use_cache", "output_attentions", "do_sample"])
    edit_json(twin / "generation_config.json", use_cache=True, output_attentions=False, do_sample=False, top_p=1.0)
    assert diff(llama, twin)["equal"]
    edit_json(twin / "generation_config.json", do_sample=True)
    assert diff(llama, twin)["side_files"] == {"generation_config": ["do_sample: None in A, True in B"]}


@pytest.mark.parametrize(("change", "rule"), [({"score": -9.0}, "scores"), ({"strip": True}, "added_tokens")])
def test_tokenizers_with_the_same_tokens_may_cut_text_otherwise(llama, twin, diff, change, rule):
    def save(folder, score=-1.0, strip=False):
        pieces = [("<u>", 0.0), ("q", -1.0), ("z", -1.0), (" ", -1.0), ("qz", score)]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
        tokenizer.add_special_tokens([tokenizers.AddedToken("<e>", rstrip=strip)])
        tokenizer.save(str(folder / "tokenizer.json"))

    save(llama)
    save(twin, **change)
    assert f"differs in its {rule}" in diff(llama, twin)["side_files"]["tokenizer"][0]


def test_tokens_that_are_added_beside_a_vocabulary_count(llama, twin, diff):
    for folder in (llama, twin):
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.json").write_text('{"a": 0, "b": 1}')
    (twin / "added_tokens.json").write_text('{"b": 1}')
    assert diff(llama, twin)["equal"]
    (twin / "added_tokens.json").write_text('{"<tool>": 2}')
    assert diff(llama, twin)["side_files"] == {"tokenizer": ["only B has '<tool>' (2)"]}
