"""What any release stored opens whole in this one."""

from ckptflow.pipeline.manifest import Entry
from ckptflow.pipeline.record import Record
from support.environment import ROOT
from support.models import read_json

STORED = ROOT / "tests" / "fixtures" / "stored"


def test_a_version_1_record_opens_whole():
    path = STORED / "ckptflow-v1.json"
    assert Record.load(path).model_dump(mode="json", exclude_unset=True) == read_json(path)


def test_a_version_1_manifest_entry_opens_whole():
    path = STORED / "manifest-entry-v1.json"
    assert Entry.model_validate_json(path.read_bytes()).model_dump(exclude_unset=True) == read_json(path)
