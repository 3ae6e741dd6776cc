"""Every family in every format has the bytes and the plan that are on record, so that no change alters one unnoticed.

After a change that is meant to, `RENEW_PINS=1 pytest` on this file records them anew.
"""

import json
import os
from dataclasses import replace

import pytest
import xxhash

from ckptflow import BadInputError
from ckptflow.storage import File
from ckptflow.tensors import Stored
from support import families
from support.environment import STORED
from support.jobs import made, snapshot
from support.models import edit_json, read_json

PINS = STORED.parent / "pins.json"
UNCHECKED = {"validate": "none", "allow": "different-arithmetic"}
LAYOUTS = {
    "hf-bin": {},
    "megatron": {"tp": 2, "pp": 2},
    "megatron-ranks": {"tp": 2, "pp": 2},
    "bridge": {"pp": 2},
    "nemo2": {"tp": 2},
    "nemo": {"tp": 2},
    "meta": {},
    "mindspore": {},
}


@pytest.fixture(autouse=True)
def _files_known_by_their_size(monkeypatch):
    """A plan names each source file by its inode and times."""
    describe = Stored.describe

    def by_size(own):
        is_blank = not own.file.location
        return describe(own if is_blank else replace(own, file=File("", 0, str(own.file.size))))

    monkeypatch.setattr(Stored, "describe", by_size)


def pin(source, destination, **options):
    try:
        made(source, destination, **UNCHECKED, **options)
    except BadInputError:
        return "refused"
    content = b"".join(name.encode() + data for name, data in sorted(snapshot(destination).items()))
    return f"{xxhash.xxh3_64_hexdigest(content)} {read_json(destination / 'ckptflow.json')['fingerprint'][:16]}"


@pytest.mark.parametrize("name", read_json(PINS))
def test_the_bytes_and_the_plans_are_those_on_record(tmp_path, name):
    described = families.make(name, tmp_path / "described").folder
    for file in described.glob("*config.json"):
        edit_json(file, remove=["transformers_version"])
    source = made(described, tmp_path / "source", fill="random")  # torch's random numbers differ between processors
    found = {}
    for to, layout in LAYOUTS.items():
        experts = {"ep": 2} if name in families.WITH_EXPERTS and to.startswith("megatron") else {}
        found[to] = pin(source, there := tmp_path / to, to=to, **layout, **experts)
        if found[to] != "refused":
            found[f"{to} and back"] = pin(there, tmp_path / f"{to}-back", to="hf")
    found["resharded"] = pin(tmp_path / "megatron-ranks", tmp_path / "resharded", to="megatron", tp=1, pp=1)
    found["cut and cast"] = pin(source, tmp_path / "cut", to="megatron", layers=2, dtype="bf16")
    if os.environ.get("RENEW_PINS"):
        PINS.write_text(json.dumps(read_json(PINS) | {name: found}, indent=1) + "\n")
    assert found == read_json(PINS)[name]
