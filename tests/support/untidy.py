"""The command line in this process, and small checkpoints of every format, for tests of what users really give."""

import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ckptflow.cli import app
from ckptflow.tests.support import nemo
from ckptflow.tests.support.jobs import made, snapshot
from ckptflow.tests.support.llama_formats import plain_llama

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"7" * 64 + b"\nsize 4976698672\n"
# For each format: the options that make it, and a pattern for one of its weight files.
FORMATS = {
    "hf": ({}, "model.safetensors"),
    "hf-shards": ({"max_shard_size": "60KB"}, "model-00002-*"),
    "hf-bin": ({"to": "hf-bin"}, "pytorch_model.bin"),
    "hf-bin-shards": ({"to": "hf-bin", "max_shard_size": "60KB"}, "pytorch_model-00002-*"),
    "megatron": ({"to": "megatron", "tp": 2}, "release/__1_0.distcp"),
    "megatron-ranks": ({"to": "megatron-ranks", "tp": 2}, "release/mp_rank_01/*.pt"),
    "bridge": ({"to": "bridge"}, "iter_*/__0_0.distcp"),
    "nemo2": ({"to": "nemo2"}, "weights/__0_0.distcp"),
    "nemo": ({"to": "nemo"}, "model.nemo"),
    "meta": ({"to": "meta", "tp": 2}, "consolidated.01.pth"),
    "mindspore": ({"to": "mindspore"}, "model.ckpt"),
}


@cache
def _home():
    return TemporaryDirectory(prefix="ckptflow-untidy-")


@cache
def clean(kind="hf"):
    """One model in each format. Tests that change it take a `copy`."""
    folder = Path(_home().name, kind)
    if kind != "hf":
        return made(clean(), folder, validate="none", **FORMATS[kind][0])
    plain_llama(folder, num_hidden_layers=2, vocab_size=1000)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    shutil.rmtree(folder / "additional_chat_templates")
    shutil.copy(nemo.fixture("hf/llama/tokenizer.model"), folder)  # it has far fewer tokens than the model has rows
    return folder


def copy(kind, folder):
    return Path(shutil.copytree(clean(kind), folder))


def weight_file(kind, folder):
    return next(folder.glob(FORMATS[kind][1]))


class Cli:
    def __init__(self, capsys, folder):
        self._capsys, self._folder, self._made = capsys, folder, 0

    def __call__(self, *arguments, status=0):
        """The JSON that the command prints."""
        self._capsys.readouterr()
        ended = app.run([*map(str, arguments), "--json"])
        printed = self._capsys.readouterr()
        assert ended == status, printed.err
        return json.loads(printed.out)

    def convert(self, source, *options):
        """The files of the output. `last` is its folder, and `warnings` are the job's."""
        self._made += 1
        self.last = self._folder / f"output-{self._made}"
        self.warnings = " ".join(self("convert", source, self.last, "--direct", *options)["report"]["warnings"])
        return snapshot(self.last)

    def error(self, *arguments):
        return self(*arguments, status=2)["error"]

    def refusal(self, source, *options):
        message = self.error("convert", source, self._folder / "refused", "--direct", *options)
        assert not list(self._folder.glob("*refused*"))
        return message

    def objections(self, source):
        """What convert, inspect and diff each say against a source that cannot be read."""
        return [self.refusal(source), self.error("inspect", source), self.error("diff", clean(), source)]
