"""Every causal language model in the installed transformers: built tiny, cut, and judged by transformers itself.

The layers of inkling2_text, reformer and xlm cannot be skipped, so only those that keep their place are compared.
SWEEP_SAMPLE=N runs the required architectures and N others, drawn with SWEEP_SEED (default 0).
"""

import json
import random
import re
import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers

from ckptflow import BadInputError
from ckptflow.transforms.select.layers import parse_selection
from support.cuts import CAUSAL_LM, assert_cut, assert_generates, inputs_for
from support.environment import OUTER, ROOT
from support.jobs import made
from support.models import assert_same_weights, load_strictly, read_json, weights
from support.tiny import CAUSAL, save_tiny
from support.trainers import assert_exported_as_saved

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

REQUIRED = ["deepseek_v3", "qwen3_moe", "gemma3", "gemma3_text", "gpt_oss", "jamba", "nemotron_h", "qwen3_next"]
NOT_BUILT = ["blt", "emu3", "gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"]
NOT_BUILT += ["dots3_note"]
BUILT = [name for name in CAUSAL if name not in NOT_BUILT]
NOT_EXPORTED = ["inkling2_loop_text"]  # saving picks rows by a list, whose values an empty tensor does not show
WITH_TOWERS = ["mllama"]
COUNTS, SELECTIONS = ["2", "6"], ["0-2,7", "1,4-5"]


def types(names, cuts):
    return dict.fromkeys(names.split(), cuts)


# Any other refusal fails the sweep, and so does a cut that is listed here and goes through.
REFUSED = (
    types("dory hrm_text inkling2_loop_text minimax", COUNTS + SELECTIONS)
    | types("beam diffllama inkling2_text kolibri1_1 rwkv zamba zamba2", SELECTIONS)
    | types("gemma4 gemma4_text gemma4_unified gemma4_unified_text", ["2"])
    | types("olmo_hybrid", ["2", "1,4-5"])
    | types("gemma3n_text hy_v4", ["0-2,7"])
    | types("modernbert-decoder zaya", ["1,4-5"])
)
DERIVED = ("layer_types", "mlp_layer_types", "no_rope_layers", "moe_layers", "layer_rope_theta", "indexer_types")


def chosen():
    if not (size := OUTER.get("SWEEP_SAMPLE")):
        return BUILT
    others = [name for name in BUILT if name not in REQUIRED]
    return REQUIRED + random.Random(OUTER.get("SWEEP_SEED", "0")).sample(others, min(int(size), len(others)))


class Subject:
    def __init__(self, model_type, folder):
        self.type = model_type
        self.model_class = transformers.AutoModelForImageTextToText if model_type in WITH_TOWERS else CAUSAL_LM
        self.folder = save_tiny(model_type, folder, self.model_class)
        self.model = self.load(folder)

    def load(self, folder):
        return load_strictly(folder, self.model_class)

    def check_cut(self, source, model, out, layers):
        kept = [layer for run in parse_selection(layers) for layer in run]
        return assert_cut(model, made(source, out, layers=layers), kept, self.model_class)


@pytest.fixture(scope="module", params=chosen())
def subject(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    yield Subject(request.param, folder)
    shutil.rmtree(folder)


@torch.no_grad()
def assert_runs(model):
    assert model(**inputs_for(model))[0].isfinite().all()


@pytest.mark.parametrize("layers", COUNTS + SELECTIONS)
def test_layers(subject, out, layers):
    if layers in REFUSED.get(subject.type, ()):
        with pytest.raises(BadInputError, match=r"layers.* |layer \d"):
            made(subject.folder, out, layers=layers)
        return
    cut = subject.check_cut(subject.folder, subject.model, out, layers)
    if layers == COUNTS[0]:
        try:
            assert_generates(cut)
        except Exception:
            with pytest.raises(Exception):  # noqa: B017, PT011 - then the whole model must fail too
                assert_generates(subject.model)


def without_derived_lists(config):
    return {
        name: without_derived_lists(value) if name == "text_config" else value
        for name, value in config.items()
        if name not in DERIVED
    }


def test_a_config_that_leaves_its_lists_to_transformers(subject, tmp_path):
    config = read_json(subject.folder / "config.json")
    bare = without_derived_lists(config)
    if bare == config:
        pytest.skip("it has no such list")
    source = shutil.copytree(subject.folder, tmp_path / "source")
    (source / "config.json").write_text(json.dumps(bare))
    try:
        assert_runs(model := subject.load(source))
    except Exception:
        pytest.skip("transformers needs the lists")
    for layers in {"6", "1,4-5"} - set(REFUSED.get(subject.type, ())):
        subject.check_cut(source, model, tmp_path / layers, layers)


def test_experts(subject, out):
    if not any(re.search("experts|input_linear", name) for name in subject.model.state_dict()):
        pytest.skip("it has no experts")
    cut = subject.load(made(subject.folder, out, experts=3))
    whole = subject.model.state_dict()
    smaller = {name: tensor for name, tensor in cut.state_dict().items() if tensor.shape != whole[name].shape}
    assert smaller
    for name, tensor in smaller.items():
        assert tensor.dim() < 3 or torch.equal(tensor, whole[name][:3]), name
    assert_runs(cut)


def test_export_of_a_training_run(subject, tmp_path):
    model = subject.model_class.from_config(subject.model.config)  # as loaded, it would remember its stored names
    refusal = pytest.raises(BadInputError, match="save it from there")
    with refusal if subject.type in NOT_EXPORTED else nullcontext():
        assert_exported_as_saved(model, tmp_path)


def test_fill(subject, out):
    assert_runs(subject.load(made(subject.folder, out, fill="random")))
    shapes = [sorted(tensor.shape for tensor in weights(folder).values()) for folder in (out, subject.folder)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_cast(subject, out, name, dtype):
    folders = made(subject.folder, out, dtype=name), subject.folder
    ours, theirs = (subject.model_class.from_pretrained(folder, dtype=dtype) for folder in folders)
    assert_same_weights(ours.state_dict(), theirs.state_dict())


def test_the_docs_list_the_result():
    page = " ".join((ROOT / "docs" / "cutting.md").read_text().partition("## Architectures")[2].split())
    assert {*REFUSED, *NOT_BUILT} - set(re.findall(r"[\w-]+", page)) == set()
    passing = [name for name in BUILT if set(COUNTS) - set(REFUSED.get(name, ()))]
    assert set(REQUIRED) <= set(passing)
    assert len(passing) >= 100
    assert f"{len(passing)} of the {len(BUILT)} " in page
