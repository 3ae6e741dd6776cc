"""Real NeMo 2 builds each family from the context that is written, and what it saves is read back."""

import json
import shutil

import pytest
import transformers

from ckptflow.families.common.registry import model_of
from ckptflow.formats.megatron.nemo2 import MODELS as PACKAGE
from ckptflow.formats.megatron.nemo2 import class_defaults
from support import families
from support.families import LLAMA3, MODELS
from support.jobs import made
from support.models import assert_same_weights, read_json, weights
from support.oracles import batch_logits, largest_difference, run_script
from support.sampling import if_sampled

pytestmark = [pytest.mark.conformance, if_sampled("nemo2")]

CASES = {name: (name, {}) for name in MODELS if name != "llama-3.1"} | {
    "llama-3.1": ("llama-3.1", {"rope_scaling": {"rope_type": "llama3", **LLAMA3, "high_freq_factor": 8.0}}),
    "gemma2": ("gemma2", {"layer_types": ["full_attention", "sliding_attention"] * 2}),
}
LAYOUTS = {"mistral": {"tp": 2, "pp": 2, "first_stage_layers": 1}, "mixtral": {"tp": 2, "ep": 2, "vocab_multiple": 64}}
CLASSES = {
    "llama": ("LlamaModel", "LlamaConfig"),
    "llama-3.1": ("LlamaModel", "Llama31Config"),
    "mistral": ("MistralModel", "MistralConfig7B"),
    "gemma": ("GemmaModel", "GemmaConfig2B"),
    "mixtral": ("MixtralModel", "MixtralConfig8x7B"),
    "nemotron": ("NemotronModel", "Nemotron3Config4B"),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("nemo2")


@pytest.fixture(scope="module")
def sources(work, fixtures):
    found = {case: families.make(name, work / case, **changes) for case, (name, changes) in CASES.items()}
    transformers.AutoTokenizer.from_pretrained(fixtures / "llama-nemo2" / "hf").save_pretrained(found["llama"].folder)
    for file in (fixtures / "llama-nemo2" / "hf").glob("*token*"):
        shutil.copy(file, found["mistral"].folder)
    return found


@pytest.fixture(scope="module")
def nemo_logits(work, sources):
    lines = {}
    for case, tiny in sources.items():
        lines[case] = [made(tiny.folder, work / f"{case}.ours", to="nemo2", **LAYOUTS.get(case, {}))]
        lines[case] += ["--config", tiny.twin / "config.json", "--report", work / f"{case}.json"]
        lines[case] += ["--resave", work / f"{case}.theirs"]
    return batch_logits("nemo2", lines)


@pytest.mark.parametrize("case", CASES)
def test_nemo_gives_the_logits_of_transformers(sources, nemo_logits, case):
    assert largest_difference(nemo_logits[case], sources[case].logits) < 1e-4


@pytest.mark.parametrize("case", CLASSES)
def test_the_context_has_the_familys_classes_and_the_tokenizer(work, nemo_logits, case):
    report = read_json(work / f"{case}.json")
    assert (report["model"], report["config"]) == CLASSES[case]
    assert (report["fields"]["num_layers"], report["fields"]["hidden_size"]) == (4, 48)
    assert bool(report["tokenizer_size"]) == (case in ("llama", "mistral"))


@pytest.mark.parametrize("case", CASES)
def test_what_nemo_saves_converts_to_the_source(work, sources, nemo_logits, out, case):
    source, given = sources[case].folder, {"config": sources[case].folder / "config.json"} if case in LAYOUTS else {}
    back, expected = (
        weights(made(work / f"{case}.theirs", out, to="hf", allow=families.allowed_for(case, "nemo2"), **given)),
        weights(source),
    )
    for name in [name for name in expected if "inv_freq" in name or (case == "baichuan" and "lm_head" in name)]:
        del expected[name]
        back.pop(name, None)
    assert_same_weights(back, expected)
    ours, theirs = (model_of(read_json(folder / "config.json")).facts for folder in (source, out))
    assert ours.differences(theirs) == {}


def test_the_table_of_defaults_is_nemos():
    real = json.loads(run_script("nemo2/oracle.py", "--defaults"))
    names = class_defaults.classes()
    assert len(names) > 60
    for name in names:
        ours = class_defaults.of(name)
        assert ours == {field: real[PACKAGE + name][field] for field in ours}, name
