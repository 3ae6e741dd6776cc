"""An output that another release planned differently still belongs to its job."""

import json
import os
import shutil

import pytest
import torch

from ckptflow import BadInputError
from ckptflow.pipeline.destination.bucket import BucketDestination
from ckptflow.pipeline.destination.hub import HubDestination
from support.jobs import refuses, run
from support.models import edit_json, edit_weights, make_llama, weights
from support.places import KINDS, OnDisk, OnHub, open_place

FREQUENCIES = "model.layers.0.self_attn.rotary_emb.inv_freq"
JOB = {"max_shard_size": "100KB", "layers": 3}


@pytest.fixture(params=KINDS)
def place(request):
    return open_place(request)


@pytest.fixture
def as_earlier(llama, monkeypatch):
    """Runs a job as a release that kept a buffer. The first one also recorded no inputs."""
    edit_weights(llama, {FREQUENCIES: torch.ones(3)})

    def make(place, is_first, source=llama, **options):
        with monkeypatch.context() as patch:
            patch.setattr("ckptflow.formats.hf.config_agreement.without_frequencies", lambda checkpoint: checkpoint)
            if is_first:
                patch.setattr("ckptflow.pipeline.run.sameness.inputs_of", lambda *_: None)
            run(source, place.location, **JOB | options)

    for kind in (BucketDestination, HubDestination):  # a server's times are whole seconds
        monkeypatch.setattr(kind, "recorded_at", lambda self, original=kind.recorded_at: original(self) + 1)

    return make


@pytest.mark.parametrize("is_first", [False, True])
def test_it_is_brought_up_to_date_and_what_is_equal_is_kept(llama, place, as_earlier, is_first):
    as_earlier(place, is_first)
    place.put({"notes.txt": b"mine"})
    before = place.files()
    assert any(FREQUENCIES.encode() in content for name, content in before.items() if name.endswith("tensors"))
    with pytest.raises(BadInputError, match="another recipe"):
        run(llama, place.location, **JOB | {"layers": 2})
    result = run(llama, place.location, memory="1MB", **JOB)
    after = place.files()
    assert not any(FREQUENCIES.encode() in content for name, content in after.items() if name.endswith("tensors"))
    assert result.replaced == sorted(name for name in result.files if before[name] != after[name])
    assert (result.files_written, after["notes.txt"]) == (len(result.replaced), b"mine")
    assert run(llama, place.location, **JOB).up_to_date


def test_a_changed_file_is_named_although_the_plan_has_changed_too(llama, place, as_earlier):
    as_earlier(place, is_first=False)
    place.put({"model.safetensors.index.json": b"{}"})
    with pytest.raises(BadInputError, match=r"has changed model\.safetensors\.index\.json,"):
        run(llama, place.location, **JOB)


CHANGES = {
    "weights": lambda source: make_llama(source, seed=1),
    "config": lambda source: edit_json(source / "config.json", rms_norm_eps=0.1),
    "side file": lambda source: (source / "additional_chat_templates" / "tools.jinja").write_text("other"),
    "new side file": lambda source: (source / "added_tokens.json").write_text("{}"),
}


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_source_that_has_changed_is_refused(llama, out, as_earlier, change, is_first):
    as_earlier(OnDisk(out), is_first)
    if is_first:  # file times are coarser than a test is quick
        latest = max(path.stat().st_ctime_ns for path in llama.rglob("*"))
        os.utime(out / "ckptflow.json", ns=(latest, latest))
    CHANGES[change](llama)
    refuses("another version of the source", llama, out, **JOB)


def test_a_config_that_was_given_and_has_changed_is_refused(llama, tmp_path, out):
    run(llama, out, config=(config := shutil.copy(llama / "config.json", tmp_path)))
    edit_json(tmp_path / "config.json", rms_norm_eps=0.1)
    refuses("another recipe", llama, out, config=config)


def test_a_hub_source_is_the_same_at_the_same_commit(llama, hub, tmp_path, out, as_earlier):
    commit = hub.publish("org/model", llama)
    as_earlier(OnDisk(out), is_first=True, source="org/model")
    hub.publish("org/model", make_llama(tmp_path / "newer", seed=1))
    refuses("another version of the source", "org/model", out, **JOB)
    run(f"org/model@{commit}", out, **JOB)
    assert FREQUENCIES not in weights(out)


def test_an_edited_card_survives_every_update(llama, hub, as_earlier):
    as_earlier(place := OnHub(hub), is_first=False)
    place.put({"README.md": b"Edited."})
    record = json.loads(place.files()["ckptflow.json"])
    record["files"]["README.md"]["fingerprint"] = "of another release's card"
    place.put({"ckptflow.json": json.dumps(record).encode()})
    assert run(llama, place.location, **JOB).files_written
    assert (place.files()["README.md"], run(llama, place.location, **JOB).up_to_date) == (b"Edited.", True)


def test_a_report_of_the_first_release_is_made_again(llama, out):
    run(llama, out)
    edit_json(out / "ckptflow.json", inputs=None)
    assert run(llama, out).up_to_date
    assert json.loads((out / "ckptflow.json").read_text())["inputs"]
