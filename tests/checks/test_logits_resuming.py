"""The logits check downloads each layer once, and a retry goes on from the last finished layer."""

from collections import Counter

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

from ckptflow.checks.logits.layer_receipt import Header, LayerReceipt
from ckptflow.errors import BadInputError
from ckptflow.pipeline.job import Progress
from ckptflow.pipeline.run import model_runs
from ckptflow.pipeline.staging import DiskStaging
from ckptflow.storage.cache.remote import StreamedRemote
from support.environment import STORED
from support.jobs import flip_bit, run, snapshot
from support.models import SIZES, make_llama, save_random
from support.mutations import HF_MUTATIONS, fails, skip_bytes, tamper

ALL = {0: 2, 1: 2, 2: 2, 3: 2}
LAST_TWO = {2: 2, 3: 2}


class Layers(Progress):
    """Counts the layers that run on real weights, and interrupts the job as the layer `fatal` begins."""

    def __init__(self):
        self.ran, self.fatal, self.done, self.after = Counter(), None, 0, lambda _layer, state: state

    def advance(self, phase, size):
        self.done += size if phase == "logits" else 0

    def kill(self, source, destination, **options):
        self.fatal = 2
        with pytest.raises(KeyboardInterrupt):
            run(source, destination, validate="logits", **options)
        self.fatal = None

    def complete(self, source, destination, **options):
        self.ran.clear()
        self.done = 0
        report = run(source, destination, progress=self, validate="logits", **options).report
        return report.model_dump(exclude={"tasks"}), self.done


@pytest.fixture
def layers(monkeypatch):
    def forward(self, state, *args, original=LlamaDecoderLayer.forward, **options):
        if state.any():
            if self.self_attn.layer_idx == layers.fatal:
                raise KeyboardInterrupt
            layers.ran[self.self_attn.layer_idx] += 1
        return layers.after(self, original(self, state, *args, **options))

    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    return (layers := Layers())


def receipts(tmp_path):
    return sorted(tmp_path.rglob("*.layer"))


@pytest.mark.parametrize(("options", "left"), [({}, LAST_TWO), ({"layers": 3, "dtype": "bf16"}, {2: 4})], ids=str)
def test_a_retry_runs_only_the_unfinished_layers_and_reports_the_same(llama, tmp_path, out, layers, options, left):
    unbroken = layers.complete(llama, tmp_path / "unbroken", **options)
    layers.kill(llama, out, **options)
    assert layers.complete(llama, out, memory="9MB", **options) == unbroken
    assert layers.ran == left
    assert (snapshot(out), receipts(tmp_path)) == (snapshot(tmp_path / "unbroken"), [])


def test_another_worker_resumes_from_s3_and_downloads_each_layer_once(hub, s3, tmp_path, layers, monkeypatch):
    source = make_llama(tmp_path / "source", dtype=torch.float32, intermediate_size=700)
    hub.publish("org/model", source)
    fetched, options = {}, {"stream": True, "to": "megatron", "dtype": "bf16", "layers": 3}

    def download(self, file, offset, buffer, original=StreamedRemote._download):
        fetched.setdefault(file.location[:2], []).append(len(buffer))
        original(self, file, offset, buffer)

    def check(*args, original=model_runs.logits.check):
        fetched.clear()
        try:
            return original(*args)
        finally:
            counts.append({place: (sum(sizes), len(sizes)) for place, sizes in fetched.items()})

    counts = []
    monkeypatch.setattr(StreamedRemote, "_download", download)
    monkeypatch.setattr(model_runs.logits, "check", check)
    layers.kill("org/model", s3.url("out"), **options)
    monkeypatch.setenv("CKPTFLOW_CACHE_DIR", str(tmp_path / "another worker"))
    layers.complete("org/model", s3.url("out"), **options)
    assert layers.ran == {2: 4}
    layer = sum(
        own.numel() for own in LlamaDecoderLayer(transformers.AutoConfig.from_pretrained(source), 0).parameters()
    )
    for place, width in (("hf", 4), ("s3", 2)):
        assert [own[place][0] / width / layer for own in counts] == pytest.approx([2.1, 1.1], abs=0.1)
        assert sum(own[place][1] for own in counts) < 20  # it has 30 tensors
    assert not s3.leftovers()


@pytest.mark.parametrize("damage", ["bit", "swapped"])
def test_damaged_receipts_are_not_believed(llama, tmp_path, out, layers, damage):
    layers.kill(llama, out)
    contents = [path.read_bytes() for path in receipts(tmp_path)]
    for path, content, other in zip(receipts(tmp_path), contents, [*contents[1:], contents[0]], strict=True):
        path.write_bytes(other if damage == "swapped" else content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    layers.complete(llama, out)
    assert layers.ran == ALL


def test_receipts_do_not_speak_for_bytes_that_were_written_again(llama, tmp_path, out, layers, monkeypatch):
    layers.kill(llama, out)
    flip_bit(next(tmp_path.rglob("files/model.safetensors")), -1)
    kept = {path: path.read_bytes() for path in receipts(tmp_path)}

    def plant(folder):
        HF_MUTATIONS["shift"].plant(folder)
        for path, content in kept.items():
            path.write_bytes(content)

    skip_bytes(monkeypatch)
    tamper(monkeypatch, plant)
    fails("first at layer 0", llama, out, validate="logits")


def test_states_that_another_processor_rounded_otherwise_refuse_nothing(llama, out, layers):
    layers.after = lambda _layer, state: state + (layers.ran.total() == 1)
    layers.kill(llama, out)
    layers.after = lambda _layer, state: state
    report, _ = layers.complete(llama, out)
    assert ({layer["error"] for layer in report["layers"]}, layers.ran) == ({0}, Counter(ALL) + Counter(LAST_TWO))


@pytest.mark.parametrize("effect", ["random numbers", "a note"])
def test_a_layer_that_leaves_more_than_its_output_runs_again(llama, out, layers, effect):
    def after(layer, state):
        if layer.self_attn.layer_idx == 1 and effect == "a note":
            layer.self_attn.config.shared = state
        return state + torch.rand(1) if layer.self_attn.layer_idx == 1 and effect != "a note" and state.any() else state

    layers.after = after
    layers.kill(llama, out)
    layers.complete(llama, out)
    assert layers.ran == {1: 2} | LAST_TWO


def test_a_staging_that_takes_no_receipts_fails_nothing(llama, out, layers, monkeypatch):
    def write(self, name, content, original=DiskStaging.write_receipt):
        if name.endswith(".layer"):
            raise BadInputError("Permission denied.")
        original(self, name, content)

    monkeypatch.setattr(DiskStaging, "write_receipt", write)
    assert layers.complete(llama, out)[0]["level"] == "logits"


def test_passes_that_choose_other_experts_download_each_once(hub, tmp_path, out, monkeypatch):
    def route(self, state, original=MixtralTopKRouter.forward):
        *rest, chosen = original(self, state)
        is_cast = (self.weight + 0).equal((self.weight + 0).bfloat16().float())
        return *rest, chosen if is_cast else chosen % 8 * 3

    config = transformers.MixtralConfig(**SIZES | {"num_hidden_layers": 1}, num_local_experts=24)
    hub.publish("org/model", save_random(config, tmp_path / "moe", dtype=torch.float32))
    expert = 3 * 4 * config.hidden_size * config.intermediate_size
    monkeypatch.setattr("ckptflow.checks.logits.weights.BLOCK_BYTES", expert)
    monkeypatch.setattr("ckptflow.checks.logits.weights.SMALL_LAYER", 0)
    monkeypatch.setattr(model_runs, "run", lambda *args, own=model_runs.run: hub.reads.clear() or own(*args))
    monkeypatch.setattr(MixtralTopKRouter, "forward", route)
    run("org/model", out, validate="logits", dtype="bf16", stream=True)
    spans = Counter((read.start, read.stop) for read in hub.reads if read.stop - read.start >= expert // 3)
    assert (set(spans.values()), len(spans) > 30) == ({1}, True)


def test_a_version_1_receipt_opens_whole():
    receipt = LayerReceipt.load(content := (STORED / "logits-receipt-v1.layer").read_bytes())
    first, absent, second = receipt.output("cpu")
    assert (first.tolist(), first.stride(), absent, second.tolist()) == ([[0, 3], [1, 4], [2, 5]], (1, 3), None, [True])
    header = Header(fingerprint="0123456789abcdef" * 2, used=["model.layers.0.mlp.up_proj.weight"], bytes_read=4096)
    assert LayerReceipt.of(header, (first, absent, second)).dump() == content
