"""`ckptflow.inspect` and `ckptflow.diff`."""

import json

import pytest

import ckptflow
from ckptflow.cli.app import run as cli
from support.jobs import made
from support.models import edit_weights, weights


def test_they_return_what_the_commands_print(llama, out, capsys):
    made(llama, out, to="megatron", tp=2)
    found = ckptflow.inspect(out, verify=True)
    assert (type(found), found.format, found.tp, found.verification.passed()) == (
        ckptflow.Inspection,
        "megatron",
        2,
        True,
    )
    assert ckptflow.diff(llama, out).equal

    edit_weights(llama, {"model.norm.weight": weights(llama)["model.norm.weight"] + 1})
    differing = ckptflow.diff(llama, out)
    assert (type(differing), differing.equal, [*differing.tensors]) == (ckptflow.Diff, False, ["model.norm.weight"])
    assert ckptflow.diff(llama, out, atol=2).equal
    for returned, arguments in ((found, ["inspect", out, "--verify"]), (differing, ["diff", llama, out])):
        cli([*map(str, arguments), "--json"])
        assert json.loads(capsys.readouterr().out) == json.loads(returned.model_dump_json())


def test_hints_are_heeded_and_a_misspelt_one_is_refused(llama, tmp_path):
    config = (llama / "config.json").rename(tmp_path / "config.json")
    assert ckptflow.inspect(llama, config=config).layers == 4
    with pytest.raises(TypeError, match="megatron_legacy"):
        ckptflow.diff(llama, llama, legacy=True)
    with pytest.raises(ckptflow.BadInputError, match="interleaved or stacked"):
        ckptflow.inspect(llama, fused_order="stack")
