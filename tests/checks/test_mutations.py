"""Each classic mistake, planted in staged output, fails the job by name, and `diff` recognises it."""

import json
import shutil

import pytest

from ckptflow.cli.app import run as cli
from support.jobs import made
from support.models import make_llama
from support.mutations import HF_MUTATIONS, RANK_MUTATIONS, SQUARE, fails, skip_bytes, tamper

RANKS = ["--to", "megatron-ranks", "--tp", "2"]
CASES = [pytest.param([], mutation, id=f"hf-{name}") for name, mutation in HF_MUTATIONS.items()]
CASES += [pytest.param(RANKS, mutation, id=f"ranks-{name}") for name, mutation in RANK_MUTATIONS.items()]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("source"), **SQUARE)


@pytest.mark.parametrize(("options", "mutation"), CASES)
def test_the_job_exits_with_1_names_the_cause_and_publishes_nothing(
    source, out, monkeypatch, capsys, options, mutation
):
    tamper(monkeypatch, mutation.plant)
    assert cli(["convert", str(source), str(out), "--direct", *options]) == 1
    assert mutation.named in capsys.readouterr().err
    assert list(out.parent.iterdir()) == []


def test_a_failure_says_which_mistake_it_is(source, out, monkeypatch):
    tamper(monkeypatch, RANK_MUTATIONS["kv"].plant)
    fails("Recognised: K and V swapped", source, out, to="megatron-ranks", tp=2, validate="logits")


@pytest.mark.parametrize("mutation", HF_MUTATIONS.values(), ids=HF_MUTATIONS)
def test_logits_alone_names_the_first_layer_that_diverges(source, out, monkeypatch, mutation):
    skip_bytes(monkeypatch)
    tamper(monkeypatch, mutation.plant)
    cause = (
        mutation.named
        if mutation.layer is None
        else rf"first at layer {mutation.layer} \(model.layers.{mutation.layer}\)"
    )
    fails(cause, source, out, validate="logits")


def test_a_cast_leaves_no_room_for_a_small_mistake(source, out, monkeypatch):
    skip_bytes(monkeypatch)
    tamper(monkeypatch, HF_MUTATIONS["epsilon"].plant)  # it changes far less than the cast does
    fails("first at layer 0", source, out, validate="logits", dtype="bf16")


@pytest.mark.parametrize(("options", "mutation"), [case for case in CASES if case.id != "ranks-padding"])
def test_diff_recognises_it(source, out, capsys, options, mutation):
    mutation.plant(made(source, out, to="megatron-ranks", tp=2) if options else shutil.copytree(source, out))
    assert cli(["diff", str(source), str(out), "--json"]) == 1
    found = json.loads(text := capsys.readouterr().out)
    assert {tensor["mistake"] for tensor in found["tensors"].values()} <= {mutation.found}
    assert mutation.found is None or [finding for finding in found["findings"] if mutation.found in finding]
    assert mutation.named in text
    assert cli(["diff", str(out), str(source)]) == 1
    assert mutation.found in (None, "zeroed values") or mutation.found in capsys.readouterr().out
