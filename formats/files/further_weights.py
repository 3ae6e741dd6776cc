"""Tells what a file of tensors beside a model is: a further part of it, another copy of it, or a run's data."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from ...containers import safetensors, signatures
from ...containers.torch import torch_save
from ...errors import BadInputError, some
from ...families.common.hugging_face import by_name
from ...model import Checkpoint, prediction
from ...model.tensor_names import DERIVED_BUFFER, first_index
from ...storage import File, Storage
from ...tensors import Tensor, Zeros

SHARD_NUMBER = re.compile(r"-\d+-of-\d+|\.index(\.\w+)?\.json$")
WHOLE_MODEL = re.compile(
    r"((pytorch_|tf_|flax_|rust_|lit_|mindspore_|openvino_)?model|model_state|consolidated)([.-](\d+|[a-z]*\d+|non_ema))*\.\w+"
)
OTHER_FORMAT = re.compile(r".*\.(gguf|ggml|nemo|distcp)")
EXPORT = re.compile(r".*\.(onnx|onnx_data|tflite|mlmodel|ot)")
TORCH = re.compile(r".*\.(bin|pt|pth|ckpt)")
PART = re.compile(
    r"head|project|(?<![a-z])(mm_|mtp|vae|dense|linear|score)|classifier|pool|draft|medusa|eagle|reward|vocoder|codec"
    r"|encoder|tower|connector|speaker|voice|prompt",
    re.IGNORECASE,
)
HEAD = re.compile(r"(v|value|reward)_head|medusa|projector|(^|\.)(score|classifier|mtp)\.")
DATA = re.compile(
    r"(?<![a-z])(train|val(id|idation)?|eval[a-z]*|test|pred(iction)?s?|logits|labels?|data(set)?s?|cached?|samples?"
    r"|batch(es)?|results?|metrics|loss(es)?|activations|features|outputs?|input_ids|grads?)(?![a-z])",
    re.IGNORECASE,
)
OPTIMIZER_KEY = re.compile(r"optim.*|.*schedul.*|.*rng.*|.*scaler.*|param_groups|loops|callbacks|exp_avg.*", re.I)
WRAPPERS = ("module", "_orig_mod", "state_dict", "model_state_dict", "ema", "base_model", "pretrained_model", "model")
REDUNDANT = re.compile(r"lm_head\.weight|.*position_ids")

Tensors = dict[str, Tensor]


class Kind(Enum):
    FURTHER = auto()
    COPY = auto()
    STATE = auto()
    DATA = auto()
    UNSURE = auto()


class Verdict(NamedTuple):
    """`doubt` completes the sentence 'The file ...'."""

    kind: Kind
    doubt: str = ""


def set_of(path: str) -> str:
    """One name for the shards of a file, and their index."""
    return SHARD_NUMBER.sub("", path)


def may_be_part(path: str) -> bool:
    """For a file that cannot be looked into."""
    return bool(PART.search(path) or (path.endswith(".safetensors") and not WHOLE_MODEL.fullmatch(set_of(path))))


class Judge:
    """A published file is no run's data. The files of a model that `is_cut` must not depend on its layers."""

    def __init__(self, storage: Storage, checkpoint: Checkpoint, *, is_published: bool, is_cut: bool) -> None:
        self._storage, self._checkpoint = storage, checkpoint
        self._is_published, self._is_cut = is_published, is_cut
        self._wrappers = (*WRAPPERS, "transformer", checkpoint.config.get("model_type"))

    def verdict(self, name: str, files: Mapping[str, File], *, is_named: bool) -> Verdict:
        """For the files of the set `name`. It `is_named` by the model's configs or code."""
        folder, _, base = name.rpartition("/")
        shards = [file for path, file in files.items() if not path.endswith(".json")]
        is_whole = not folder and bool(WHOLE_MODEL.fullmatch(base))
        if not shards or (is_whole and self._is_published) or (OTHER_FORMAT.fullmatch(name) and not is_named):
            return Verdict(Kind.COPY)
        if DATA.search(folder) and not (self._is_published or is_named or PART.search(name)):
            return Verdict(Kind.DATA)  # unopened, since there may be very many
        try:
            tensors = self._read(name, shards)
        except BadInputError as error:
            is_copy = is_whole or not (is_named or may_be_part(name))
            return Verdict(Kind.COPY) if is_copy else Verdict(Kind.UNSURE, f"cannot be read: {str(error).rstrip('.')}")
        if is_whole:
            return self._copy(tensors or {})
        if is_named:
            return Verdict(Kind.FURTHER)
        if tensors is None:
            return self._by_size(name, sum(file.size for file in shards))
        return self._by_tensors(name, tensors)

    def _by_size(self, name: str, size: int) -> Verdict:
        if PART.search(name) and not EXPORT.fullmatch(name):
            return Verdict(Kind.FURTHER)
        if DATA.search(name) and not self._is_published:
            return Verdict(Kind.DATA)
        could_be_whole = size * 4 >= self._count  # at two bits a weight
        if WHOLE_MODEL.fullmatch(name.rpartition("/")[2]) or (EXPORT.fullmatch(name) and could_be_whole):
            return Verdict(Kind.COPY)
        if self._is_published or EXPORT.fullmatch(name):
            return Verdict(Kind.FURTHER)
        return Verdict(Kind.UNSURE, "may hold weights of the model, or a run's data")

    def _by_tensors(self, name: str, tensors: Tensors) -> Verdict:
        if not tensors:
            return Verdict(Kind.STATE)
        further = self._further(tensors)
        count = sum(tensor.count for tensor in tensors.values())
        known = count - sum(tensor.count for tensor in further.values())
        is_own_model = "/" in name and PART.search(name.rpartition("/")[0])  # as a draft model, with the same names
        if not is_own_model and (not further or 2 * known >= self._count or self._is_as_large(count)):
            return self._copy(tensors)
        if not (self._is_published or any(key.endswith(("weight", "bias")) for key in tensors) or PART.search(name)):
            if any(map(DATA.search, (name, *tensors))):
                return Verdict(Kind.DATA)
            if not any(map(PART.search, tensors)):
                return Verdict(Kind.UNSURE, "may hold weights of the model, or a run's data")
        if not (self._is_published or is_own_model) and "/" in name and 2 * count >= self._count:
            return Verdict(Kind.UNSURE, "may be a part of the model, or another model")
        layered = (key for key in tensors if (found := first_index(self._bare(key))) and found[0] in self._stacks)
        if self._is_cut and "/" not in name and (first := next(layered, None)):
            return Verdict(Kind.UNSURE, f"holds weights for the model's layers ({first}), which cannot follow the cut")
        return Verdict(Kind.FURTHER)

    def _copy(self, tensors: Tensors) -> Verdict:
        if all(isinstance(own, Zeros) for own in self._checkpoint.tensors.values()):  # as a config describes them
            tensors = {name: own for name, own in tensors.items() if not prediction.MODULE.search(name)}
        if heads := [
            name for name in self._further(tensors) if HEAD.search(name) and self._module(name) not in self._modules
        ]:
            return Verdict(Kind.UNSURE, f"holds {some(heads, 2)}, which the weights that are read lack")
        return Verdict(Kind.COPY)

    def _further(self, tensors: Tensors) -> Tensors:
        """A copy may be quantised, or have another vocabulary."""

        def is_known(name: str, tensor: Tensor) -> bool:
            own = self._own.get(self._bare(name))
            if own is not None and own.dtype.is_plain_float and tensor.dtype.is_plain_float:
                return own.shape[1:] == tensor.shape[1:]
            return self._module(name) in self._modules or bool(DERIVED_BUFFER.search(name))

        further = {name: tensor for name, tensor in tensors.items() if not is_known(name, tensor)}
        is_alone = len(further) == len(tensors)
        return {name: own for name, own in further.items() if is_alone or not REDUNDANT.fullmatch(self._bare(name))}

    def _is_as_large(self, count: int) -> bool:
        """As the model under other names, with a tied head or without."""
        head = max((tensor.count for tensor in self._own.values()), default=0)
        return any(abs(count - self._count - extra) * 1000 <= self._count for extra in (0, head, -head))

    @cached_property
    def _own(self) -> Tensors:
        checkpoint = self._checkpoint
        with suppress(BadInputError):
            checkpoint = by_name(checkpoint)
        return {self._bare(name): tensor for name, tensor in checkpoint.tensors.items()}

    @cached_property
    def _count(self) -> int:
        return sum(tensor.count for tensor in self._checkpoint.tensors.values())

    @cached_property
    def _modules(self) -> set[str]:
        return {self._module(name) for name in self._own}

    @cached_property
    def _stacks(self) -> set[str]:
        return {found[0] for found in map(first_index, self._own) if found}

    def _bare(self, name: str) -> str:
        words = name.split(".")
        return ".".join(words[next((at for at, word in enumerate(words) if word not in self._wrappers), 0) :])

    def _module(self, name: str) -> str:
        return self._bare(name).rpartition(".")[0] or self._bare(name)

    def _read(self, name: str, files: list[File]) -> Tensors | None:
        """None for a container that ckptflow does not open."""
        tensors: Tensors = {}
        for file in files:
            if name.endswith(".safetensors"):
                tensors |= safetensors.read(self._storage, file)
                continue
            kind = signatures.recognise(self._storage.read(file, 0, min(file.size, signatures.LONGEST)))
            if kind in (signatures.POINTER, signatures.WEB_PAGE, signatures.EMPTY):
                raise BadInputError(f"it is {kind}")
            try:
                saved = torch_save.read(self._storage, file) if TORCH.fullmatch(name) else None
            except BadInputError:  # these suffixes are not torch's alone
                return None
            if not isinstance(saved, dict):
                return None
            tensors |= _within(saved)
        return tensors


def _within(saved: dict[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dictionaries, apart from an optimizer's."""
    waiting: list[tuple[str, Any]] = [("", saved)]
    seen: set[int] = set()
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, Tensor):
            yield path[1:], value
        elif isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            items = value if isinstance(value, dict) else dict(enumerate(value))
            keys = () if "param_groups" in items else (key for key in items if not OPTIMIZER_KEY.fullmatch(str(key)))
            waiting += [(f"{path:.500}.{key}", items[key]) for key in keys]
