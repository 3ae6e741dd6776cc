"""The row orders of MindFormers' fused matrices, which a file does not state."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.fused import fuse, with_old_rotary_order
from support.jobs import command, made, refuses, run
from support.llama_formats import plain_llama, unpack
from support.models import assert_same_weights, logits


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    return unpack("mindspore", tmp_path_factory.mktemp("mindspore")) / "qkv-concat" / "stacked"


def llama_with(folder, change_up):
    model = plain_llama(folder, torch.bfloat16, intermediate_size=256)
    weights = load_file(model / "model.safetensors")
    for name in [name for name in weights if "up_proj" in name]:
        weights[name] = change_up(weights[name], weights[name.replace("up_proj", "gate_proj")])
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its neurons' two rows lean toward or away from each other, as after training."""
    signs = torch.tensor([1, -1, -1, 1]).repeat(64)[:, None]
    return llama_with(tmp_path_factory.mktemp("trained") / "hf", lambda up, gate: up + signs * gate / 3)


def about_order(result):
    return " ".join(warning for warning in result.report.warnings if "w_gate_hidden" in warning)


def test_what_an_old_mindformers_saved_gives_its_logits(stacked, tmp_path, out):
    options, expected = {"to": "hf", "config": stacked / "params.json"}, load_file(stacked / "logits.safetensors")
    assert not about_order(run(stacked / "model.ckpt", out, fused_order="Stacked", **options))
    torch.testing.assert_close(logits(out), expected["logits"], atol=1e-4, rtol=0)

    assert "give --fused-order stacked" in about_order(run(stacked / "model.ckpt", tmp_path / "wrong", **options))
    assert (logits(tmp_path / "wrong") - expected["logits"]).abs().max() > 1


def test_diff_and_inspect_take_the_order(stacked, out):
    file, config = stacked / "model.ckpt", stacked / "params.json"
    run(file, out, to="hf", config=config, fused_order="stacked")
    flags = ["--config", config, "--json", "--fused-order"]
    assert json.loads(command("diff", file, out, *flags, "stacked").stdout)["equal"]
    assert not json.loads(command("diff", file, out, *flags, "interleaved").stdout)["equal"]
    assert command("inspect", file, *flags, "stacked").returncode == 0


@pytest.mark.parametrize(("ranks", "order"), [(None, None), (None, "interleaved"), (1, "stacked")])
def test_weights_that_confirm_the_order_need_no_warning(trained, tmp_path, out, ranks, order):
    options = fuse(trained, tmp_path / "fused", ranks)
    assert not about_order(run(tmp_path / "fused", out, fused_order=order, **options))
    assert_same_weights(out, trained)


@pytest.mark.parametrize(
    ("ranks", "message"),
    [(1, "are stacked, not interleaved. Give --fused-order stacked"), (2, "for 2 ranks.*cannot"), (4, "for 4 ranks")],
)
def test_weights_that_show_another_order_are_refused(trained, tmp_path, out, ranks, message):
    options = fuse(trained, tmp_path / "fused", ranks)
    refuses(message, tmp_path / "fused", out, validate="none", **options)


def test_a_stated_order_does_not_stand_against_the_weights(trained, tmp_path, out):
    options = fuse(trained, tmp_path / "fused")
    refuses("are interleaved, not stacked", tmp_path / "fused", out, fused_order="stacked", **options)


@pytest.mark.parametrize("value", [0.0, 0.5, torch.nan, torch.inf])
def test_weights_without_a_direction_show_nothing(tmp_path, out, value):
    model = llama_with(tmp_path / "hf", lambda up, _gate: torch.full_like(up, value))
    options = fuse(model, tmp_path / "fused") | {"allow": ["non-finite"]}
    assert "give --fused-order stacked" in about_order(run(tmp_path / "fused", out, **options))


@pytest.mark.parametrize("ranks", [None, 1, 2, 4])
def test_rows_that_only_resemble_their_own_matrix_show_nothing(tmp_path, out, ranks):
    options = fuse(llama_with(tmp_path / "hf", lambda up, _gate: up + 3 * up[0]), tmp_path / "fused", ranks)
    assert "give --fused-order stacked" in about_order(run(tmp_path / "fused", out, **options))


def test_another_order_rewrites_the_output(stacked, tmp_path, out):
    file, options = stacked / "model.ckpt", {"to": "hf", "config": stacked / "params.json"}
    run(file, out, **options)
    run(file, out, fused_order="stacked", overwrite=True, **options)
    assert_same_weights(out, made(file, tmp_path / "fresh", fused_order="stacked", **options))


def test_the_option_is_for_mindspore_alone(trained, out):
    refuses("--fused-order does not apply to a hf source", trained, out, fused_order="stacked")


@pytest.fixture(scope="module")
def rotating(tmp_path_factory):
    """Each pair of its query rows is the key's pair, turned, as in a head that attends to a fixed distance."""
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
    model = plain_llama(tmp_path_factory.mktemp("rotating") / "hf", **sizes)
    weights = load_file(model / "model.safetensors")
    for name in [name for name in weights if "q_proj" in name]:
        first, second = weights[name.replace("q_proj", "k_proj")].view(4, 2, 16, -1).unbind(1)
        weights[name] = weights[name] + torch.stack([second, -first], 1).flatten(0, 2) / 3
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


@pytest.mark.parametrize("is_old", [True, False])
def test_trained_weights_show_their_rotary_order(rotating, tmp_path, out, is_old):
    options = fuse(with_old_rotary_order(rotating, tmp_path / "old") if is_old else rotating, tmp_path / "ms")
    advice = "Give --old-rotary-layout" if is_old else "Leave out --old-rotary-layout"
    refuses(advice, tmp_path / "ms", out, old_rotary_layout=not is_old, **options)
    assert_same_weights(made(tmp_path / "ms", out, old_rotary_layout=is_old, **options), rotating)


def test_the_defaults_of_mindformers_are_not_taken_for_a_later_models(tmp_path, out):
    file = made(plain_llama(tmp_path / "hf", vocab_size=32016), tmp_path / "there", to="mindspore") / "model.ckpt"
    (bare := tmp_path / "bare").mkdir()
    (bare / "params.json").write_text('{"dim": 48, "n_heads": 4}')
    file.rename(bare / "m.ckpt")
    refuses("rope_theta is 10000.*--allow guessed-setting", bare / "m.ckpt", out, to="hf", config=bare / "params.json")
