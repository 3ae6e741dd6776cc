"""--optimizer moves a run that Megatron-LM saved. The hashes that it is held against are Megatron-LM's own."""

import json
import shutil

import pytest
import torch

from ckptflow import BadInputError
from ckptflow.cli.app import run as cli
from ckptflow.containers.torch.pickle_reader import fields_of
from ckptflow.formats.megatron import torch_dist
from support.jobs import After, interrupt, made, refuses, run, snapshot
from support.judges import distributed_state
from support.mutations import fails, tamper
from support.ranks import load
from support.runs import MOVES, case, digest, recorded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
ITERATION = "iter_0000005"
BUCKETS, WHOLE, RANKS = (f"llama-{form}-tp2-dp2" for form in ("dp", "full", "torch"))  # the same run
EXPERTS = "mixtral-dp-ep2-dp4"
TABLES = ("embedding.word_embeddings.weight", "output_layer.weight")
KINDS = ("param", "exp_avg", "exp_avg_sq")
BF16 = "param_torch:bfloat16"


def source(name):
    return case(name) / "checkpoint"


def tensors(folder):
    return {key: value for key, value in distributed_state(folder / ITERATION).items() if torch.is_tensor(value)}


def hashes(folder):
    return {key: digest(value[:100] if key.endswith(TABLES) else value) for key, value in tensors(folder).items()}


def edit(folder, name, change):
    for path in folder.glob(f"*/*/{name}"):
        change(saved := load(path))
        torch.save(saved, path)


@pytest.fixture(scope="module")
def _ranks(tmp_path_factory):
    return made(source(BUCKETS), tmp_path_factory.mktemp("run") / "ranks", to="megatron-ranks", tp=2, optimizer=True)


@pytest.fixture
def ranks(_ranks, tmp_path):
    """Rank files that torch loads without Megatron's classes, to be changed."""
    return shutil.copytree(_ranks, tmp_path / "ranks")


@pytest.fixture
def stating(monkeypatch):
    """Changes the args of every torch_dist checkpoint that is read."""

    def state(**fields):
        def read(*arguments, original=torch_dist._read_common):
            fields_of((common := original(*arguments))["args"]).update(fields)
            return common

        monkeypatch.setattr(torch_dist, "_read_common", read)

    return state


@pytest.mark.parametrize("name", MOVES)
def test_every_form_keeps_its_state_and_counters_through_rank_files(name, tmp_path, out):
    moved = made(source(name), tmp_path / "ranks", to="megatron-ranks", optimizer=True, validate="none", **MOVES[name])
    made(moved, out, to="megatron", optimizer=True, validate="none")
    common, right = load(out / ITERATION / "common.pt"), recorded(name)
    assert hashes(out) == right["state"]
    assert (out / "latest_checkpointed_iteration.txt").read_text() == str(common["iteration"]) == "5"
    assert common["args"].consumed_train_samples == right["consumed_samples"]
    assert common["opt_param_scheduler"]["num_steps"] == right["scheduler_samples"]
    assert [group["step"] for group in common["optimizer"]["optimizer"]["param_groups"]] == right["adam_steps"] * 2


def test_flat_buffers_are_those_that_megatron_lm_saves(ranks):
    for rank in ("mp_rank_00", "mp_rank_01"):
        ours, theirs = (load(folder / ITERATION / rank / "distrib_optim.pt")[0] for folder in (ranks, source(RANKS)))
        assert ours[BF16]["numel_unpadded"] == theirs[BF16]["numel_unpadded"]
        assert all(torch.equal(ours[BF16][kind], theirs[BF16][kind]) for kind in KINDS)
        assert ours[torch.bfloat16, torch.float32]["param"].data_ptr() == ours[BF16]["param"].data_ptr()


def test_padding_rows_keep_their_state_as_far_as_they_fit_and_new_ones_have_none(tmp_path):
    right = tensors(source(WHOLE))
    for tp, rows in {1: 128, 4: 512}.items():
        ours = tensors(made(source(BUCKETS), tmp_path / str(tp), tp=tp, optimizer=True))
        for key in (f"optimizer.state.{kind}.{table}" for kind in KINDS for table in TABLES):
            assert torch.equal(ours[key], torch.nn.functional.pad(right[key], (0, 0, 0, rows - 256)))
    assert right["optimizer.state.param.output_layer.weight"][100:].all()


@pytest.mark.parametrize("is_grouped", [True, False])
def test_experts_lie_in_the_order_of_their_kind(stating, out, is_grouped):
    stating(moe_grouped_gemm=is_grouped)
    result = run(source("mixtral-full-ep2-dp4"), out, to="megatron-ranks", ep=2, optimizer=True)
    dense, experts = load(out / ITERATION / "mp_rank_00_001" / "distrib_optim.pt")
    whole = tensors(source("mixtral-full-ep2-dp4"))
    order = [(fc, expert) for expert in (2, 3) for fc in (1, 2)]
    key = "optimizer.state.exp_avg.decoder.layers.mlp.experts.experts.linear_fc{}.weight"
    right = [
        whole[key.format(fc)][layer, at] for layer in (0, 1) for fc, at in (sorted(order) if is_grouped else order)
    ]
    assert dense is None
    assert torch.equal(experts[0][BF16]["exp_avg"], torch.cat([tensor.flatten() for tensor in reversed(right)]))
    assert result.how_to_load.endswith(" --moe-grouped-gemm" if is_grouped else " --no-moe-grouped-gemm")


def test_a_buffer_in_another_order_is_refused_at_every_level(stating, out):
    stating(moe_grouped_gemm=False)
    refuses("do not round to the weights in .*experts", source(EXPERTS), out, optimizer=True, validate="none")


def test_one_wrong_master_is_found(ranks, out):
    edit(ranks, "distrib_optim.pt", lambda saved: saved[0][BF16]["param"][1000:1001].add_(1))
    refuses("do not round to the weights in lm_head.weight", ranks, out, optimizer=True)


def test_a_moment_that_is_not_finite_is_refused(ranks, out):
    edit(ranks, "distrib_optim.pt", lambda saved: saved[0][BF16]["exp_avg"][1000:1001].fill_(torch.inf))
    with pytest.raises(BadInputError, match="NaN or infinity in exp_avg of lm_head"):
        run(ranks, out, optimizer=True, validate="none")
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("distrib_optim.pt", lambda saved: saved[0][BF16]["exp_avg_sq"][7:8].add_(1), "wrong in exp_avg_sq of lm_head"),
        ("model_optim_rng.pt", lambda saved: saved["opt_param_scheduler"].update(num_steps=0), "num_steps = 0"),
    ],
)
def test_validation_covers_the_state_and_the_counters(ranks, out, monkeypatch, name, change, cause):
    tamper(monkeypatch, lambda folder: edit(folder, name, change))
    fails(cause, ranks, out, optimizer=True)


def test_a_stopped_move_goes_on_in_little_memory(tmp_path, out):
    options = {"to": "megatron-ranks", "tp": 1, "optimizer": True, "unit_size": 100_000, "memory": "100KB"}
    with pytest.raises(KeyboardInterrupt):
        run(source(BUCKETS), out, progress=After(300_000, interrupt), **options)
    run(source(BUCKETS), out, **options)
    assert snapshot(out) == snapshot(made(source(WHOLE), tmp_path / "at once", to="megatron-ranks", optimizer=True))


def test_a_run_is_streamed_from_a_bucket_to_a_bucket(s3, out):
    bucket = made(source(WHOLE), s3.url("whole"), optimizer=True, validate="none")
    moved = made(bucket, s3.url("ranks"), to="megatron-ranks", pp=2, optimizer=True, stream=True)
    assert hashes(made(moved, out, to="megatron", optimizer=True, stream=True)) == recorded(WHOLE)["state"]


def test_the_summary_says_what_is_dropped_and_how_to_resume(tmp_path, out):
    result = run(source(BUCKETS), out, to="megatron-ranks", pp=2, optimizer=True)
    assert "--use-distributed-optimizer --no-load-rng --ckpt-format torch " in result.how_to_load
    assert "--pipeline-model-parallel-size 2" in result.how_to_load
    (left,) = [names for rule, names in result.report.dropped.items() if "RNG" in rule]
    assert {name[:5] for name in left} == {"rng_s", "rerun"}
    assert result.report.checks[-1].name == "masters"
    (notice,) = {*run(source(BUCKETS), tmp_path / "weights", validate="none").report.warnings} - {
        *result.report.warnings
    }
    assert "--optimizer" in notice


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fill": "random"}, "--fill"),
        ({"lora": "/adapter"}, "--lora"),
        ({"layers": 2}, "--layers"),
        ({"dtype": "fp16"}, "--dtype fp16"),
        ({"to": "hf"}, "does not apply to hf"),
        ({"to": "bridge"}, "does not apply to bridge"),
    ],
)
def test_options_that_make_the_state_meaningless_are_refused(out, options, cause):
    refuses(f"--optimizer .*{cause}", source(WHOLE), out, optimizer=True, **options)


def test_a_source_without_a_run_is_refused(fixtures, out):
    refuses("--optimizer needs a run", fixtures / "llama-tied-dist-tp2-pp2" / "checkpoint", out, optimizer=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"optimizer": "muon"}, "'muon'"),
        ({"use_distributed_optimizer": False}, "--use-distributed-optimizer"),
        ({"use_precision_aware_optimizer": True}, "precision-aware"),
        ({"fp8_param_gather": True}, "FP8 parameters"),
        ({"fp8": "hybrid"}, "FP8 with delayed scaling"),
        ({"tensor_model_parallel_size": 4}, "cannot be proved"),
        ({"transformer_impl": "local"}, "cannot be proved"),
    ],
)
def test_other_optimizers_and_layouts_are_refused(stating, out, fields, cause):
    stating(**fields)
    refuses(cause, source(BUCKETS), out, optimizer=True)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("distrib_optim.pt", lambda saved: saved.pop("buckets_coalesced"), "lacks buckets_coalesced"),
        ("distrib_optim.pt", lambda saved: saved.update({0: {"param_torch:uint8": saved[0][BF16]}}), "FP8"),
        ("distrib_optim.pt", lambda saved: saved.update({0: {BF16: {"numel_unpadded": 64}}}), "cannot be proved"),
        ("distrib_optim.pt", lambda saved: [own.pop("exp_avg") for own in saved[0].values()], "'exp_avg' .* missing"),
        ("model_optim_rng.pt", lambda saved: saved["optimizer"]["optimizer"]["param_groups"][0].update(step=4), "4, 5"),
        ("model_optim_rng.pt", lambda saved: saved.pop("opt_param_scheduler"), "no opt_param_scheduler"),
    ],
)
def test_state_that_is_damaged_or_of_another_form_is_refused(ranks, out, name, change, cause):
    edit(ranks, name, change)
    refuses(cause, ranks, out, optimizer=True)


def test_a_loss_scale_is_carried(ranks, out):
    scaler = {"scale": torch.tensor([1024.0]), "growth_tracker": 5, "hysteresis_tracker": 2}
    edit(ranks, "model_optim_rng.pt", lambda saved: saved["optimizer"].update(grad_scaler=scaler))
    assert (
        load(made(ranks, out, to="megatron", optimizer=True) / ITERATION / "common.pt")["optimizer"]["grad_scaler"]
        == scaler
    )


def test_inspect_says_whether_and_where_a_run_resumes(fixtures, stating, capsys):
    def said(folder, *flags):
        assert cli(["inspect", str(folder), *flags]) == 0
        return " ".join(capsys.readouterr().out.split())

    found = json.loads(said(source(EXPERTS), "--json"))["resume"]
    assert found == {
        "form": "dp_reshardable",
        "layouts": "any DP, but only TP 1, PP 1, EP 2, ETP 1",
        "iteration": 5,
        "consumed_samples": 40,
        "obstacle": None,
    }
    assert "as it is: at any TP, PP and DP" in said(source(WHOLE))
    assert "no: it holds no optimizer state" in said(fixtures / "llama-tied-dist-tp2-pp2" / "checkpoint")
    stating(optimizer="sgd")
    assert "convert --optimizer: no. The run's optimizer is 'sgd'" in said(source(WHOLE))


def test_diff_compares_the_state_when_it_is_asked_to(ranks, tmp_path, capsys):
    def diff(other, *flags):
        status = cli(["diff", str(source(WHOLE)), str(other), "--json", *flags])
        return status, json.loads(capsys.readouterr().out)

    assert diff(ranks, "--optimizer")[0] == diff(source(RANKS), "--optimizer")[0] == 0
    edit(ranks, "distrib_optim.pt", lambda saved: saved[0][BF16]["exp_avg"][7:8].add_(1))
    edit(ranks, "model_optim_rng.pt", lambda saved: setattr(saved["args"], "consumed_train_samples", 48))
    status, found = diff(ranks, "--optimizer")
    assert (diff(ranks)[0], status, [*found["tensors"]]) == (0, 1, ["exp_avg of lm_head.weight"])
    assert found["config"] == {"run.consumed_train_samples": {"a": 40, "b": 48}}
    assert diff(made(ranks, tmp_path / "weights"), "--optimizer")[1]["findings"] == ["B holds no optimizer state"]
