"""The checkpoints that trainers saved, as sources. tests/slow/test_trainers.py makes further ones."""

import json
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

from ckptflow.cli.app import run as cli
from support import current, families, trainers
from support.jobs import made, refuses, run, snapshot
from support.models import SIZES, assert_same_weights, edit_json, load_strictly, make_llama, read_json, weights
from support.sampling import sampled
from support.trainers import CASES, case, copy, save_dcp
from support.training_runs import word_tokenizer, write_torch_dist

ZERO3 = "global_step2/{}zero_pp_rank_{}_mp_rank_00_{}_states.pt"
ACTOR = "global_step_2/actor"


def printed(capsys, *arguments):
    cli([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", CASES)
def test_each_fixture_gives_the_files_of_save_pretrained(out, capsys, name):
    source, twin = case(name) / "checkpoint", case(name) / "hf"
    made(source, out, config=None if name == "verl-fsdp2" else twin / "config.json")
    assert (out / "model.safetensors").read_bytes() == (twin / "model.safetensors").read_bytes()
    assert read_json(out / "config.json") == read_json(twin / "config.json")
    assert sorted(snapshot(out)) == ["config.json", "model.safetensors"]
    assert printed(capsys, "diff", source, twin)["equal"]
    ours, theirs = printed(capsys, "inspect", source, "--config", twin), printed(capsys, "inspect", twin)
    assert (ours["parameters"], ours["obstacle"]) == (theirs["parameters"], None)


def test_without_a_config_a_run_can_be_inspected_and_says_what_it_needs(out, capsys):
    for name, kind in {"dcp-fsdp2": "fsdp", "zero3": "deepspeed", "torchtitan": "torchtitan"}.items():
        found = printed(capsys, "inspect", case(name) / "checkpoint")
        assert (found["format"], found["parameters"] > 0) == (kind, True)
        refuses("does not state its architecture.*--base.*--config", case(name) / "checkpoint", out)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("zero3", {"to": "megatron-ranks", "pp": 2, "dtype": "fp16"}),
        ("torchtitan-fused", {"to": "meta"}),
        ("dcp-fsdp2-moe", {"to": "megatron", "tp": 1, "ep": 2, "layers": 1}),
        ("dcp-fsdp2-moe", {"experts": 2, "max_shard_size": "10KB"}),
        ("verl-fsdp2", {"to": "hf-bin", "fill": "random"}),
        ("zero2", {"layers": "1", "validate": "logits", "memory": "2KB"}),
    ],
)
def test_a_run_takes_the_options_that_its_export_does(tmp_path, name, options):
    ours = made(case(name) / "checkpoint", tmp_path / "ours", config=case(name) / "hf", **options)
    assert snapshot(ours) == snapshot(made(case(name) / "hf", tmp_path / "theirs", **options))


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_float32_gives_the_masters(out, name):
    made(case(name) / "checkpoint", out, config=case(name) / "hf", dtype="fp32")
    masters, live = load_file(case(name) / "master.safetensors"), weights(case(name) / "hf")
    assert_same_weights(out, {key: masters[key].float() for key in live})
    assert any(not torch.equal(masters[key].float(), live[key].float()) for key in live)


def test_stage_2_needs_its_optimizer_files_only_for_the_masters(tmp_path, out):
    source = trainers.with_config("zero2", copy("zero2", tmp_path / "run"))
    (source / ZERO3.format("bf16_", 1, "optim")).unlink()
    refuses("bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt is missing", source, out, dtype="fp32")
    assert_same_weights(made(source, out), case("zero2") / "hf")
    (source / ZERO3.format("bf16_", 0, "optim")).unlink()
    assert "not their float32 masters" in run(source, tmp_path / "wide", dtype="fp32").report.warnings[0]


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "t5", "bert"])
def test_any_architecture_gets_the_names_that_transformers_saves(tmp_path, name):
    kinds = {"t5": transformers.AutoModelForSeq2SeqLM, "bert": transformers.AutoModelForMaskedLM}
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"intermediate_size": 12, "d_ff": 12, "num_key_value_heads": 1, "num_local_experts": 4, "d_kv": 4}
    config = transformers.AutoConfig.for_model(name, **sizes)
    trainers.assert_exported_as_saved(kinds.get(name, transformers.AutoModelForCausalLM).from_config(config), tmp_path)


NOT_IN_TRANSFORMERS = ("kimi_k2", "sarvam_moe", "sarvam_mla")


@pytest.mark.parametrize("name", sampled(name for name in current.CASES if name not in NOT_IN_TRANSFORMERS))
def test_a_known_family_gets_them_too(tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(current.case(name) / "hf")
    trainers.assert_exported_as_saved(getattr(transformers, config.architectures[0])(config), tmp_path)


def test_names_of_transformers_4_and_of_wrappers_are_understood(tmp_path, out):
    twin = families.make("mixtral", tmp_path / "twin").folder
    wrapped = {
        "net._orig_mod." + name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn."): tensor
        for name, tensor in weights(twin).items()
    }
    assert_same_weights(made(save_dcp({"state_dict": wrapped}, tmp_path / "run"), out, config=twin), twin)


def test_a_bare_state_dict_keeps_tensors_without_a_dot_but_not_its_counters(tmp_path, out):
    tower = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.CLIPConfig(text_config=tower | {"vocab_size": 50}, vision_config=tower | {"patch_size": 4})
    (model := transformers.CLIPModel(config)).save_pretrained(twin := tmp_path / "twin")
    source = save_dcp(model.state_dict() | {"num_updates": torch.tensor(3), "loss": torch.ones(1)}, tmp_path / "run")
    assert_same_weights(made(source, out, config=twin), twin)


def test_a_model_with_its_own_code_keeps_its_names(tmp_path, out):
    tensors = {"body.0.weight": torch.randn(3, 2), "head.weight": torch.randn(2, 2)}
    source = save_dcp({"model": tensors}, tmp_path / "run")
    (source / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}')
    (source / "mine.py").write_text("raise SystemExit")
    assert "keep their names" in run(source, out).report.warnings[0]
    assert_same_weights(out, tensors)
    assert (out / "mine.py").exists()


def test_a_tied_head_that_was_trained_apart_is_kept(tmp_path, out):
    edit_json(
        config := shutil.copy(case("dcp-fsdp2") / "hf/config.json", tmp_path / "c.json"), tie_word_embeddings=True
    )
    made(case("dcp-fsdp2") / "checkpoint", out, config=config)
    assert_same_weights(out, case("dcp-fsdp2") / "hf")
    assert read_json(out / "config.json")["tie_word_embeddings"] is False


def test_further_models_in_one_checkpoint_are_never_just_lost(llama, tmp_path, out):
    live = weights(llama)
    average = {name: tensor / 2 for name, tensor in live.items()}
    source = save_dcp({"model": live, "ema": average, "step": torch.tensor(3)}, tmp_path / "averaged")
    assert_same_weights(made(source, tmp_path / "live", base=llama), live)
    assert_same_weights(made(source, tmp_path / "ema", base=llama, checkpoint_name="ema"), average)
    source = save_dcp({"model": live, "value": {"weight": torch.ones(2)}}, tmp_path / "with-head")
    refuses("also has weights under value.*lost-weights", source, out, base=llama)
    source = save_dcp({"policy": live, "reference": average}, tmp_path / "two")
    refuses("several models: policy, reference", source, out, base=llama)
    assert_same_weights(made(source, out, base=llama, checkpoint_name="reference"), average)


@pytest.mark.parametrize("inner", ["", "model"])
def test_verls_megatron_checkpoint_comes_with_its_side_files(tmp_path, out, inner):
    model = load_strictly(twin := make_llama(tmp_path / "twin"))
    step = tmp_path / "run/global_step_4/actor" / inner
    write_torch_dist(model, step / "dist_ckpt")
    model.generation_config.eos_token_id = [2, 50]
    for part in (model.config, model.generation_config, word_tokenizer()):
        part.save_pretrained(step / "huggingface")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("4")
    assert_same_weights(made(tmp_path / "run", out), twin)
    assert (read_json(out / "generation_config.json")["eos_token_id"], (out / "tokenizer.json").exists()) == (
        [2, 50],
        True,
    )

    shutil.rmtree(step / "dist_ckpt")  # with a bridge, it has only the optimizer
    save_dcp({"optimizer.state.exp_avg.decoder.layers.weight": torch.ones(2)}, step / "dist_ckpt")
    (step / "dist_ckpt/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    shutil.copy(twin / "model.safetensors", step / "huggingface")
    assert_same_weights(made(tmp_path / "run", tmp_path / "bridged"), twin)


def removing(name):
    return lambda folder: (folder / name).unlink()


def copying(name, new):
    return lambda folder: shutil.copy(folder / name, folder / new)


def editing(name, change):
    return lambda folder: trainers.edit_saved(folder / name, change)


def without_a_chunk(folder):
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.state_dict_metadata["app.model.lm_head.weight"].chunks.pop()
    (folder / ".metadata").write_bytes(pickle.dumps(index))


VERL = ACTOR + "/{}_world_size_2_rank_{}.pt"
WHOLE = "global_step2/mp_rank_00_model_states.pt"
FAULTS = {
    "__1_0.distcp is missing, but .metadata names it": ("dcp-fsdp2", removing("__1_0.distcp")),
    ".metadata is missing, which torch writes last": ("dcp-fsdp2", removing(".metadata")),
    "use_collectives=False": ("dcp-fsdp2", lambda folder: (folder / ".metadata").rename(folder / "__0.metadata")),
    "chunks of app.model.lm_head.weight .* leave a hole": ("dcp-fsdp2", without_a_chunk),
    "rank_1.pt is missing, but the run had 2 ranks": ("verl-fsdp2", removing(VERL.format("model", 1))),
    "same part of .* as an earlier rank": ("verl-fsdp2", copying(VERL.format("model", 0), VERL.format("model", 1))),
    "saves with 2, 4 ranks": ("verl-fsdp2", lambda folder: (
        (folder / ACTOR / "fsdp_config.json").rename(folder / ACTOR / "model_world_size_4_rank_0.pt")
    )),
    "different steps.*rank_1.pt is of step 7": (
        "verl-fsdp2", editing(VERL.format("extra_state", 1), lambda saved: saved["lr_scheduler"].update(last_epoch=7))
    ),
    "rank_1_mp_rank_00_model_states.pt is missing": ("zero3", removing(ZERO3.format("", 1, "model"))),
    "rank_0_mp_rank_00_model_states.pt is missing": ("zero3", removing(ZERO3.format("", 0, "model"))),
    "bf16_zero_pp_rank_0_.* is missing": ("zero3", removing(ZERO3.format("bf16_", 0, "optim"))),
    "rank_2_.* is of another save": ("zero3", copying(*(ZERO3.format("bf16_", rank, "optim") for rank in (1, 2)))),
    "different steps.*model_states.pt is of step 9": (
        "zero3", editing(ZERO3.format("", 1, "model"), lambda saved: saved.update(global_steps=9))
    ),
    "differ in their parameters": (
        "zero3", editing(ZERO3.format("", 1, "model"), lambda saved: saved["param_shapes"].pop())
    ),
    "tensor parallelism": ("zero2", copying(WHOLE, WHOLE.replace("00", "01"))),
    "pipeline parallelism": ("zero2", copying(WHOLE, "global_step2/layer_01-model_00-model_states.pt")),
    "expert parallelism": ("zero2", copying(WHOLE, "global_step2/layer_0_expert_1_mp_rank_00_model_states.pt")),
    "lacks model.embed_tokens.weight": (
        "zero2", editing(WHOLE, lambda saved: saved["module"].pop("model.embed_tokens.weight"))
    ),
    "best is missing, but latest names it": ("zero1", lambda folder: (folder / "latest").write_text("best\n")),
}  # fmt: skip


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_by_name(tmp_path, out, message):
    name, damage = FAULTS[message]
    damage(source := copy(name, tmp_path / "run"))
    refuses(message, source, out, config=case(name) / "hf")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distcp_file_of_another_step_is_refused_but_uneven_counters_are_not(llama, tmp_path, out):
    def saved(name, steps):
        state = {key: {"step": torch.tensor(float(step))} for key, step in zip(live, steps, strict=False)}
        writer = dcp.FileSystemWriter(tmp_path / name, thread_count=2)
        evenly = {"model": live, "ema": live, "optim": {"state": state}}  # so that both files get counters
        dcp.save(evenly, storage_writer=writer, no_dist=True)
        return tmp_path / name

    live = weights(llama)
    assert_same_weights(made(saved("uneven", [1, 1, 1, *[2] * 99]), tmp_path / "fine", base=llama), live)
    shutil.copy(saved("earlier", [1] * 99) / "__0_1.distcp", source := saved("run", [2] * 99))
    refuses("different steps.*__0_1.distcp is of step 1", source, out, base=llama)


def test_the_wrong_config_and_the_optimizers_folder_are_refused(llama, out):
    refuses("has the shape .* but the config calls for", case("zero3") / "checkpoint", out, config=llama)
    refuses("no weights of a model", case("accelerate-sharded") / "checkpoint/optimizer_0", out, config=llama)
    refuses(
        "torchtitan's names.*'qwen3_moe'", case("torchtitan") / "checkpoint", out, config=case("dcp-fsdp2-moe") / "hf"
    )


def test_client_state_is_never_run(tmp_path, out):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    source = copy("zero1", tmp_path / "run")
    trainers.edit_saved(
        source / WHOLE, lambda saved: saved.update(mine=Trap(), config=transformers.LlamaConfig(**SIZES))
    )
    assert_same_weights(made(source, out, config=case("zero1") / "hf"), case("zero1") / "hf")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.s3
@pytest.mark.parametrize(("name", "most"), [("dcp-fsdp2", 0.45), ("zero3", 0.7), ("zero2", 0.25), ("verl-fsdp2", 0.45)])
def test_the_optimizer_is_not_downloaded(s3, out, name, most):
    source = case(name) / "checkpoint"
    result = run(s3.publish("run", source), out, config=case(name) / "hf")
    assert_same_weights(out, case(name) / "hf")
    assert result.bytes_downloaded < most * sum(map(len, snapshot(source).values()))


def test_a_run_on_the_hub_is_read_from_any_of_its_folders(hub, tmp_path):
    hub.publish("org/run", case("verl-fsdp2") / "checkpoint")
    for at, source in enumerate(["org/run", f"hf://org/run/{ACTOR}"]):
        made(source, tmp_path / str(at), stream=bool(at))
        assert sorted(snapshot(tmp_path / str(at))) == ["config.json", "model.safetensors"]
        assert_same_weights(tmp_path / str(at), case("verl-fsdp2") / "hf")
