"""The most that a checkpoint's files may claim, so that a small file cannot take much time or memory.

Each limit is several times what a mixture of experts with a trillion parameters needs. docs/limits.md lists them.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from ..errors import BadInputError
from ..storage import Range, Storage


class Limit(NamedTuple):
    most: int
    counted: str

    def require(self, found: int, where: object) -> None:
        if found > self.most:
            raise self.exceeded(where)

    def exceeded(self, where: object) -> BadInputError:
        return BadInputError(f"{where} is damaged, or is past ckptflow's limit of {self.most:,} {self.counted}.")

    def read(self, storage: Storage, place: Range, where: object = None) -> bytes:
        """The bytes, which are not even downloaded if there are too many."""
        self.require(place.size, where or place.file.location)
        return storage.read(place.file, place.start, place.size)


HEADER = Limit(100_000_000, "bytes in a safetensors header")
CONFIG = Limit(32_000_000, "bytes in a JSON config")
YAML = Limit(4_000_000, "bytes in a YAML file")
INDEX = Limit(256_000_000, "bytes in an index, a tokenizer or another JSON file")
PICKLE = Limit(256_000_000, "bytes in the pickle of a torch.save file")
DCP_INDEX = Limit(2_000_000_000, "bytes in the index of a distributed checkpoint")
SENTENCEPIECE = Limit(32_000_000, "bytes in a sentencepiece model")
ZIP_DIRECTORY = Limit(128_000_000, "bytes in a zip directory")
TAR_EXTENSIONS = Limit(65_536, "bytes of extended headers for a tar member")
HELD = Limit(1_000_000_000, "bytes of side files in an archive")
INFLATED = Limit(1_000_000_000, "bytes that gzip unpacks beyond 100 for each byte")
REPEATED = Limit(1_000_000_000, "bytes that a file's tensors repeat through their strides")
OUTPUT = Limit(10**14, "bytes in an output")

NESTING = Limit(100, "levels of nesting")
JSON_VALUES = Limit(10_000_000, "commas and opening brackets in JSON")
ALIASED = Limit(1_000_000, "values that aliases and references add")
OBJECTS = Limit(1_000_000, "pickled objects beyond one for every 4 bytes")

TENSORS = Limit(1_000_000, "tensors")
MEMBERS = Limit(250_000, "members of a tar archive")
PIECES = Limit(1_000_000, "extra pieces from chunks that do not line up")
AXES = Limit(32, "axes of a tensor")
ELEMENTS = Limit(2**48, "values in a tensor")

LAYERS = Limit(4096, "layers")
EXPERTS = Limit(65_536, "experts in a layer")
HEADS = Limit(65_536, "attention heads")
RANKS = Limit(65_536, "model-parallel ranks")
JOBS = Limit(10_000, "jobs in a job file, before exclusions")

# The fields that count these, in the spellings of transformers, Megatron, NeMo, Meta and MindFormers.
COUNTING_FIELDS = {
    re.compile(r"(\w*_)?(n|num)_(\w+_)?layers?|(en|de)coder_layers"): LAYERS,
    re.compile(r"(\w*_)?(n|num)_(\w+_)?experts"): EXPERTS,
    re.compile(r"(\w*_)?(n_head|heads)|num_query_groups|multi_query_group_num"): HEADS,
    re.compile(r"\w+_(model|tensor)_parallel_size"): RANKS,
}
SURROGATE = re.compile(r"[\ud800-\udfff]")  # which JSON and YAML can spell, and UTF-8 cannot
NEXT_MARK = re.compile(rb'(?:[^"{}:]++|"(?:[^"\\]++|\\.)*+"?)*+([{}:]?)', re.DOTALL)  # of JSON, outside its strings
LONGEST_FIELD = 100
CHARACTERS_PER_VALUE = 64


class Budget:
    """Counts the steps of a walk that follows references, which can lead to the same values again and again."""

    def __init__(self, where: object) -> None:
        self._where, self._spent = where, 0

    def spend(self, value: object) -> None:
        self._spent += 1 + (len(value) // CHARACTERS_PER_VALUE if isinstance(value, str) else 0)
        ALIASED.require(self._spent, self._where)


def require_shape(shape: Sequence[int], where: object) -> None:
    """An axis of length 0 does not excuse the others, since they are looped over all the same."""
    AXES.require(len(shape), where)
    count = 1
    for length in shape:
        count *= length or 1
    ELEMENTS.require(count, where)


def require_counts(config: Mapping[Any, Any], where: object) -> None:
    """Refuse a config that claims absurdly many of the things that are then listed one by one."""
    largest = dict.fromkeys(COUNTING_FIELDS.values(), 1)
    for name, value in config.items():
        if isinstance(value, dict):
            require_counts(value, where)
        elif isinstance(name, str) and len(name) < LONGEST_FIELD and isinstance(value, int):
            for spelling, limit in COUNTING_FIELDS.items():
                if spelling.fullmatch(name):
                    limit.require(value, f"{where}, by its {name},")
                    largest[limit] = max(largest[limit], value)
    TENSORS.require(largest[LAYERS] * largest[EXPERTS], f"{where}, by its layers and experts,")


def require_bounded(roots: list[Any], size: int, where: object) -> None:
    """Make data that was parsed from `size` bytes safe to walk, compare and print: shallow, and not much larger.

    It may be plain data, or the nodes of a YAML document before they are merged and built.
    """
    level, left = roots, size + ALIASED.most
    for _ in range(NESTING.most + 1):
        below: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is int or value is None:
                continue
            if kind is str or kind is bytes:
                left -= len(value) // CHARACTERS_PER_VALUE if value.isascii() else _weigh(value, where)
            elif kind is dict:
                below += value
                below += value.values()
            elif kind is tuple or kind is list:
                below += value
            elif (node := getattr(value, "id", None)) == "scalar":
                left -= _weigh(value.value, where)
            elif node:
                below += chain.from_iterable(value.value) if node == "mapping" else value.value
            if len(below) > left:
                raise ALIASED.exceeded(where)
        if not below:
            return
        level, left = below, left - len(below)
    raise NESTING.exceeded(where)


def _weigh(text: str | bytes, where: object) -> int:
    if isinstance(text, str) and SURROGATE.search(text):
        raise BadInputError(f"{where} is damaged: {text!r:.80} holds half of a character.")
    return len(text) // CHARACTERS_PER_VALUE


def require_few_json_values(content: bytes, where: object) -> None:
    """Counted before parsing, which can take 30 times the text's size."""
    if len(content) > JSON_VALUES.most:
        JSON_VALUES.require(sum(map(content.count, b",[{")), where)


def require_few_tensors(content: bytes, start: int, where: object) -> None:
    """Counts the keys of the first JSON object from `start` on, without building them."""
    if content.count(b":", start) <= TENSORS.most:
        return
    depth = keys = 0
    for match in islice(NEXT_MARK.finditer(content, start), 3 * JSON_VALUES.most):  # valid JSON has no more
        if (mark := match[1]) == b"{":
            depth += 1
        elif mark == b"}" and (depth := depth - 1) < 1:
            return
        elif mark == b":" and depth == 1:
            TENSORS.require(keys := keys + 1, where)
