"""NeMo 2's context and Bridge's run_config.yaml, and choosing among a run's checkpoints."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from ckptflow.families.common.registry import MODEL_TYPES
from support import families, family_table
from support.jobs import command, made, refuses, run, snapshot
from support.models import assert_same_weights, edit_json, make_llama, read_json, weights
from support.ranks import edit_args, load

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def nemo(fixtures, tmp_path):
    return shutil.copytree(fixtures / "llama-nemo2" / "checkpoint", tmp_path / "nemo")


@pytest.fixture
def bridge(fixtures, tmp_path):
    return shutil.copytree(fixtures / "llama-bridge" / "checkpoint", tmp_path / "bridge")


def edit_context(folder, remove=(), **fields):
    """In io.json alone, which counts above model.yaml."""
    graph = read_json(path := folder / "context" / "io.json")
    config = graph["objects"]["llama_config_1"]
    config["items"] = [item for item in config["items"] if item[0].split("'")[1] not in (*remove, *fields)]
    config["items"] += [[f"Attr(name='{name}')", value] for name, value in fields.items()]
    path.write_text(json.dumps(graph))


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("case", ["llama-nemo2", "llama-bridge"])
def test_the_tokenizer_comes_along(fixtures, out, case):
    run(fixtures / case / "checkpoint", out, to="hf")
    assert (out / "tokenizer.json").read_bytes() == next(
        (fixtures / case / "checkpoint").rglob("tokenizer.json")
    ).read_bytes()


def test_a_config_beside_nemos_tokenizer_is_not_the_models(nemo, out):
    (nemo / "context" / "nemo_tokenizer" / "config.json").write_text('{"model_type": "llama"}')
    assert read_json(made(nemo, out, to="hf") / "config.json")["hidden_size"] == 32


def test_a_field_that_io_json_leaves_out_comes_from_model_yaml_and_then_from_the_class(nemo, tmp_path):
    edit_context(nemo, remove=["layernorm_epsilon", "normalization"], rotary_base=77)
    config = read_json(made(nemo, tmp_path / "listed", to="hf") / "config.json")
    assert (config["rms_norm_eps"], config["rope_theta"], config["eos_token_id"]) == (1e-6, 77, 2)
    (nemo / "context" / "model.yaml").unlink()
    assert read_json(made(nemo, tmp_path / "default", to="hf") / "config.json")["rms_norm_eps"] == 1e-5


def test_a_vocabulary_that_nemo_leaves_to_the_tokenizer_is_counted(nemo, tmp_path, out):
    edit_context(nemo, vocab_size=None)
    tokenizer = read_json(path := nemo / "context" / "nemo_tokenizer" / "tokenizer.json")
    tokenizer["model"]["vocab"] = {token: at for token, at in tokenizer["model"]["vocab"].items() if at < 90}
    path.write_text(json.dumps(tokenizer))
    assert len(weights(made(nemo, out, to="hf"))["lm_head.weight"]) == 90
    path.unlink()
    refuses("vocab_size.*--config", nemo, tmp_path / "other" / "out", to="hf")


def test_a_window_that_nemos_importer_made_too_wide_gives_way_to_the_config(nemo, fixtures, tmp_path, out):
    window = {"type": {"type": "pyref", "module": "builtins", "name": "list"}, "items": [["", 4], ["", 0]]}
    edit_context(nemo, window_size=window)
    assert read_json(made(nemo, tmp_path / "exact", to="hf") / "config.json")["sliding_window"] == 5
    config = shutil.copy(fixtures / "llama-nemo2" / "hf" / "config.json", tmp_path / "config.json")
    edit_json(config, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=4)
    assert "sliding_window is 4 by --config, and 5" in run(nemo, out, to="hf", config=config).report.warnings[0]


def test_an_unknown_class_may_compute_anything_so_the_family_is_asked_for(nemo, bridge, fixtures, out):
    replace_text(nemo / "context" / "io.json", "nemo.collections.llm.gpt.model.llama", "my.models")
    replace_text(bridge / "iter_0000000" / "run_config.yaml", "BridgeGPTModelConfig", "GraniteModelConfig")
    refuses("names the classes my.models.LlamaModel.*--model-type", nemo, out, to="hf")
    refuses("GraniteModelConfig.*--model-type", bridge, out, to="hf")
    assert_same_weights(made(nemo, out, to="hf", model_type="llama"), fixtures / "llama-nemo2" / "hf")


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("run_config.yaml", "qk_l2_norm: false", "qk_l2_norm: true", "qk_l2_norm"),
        ("run_config.yaml", "attn_logit_softcapping: null", "attn_logit_softcapping: 5", "attn_logit_softcapping"),
        ("run_config.yaml", "rotary_base: 500000.0", "rotary_base: many", "rotary_base is 'many'"),
        ("run_config.yaml", "  rotary_base: 500000.0\n", "", "leave open rope_theta"),
        ("run_config.yaml", "  rotary_base: 500000.0\n", "  rotary_base: 5\n  rotary_base: 6\n", "rotary_base twice"),
        ("run_config.yaml", "\nmodel:", "\nmodel: [", "not valid YAML"),
        ("run_config.yaml", "GPTModelBuilder", "OwnBuilder", "OwnBuilder.*--model-type"),
        ("run_config.yaml", "\nmodel:", "\nother:", "no section model"),
        ("io.json", "<root>.model.config", "<root>.config", "no readable <root>.model.config"),
    ],
)
def test_a_bad_description_is_refused(nemo, bridge, out, file, old, new, cause):
    source = nemo if file == "io.json" else bridge
    replace_text(next(source.rglob(file)), old, new)
    refuses(cause, source, out, to="hf")


def test_yaml_as_editors_and_python_save_it(bridge, tmp_path, out):
    expected = read_json(made(bridge, tmp_path / "plain", to="hf") / "config.json")
    text = (path := bridge / "iter_0000000" / "run_config.yaml").read_text().replace("1.0e-06", "1e-6")
    text += f"hook: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\n"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert read_json(made(bridge, out, to="hf") / "config.json") == expected
    assert not (tmp_path / "ran").exists()


def test_bridges_side_files_are_as_in_the_fixture(fixtures, out):
    case = fixtures / "llama-bridge"
    run(case / "hf", out, to="bridge")
    assert snapshot(case / "checkpoint").keys() <= snapshot(out).keys()
    ours, theirs = (load(folder / "latest_train_state.pt") for folder in (out, case / "checkpoint"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    ours, theirs = (
        yaml.safe_load((f / "iter_0000000/run_config.yaml").read_text())["model"] for f in (out, case / "checkpoint")
    )
    theirs |= theirs["transformer"]
    spelled_otherwise = {"_target_", "activation_func", "pipeline_dtype", "should_pad_vocab"}
    assert {name for name in ours if ours[name] != theirs[name]} == spelled_otherwise


def test_a_tokenizer_with_code_of_its_own_is_copied_but_not_named(llama, out):
    edit_json(llama / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_own.Own", None]})
    (llama / "tokenization_own.py").write_text("raise SystemExit")
    assert "trust_remote_code" in run(llama, out, to="nemo2").report.warnings[0]
    assert (out / "context" / "nemo_tokenizer" / "tokenization_own.py").exists()
    assert "AutoTokenizer" not in (out / "context" / "io.json").read_text()


def test_the_iteration_is_the_named_one_the_trackers_or_the_latest(tmp_path):
    run_folder, models = tmp_path / "run", {step: make_llama(tmp_path / f"{step}", seed=step) for step in (9, 10)}
    for step, model in models.items():
        ranks = made(model, tmp_path / f"ranks{step}", to="megatron-ranks")
        edit_args(ranks, consumed_train_samples=step)
        shutil.copytree(ranks / "release", run_folder / f"iter_{step:07d}")
    assert_same_weights(made(run_folder, tmp_path / "latest", to="hf"), models[10])
    assert_same_weights(made(run_folder / "iter_0000009", tmp_path / "named", to="hf"), models[9])
    (run_folder / "latest_checkpointed_iteration.txt").write_text("10\n")
    torch.save({"step": torch.tensor(9, dtype=torch.int32)}, run_folder / "latest_train_state.pt")
    assert_same_weights(made(run_folder, tmp_path / "tracked", to="hf"), models[9])


def test_of_a_nemo_run_the_latest_finished_checkpoint_is_read(tmp_path, out):
    models = {step: make_llama(tmp_path / f"{step}", seed=step) for step in (9, 10, 11)}
    for step, model in models.items():
        made(model, tmp_path / "run" / f"model--val_loss=0.{step}-step={step}", to="nemo2")
    (tmp_path / "run" / "model--val_loss=0.11-step=11-unfinished").touch()
    assert_same_weights(made(tmp_path / "run", out, to="hf"), models[10])


def test_the_jobs_file_in_the_docs_makes_two_layer_nemo2_checkpoints(tmp_path):
    stand_ins = {"Mistral-7B": "mistral", "Llama-2-7b": "llama", "Llama-3-8B": "llama-3.1", "gemma-2b": "gemma"}
    stand_ins |= {"Minitron-4B": "nemotron", "Mixtral-8x7B": "mixtral", "chatglm2-6b": "chatglm"}
    stand_ins |= {"Baichuan2-7B": "baichuan"}
    text = re.search(r"nemo2.yaml -->\n```yaml\n(.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL)[1]
    (tmp_path / "jobs.yaml").write_text(text)
    sources = yaml.safe_load(text)["matrix"]["source"]
    names = [next(name for key, name in stand_ins.items() if key in source) for source in sources]
    assert sorted(names) == sorted(stand_ins.values())
    for source, name in zip(sources, names, strict=True):  # a local folder counts above a Hub name
        (tmp_path / source).mkdir(parents=True)
        shutil.copy(families.make(name, tmp_path / name).folder / "config.json", tmp_path / source)
    done = command("run", "jobs.yaml", "--direct", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for source, name in zip(sources, names, strict=True):
        made_here = tmp_path / "nemo2" / source.partition("/")[2]
        config = yaml.safe_load((made_here / "context" / "model.yaml").read_text())["config"]
        assert (config["num_layers"], config["hidden_size"]) == (2, 48)
        assert f".model.{families.family_of(name)}." in config["_target_"]
        back = weights(made(made_here, tmp_path / "back" / name, to="hf"))
        assert all(len(tensor.unique()) == 1 for tensor in back.values())


def test_the_table_in_the_docs_has_every_family():
    assert all(f"`{name}`" in family_table.render() for name in MODEL_TYPES)
