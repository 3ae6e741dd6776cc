import errno
import os

import pytest

from ckptflow import BadInputError
from ckptflow.storage import Folder, Range, Storage
from ckptflow.storage.local import atomic
from ckptflow.storage.local.writer import RACE_ROUNDS, SMALLEST_KERNEL_COPY, CopyRace, FileWriter

BLOCKS = 4 * RACE_ROUNDS
needs_kernel_copy = pytest.mark.skipif(not hasattr(os, "copy_file_range"), reason="no copy_file_range here")


def copy_in_blocks(folder, race):
    content = os.urandom(BLOCKS * SMALLEST_KERNEL_COPY)
    (folder / "source").write_bytes(content)
    (folder / "target").touch()
    file, writer = Folder(Storage(folder), str(folder)).find("source"), FileWriter(folder / "target", race)
    for start in range(0, len(content), SMALLEST_KERNEL_COPY):
        stop = start + SMALLEST_KERNEL_COPY
        writer.write(start + 3, memoryview(content)[start:stop], Range(file, start, stop))
    writer.close()
    assert (folder / "target").read_bytes() == bytes(3) + content


@needs_kernel_copy
@pytest.mark.parametrize(("copy_cost", "copies"), [(1, BLOCKS - RACE_ROUNDS), (10, RACE_ROUNDS)])
def test_copy_file_range_is_kept_only_where_it_wins(tmp_path, monkeypatch, copy_cost, copies):
    calls = []

    def charging(function, cost):
        def call(*arguments):
            if count := function(*arguments):
                calls.append((function.__name__, cost))
            return count

        return call

    monkeypatch.setattr(os, "copy_file_range", charging(os.copy_file_range, copy_cost))
    monkeypatch.setattr(os, "pwrite", charging(os.pwrite, 10))
    copy_in_blocks(tmp_path, CopyRace(clock=lambda: sum(cost for _, cost in calls)))
    assert [name for name, _ in calls].count("copy_file_range") == copies


@needs_kernel_copy
@pytest.mark.parametrize("fault", ["absent", "refused", "copies nothing"])
def test_plain_writes_stand_in_for_copy_file_range(tmp_path, monkeypatch, fault):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "copy_file_range", refuse if fault == "refused" else lambda *_: 0)
    if fault == "absent":
        monkeypatch.delattr(os, "copy_file_range")
    copy_in_blocks(tmp_path, CopyRace())


def test_a_file_rewritten_with_its_old_size_and_time_is_noticed(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    storage, before = Storage(tmp_path), path.stat()
    file = Folder(storage, str(tmp_path)).find("a")
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(BadInputError, match="changed during the job"):
        storage.read(file)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "exchange", lambda *_: False)
    for name in ("new", "old"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").touch()
    atomic.replace_folder(tmp_path / "new", tmp_path / "old", tmp_path / "aside")
    assert (os.listdir(tmp_path / "old"), os.listdir(tmp_path / "new")) == (["new.txt"], ["old.txt"])
