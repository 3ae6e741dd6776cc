"""Running jobs, and looking at what they leave on disk."""

import shutil
import subprocess
import sys
import threading

import pytest

from ckptflow import BadInputError, Recipe
from ckptflow.pipeline.job import UNIT_SIZE, Job, Progress, find_cache_dir
from ckptflow.pipeline.run import direct

COMMAND = [sys.executable, "-m", "ckptflow"]


def run(source, destination, unit_size=UNIT_SIZE, progress=None, **options):
    recipe = Recipe(source=source, destination=destination, **options)
    return direct.run(Job(recipe, find_cache_dir(), progress, unit_size))


def made(source, destination, **options):
    run(source, destination, **options)
    return destination


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)


def snapshot(folder, but="ckptflow.json"):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != but)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def refuses(match, source, destination, **options):
    """The job is bad input, says why, and leaves nothing at or beside the destination."""
    before = snapshot(destination.parent, but=None), sorted(destination.parent.glob("*"))
    with pytest.raises(BadInputError, match=match):
        run(source, destination, **options)
    assert (snapshot(destination.parent, but=None), sorted(destination.parent.glob("*"))) == before


def flip_bit(path, offset):
    with path.open("r+b") as stream:
        stream.seek(offset, 0 if offset >= 0 else 2)
        byte = stream.read(1)
        stream.seek(-1, 1)
        stream.write(bytes([byte[0] ^ 1]))


def limit_free_space(monkeypatch, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage)


class After(Progress):
    """Calls `action` once, when more than `size` bytes have been written."""

    def __init__(self, size, action):
        self.left, self.action, self.lock = size, action, threading.Lock()

    def advance(self, phase, size):
        with self.lock:
            self.left -= size if phase == "write" else 0
            if self.left < 0 and (action := self.action):
                self.action = None
                action()


def interrupt():
    raise KeyboardInterrupt
