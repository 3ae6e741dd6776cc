"""What ckptflow writes, in Meta's reference code and in MindFormers, against transformers' logits."""

import subprocess

import pytest
from safetensors.torch import load_file

from support import demo
from support.environment import with_real_hub
from support.fused import fuse
from support.jobs import COMMAND, made, refuses, run
from support.llama_formats import SCALED, other_family, plain_llama, unpack
from support.models import assert_same_weights, edit_json, logits
from support.oracles import batch_logits, largest_difference
from support.sampling import if_sampled

pytestmark = pytest.mark.conformance

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
WRONG = "wrong rotary layout"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds the real model in hf/."""
    home = tmp_path_factory.mktemp("smol")
    subprocess.run([*COMMAND, "convert", demo.PINNED, home / "hf", "--direct"], env=with_real_hub(home), check=True)
    return home


@pytest.fixture(scope="module")
def smol(home):
    """The real model in each format, from Hugging Face and from the other one; and its logits."""
    meta, mindspore = (
        made(home / "hf", home / "meta", to="meta", tp=3),
        made(home / "hf", home / "a.ckpt", to="mindspore"),
    )
    outputs = {
        "meta": [meta, made(mindspore, home / "meta-again", to="meta")],
        "mindspore": [mindspore, made(meta, home / "b.ckpt", to="mindspore")],
    }
    return outputs, logits(home / "hf")


class Cases:
    def __init__(self, folder, to):
        self.folder, self.to, self.outputs, self.expected = folder, to, {}, {}
        self.meta, self.mindspore = (unpack(name, folder / f"{name}-samples") for name in ("meta", "mindspore"))

    def add(self, name, source, expected, **options):
        destination = self.folder / f"{len(self.outputs)}{'.ckpt' if self.to == 'mindspore' else ''}"
        self.outputs[name], self.expected[name] = made(source, destination, to=self.to, **options), expected

    def add_samples(self):
        for case in sorted([*self.meta.iterdir(), *self.mindspore.iterdir()]):
            expected = load_file(case / "logits.safetensors")["logits"]
            hints = {"config": case / "hf" / "config.json"} if case.parent == self.mindspore else {}
            hints |= {"old_rotary_layout": case.name.startswith("old")}
            split = {"tp": 2} if self.to == "meta" and case.name != "llama31-1shard" else {}
            self.add(f"{case.name} from its twin", case / "hf", expected)
            self.add(case.name, case / "checkpoint", expected, **hints, **split)
            if case.name == "old-layout-gqa":
                self.add(WRONG, case / "checkpoint", expected, config=hints["config"])

    def add_model(self, source, **options):
        self.add(source.name, source, logits(source), **options)

    def check(self, smol):
        outputs, real = smol
        found = batch_logits(
            self.to, {name: [path] for name, path in self.outputs.items()} | {path: [path] for path in outputs[self.to]}
        )
        errors = {name: largest_difference(found[name], expected) for name, expected in self.expected.items()}
        real_errors = [largest_difference(found[path], real) for path in outputs[self.to]]
        assert errors.pop(WRONG) > 1
        assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
        assert all(error < 1e-3 for error in real_errors), real_errors


@if_sampled("meta")
def test_metas_reference_code(smol, tmp_path):
    cases = Cases(tmp_path, "meta")
    cases.add_samples()
    cases.add_model(plain_llama(tmp_path / "tied", tie_word_embeddings=True), tp=4)
    cases.add_model(plain_llama(tmp_path / "llama2", vocab_size=32000, rope_theta=10000.0), tp=2)
    cases.add_model(plain_llama(tmp_path / "code-llama", vocab_size=32016, rope_theta=1e6), tp=2)
    cases.add_model(other_family(tmp_path / "phi3", "phi3"), tp=2)
    cases.check(smol)


@if_sampled("mindspore")
def test_mindformers(smol, tmp_path):
    cases = Cases(tmp_path, "mindspore")
    cases.add_samples()
    scalings = [SCALED | {"factor": 32.0, "original_max_position_embeddings": 16}, YARN]
    for scaling in [*scalings, {"rope_type": "linear", "factor": 3.0}]:
        cases.add_model(plain_llama(tmp_path / scaling["rope_type"], rope_scaling=scaling))
    cases.add_model(plain_llama(tmp_path / "biases", attention_bias=True, rms_norm_eps=1e-6))
    cases.add_model(other_family(tmp_path / "qwen2", "qwen2", tie_word_embeddings=True))
    edit_json((padded := plain_llama(tmp_path / "pad-is-eos")) / "config.json", pad_token_id=17, eos_token_id=[2, 17])
    cases.add_model(padded, crc=True, unit_size=50_000)
    cases.check(smol)


@if_sampled("mindspore")
def test_trained_weights_show_the_order_of_fused_rows(home, tmp_path, out):
    options = fuse(home / "hf", tmp_path / "interleaved")
    assert "w_gate_hidden" not in str(run(tmp_path / "interleaved", out, **options).report.warnings)
    for ranks, message in ((1, "Give --fused-order stacked"), (3, "for 3 ranks")):
        fuse(home / "hf", tmp_path / str(ranks), ranks)
        refuses(message, tmp_path / str(ranks), out, **options)
    assert_same_weights(made(tmp_path / "1", tmp_path / "back", fused_order="stacked", **options), home / "hf")
