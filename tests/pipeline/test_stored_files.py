"""What any release stored opens whole in this one."""

import pytest

from ckptflow.pipeline.destination.switch import Journal
from ckptflow.pipeline.manifest import Entry, Receipt
from ckptflow.pipeline.record import Record
from ckptflow.storage.s3.lease import Holder
from support.environment import STORED
from support.models import read_json


@pytest.mark.parametrize("name", ["ckptflow-v1.json", "ckptflow-v1-inputs.json"])
def test_a_version_1_record_opens_whole(name):
    path = STORED / name
    assert Record.load(path).model_dump(mode="json", exclude_unset=True) == read_json(path)


@pytest.mark.parametrize("name", ["v1", "v1-finite", "v1-stamp"])
def test_a_version_1_manifest_entry_opens_whole(name):
    path = STORED / f"manifest-entry-{name}.json"
    assert Entry.model_validate_json(path.read_bytes()).model_dump(exclude_unset=True) == read_json(path)


@pytest.mark.parametrize(("model", "name"), [(Journal, "journal"), (Entry, "manifest-entry"), (Holder, "lock")])
def test_what_version_1_leaves_on_s3_opens_whole(model, name):
    path = STORED / f"s3-{name}-v1.json"
    assert model.model_validate_json(path.read_bytes()).model_dump(exclude_unset=True) == read_json(path)


@pytest.mark.parametrize("name", ["receipt-v1.json", "receipt-v1-crc.json"])
def test_a_version_1_receipt_opens_whole(name):
    path = STORED / name
    assert Receipt.model_validate_json(path.read_bytes()).model_dump(exclude_unset=True) == read_json(path)
