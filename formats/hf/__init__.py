"""The `hf` and `hf-bin` formats: a Hugging Face folder with its weights in one file or in shards."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...containers import Segment, json_text, safetensors
from ...containers.torch import torch_layout, torch_save
from ...errors import BadInputError, some
from ...families.common.hugging_face import HUGGING_FACE
from ...families.common.registry import check_field_types, family_named
from ...model import Checkpoint, Config
from ...model.tensor_names import natural_order
from ...model.wrappers import unwrapped
from ...storage import File, Folder, Storage
from ...tensors import Tensor
from ...transforms.encodings.fp8_output import QUANTISERS, Fp8Output
from ...transforms.ties import without_tied_head
from ..base import TRANSFORMERS, Files, Output, Reader, SourceOptions, Sureness, TargetOptions, Writer
from ..files import side_files
from ..load_line import for_transformers
from . import config_agreement, hf_shards
from .quantised import Quantised

EXPLICIT_WEIGHTS = "transformers_weights"
ANY_WEIGHTS = re.compile(r"(model.*\.safetensors|pytorch_model.*\.bin)(\.index\.json)?")
OWN_FILES = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Container:
    """What the two formats differ in. `size_bound` is the most that a tensor adds to a file of a given size."""

    stem: str
    suffix: str
    read: Callable[[Storage, File], Tensors]
    layout: Callable[[Tensors], list[Segment]]
    size_bound: Callable[[str, Tensor, int], int]
    empty_size: int

    @property
    def single(self) -> str:
        return self.stem + self.suffix

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"


def read_state_dict(storage: Storage, file: File) -> Tensors:
    saved = torch_save.read(storage, file)
    if not isinstance(saved, dict):
        raise BadInputError(f"{file.location} holds a pickled object, and not a dictionary of tensors.")
    if others := [name for name, value in saved.items() if not (isinstance(name, str) and isinstance(value, Tensor))]:
        raise BadInputError(f"{file.location} is not a flat dictionary of tensors: it holds {some(others)}.")
    return dict(saved)


SAFETENSORS = Container(
    "model", ".safetensors", safetensors.read, safetensors.layout, safetensors.size_bound, safetensors.EMPTY_FILE_BOUND
)
BIN = Container(
    "pytorch_model",
    ".bin",
    read_state_dict,
    partial(torch_layout.layout, keep_ties=True),
    lambda name, tensor, _limit: torch_layout.size_bound(name, tensor),
    torch_layout.EMPTY_FILE_BOUND,
)


def _container_of(folder: Folder) -> tuple[Container | None, Sureness]:
    """Of several copies of the weights, the one that transformers would load. Else what the folder comes closest to."""
    if folder.chosen:
        return SAFETENSORS if SAFETENSORS.suffix in folder.chosen else BIN, Sureness.HINT
    names = [*folder.listing.files, *folder.listing.unreadable]
    for container in (SAFETENSORS, BIN):
        if container.single in names or container.index in names:
            return container, Sureness.CLEAR
    near = [name for name in names if side_files.CONFIG in names or ANY_WEIGHTS.fullmatch(name)]
    near = [name for name in near if not (name.startswith(".") or side_files.ADAPTER_WEIGHTS.fullmatch(name))]
    sureness = Sureness.CLEAR if any(map(ANY_WEIGHTS.fullmatch, near)) else Sureness.HINT
    if any(name.removesuffix(".index.json").endswith(SAFETENSORS.suffix) for name in near):
        return SAFETENSORS, sureness
    is_bin = any(ANY_WEIGHTS.fullmatch(name) or hf_shards.INDEX.fullmatch(name) for name in near)
    return BIN if is_bin else None, sureness


def describe(folder: Folder, options: SourceOptions) -> Checkpoint:
    """The config and the side files alone. No weight file is opened, and there need be none."""
    config = _read_config(folder, options)
    config.pop(EXPLICIT_WEIGHTS, None)
    carried, left = side_files.collect(folder)
    return Checkpoint(HUGGING_FACE, {}, config, carried, dropped=left)


def read(container: Container, folder: Folder, options: SourceOptions) -> Checkpoint:
    config = _read_config(folder, options)
    explicit = config.pop(EXPLICIT_WEIGHTS, None)
    if folder.chosen:
        shards = hf_shards.around(folder, folder.chosen)
    elif explicit:
        container, shards = SAFETENSORS, hf_shards.at(folder, str(explicit))
    else:
        shards = hf_shards.usual(folder, container.stem, container.suffix)
    why = f"{shards.entry if shards.weight_map else side_files.CONFIG} names it"
    files = [folder.require(name, why) for name in shards.names]
    tensors = hf_shards.join(folder, shards, folder.read_headers(partial(_read_file, container, folder.storage), files))
    carried, left = side_files.collect(folder, used=[shards.entry, *shards.names])
    checkpoint = Checkpoint(HUGGING_FACE, unwrapped(tensors, folder), config, carried, dropped=left)
    return config_agreement.checked(checkpoint.warn(*shards.warnings))


def _read_file(usual: Container, storage: Storage, file: File) -> Tensors:
    """An index may name files of either container."""
    return next((own for own in (SAFETENSORS, BIN) if file.location.endswith(own.suffix)), usual).read(storage, file)


def plan(container: Container, checkpoint: Checkpoint, options: TargetOptions) -> Output:
    if checkpoint.vocab_is_padded:
        raise BadInputError(
            "The source does not state its vocab_size, so its padding rows cannot be told from real ones. "
            "Give the model's config.json with --config."
        )
    if isinstance(options.quantiser, Fp8Output):
        fp8 = Quantised(checkpoint, options.quantiser)
        container = replace(container, layout=fp8.layout, size_bound=fp8.size_bound)
        return fp8.described(plan(container, fp8.checkpoint, replace(options, quantiser=None)))
    shards = _fill_shards(container, checkpoint.tensors, options.own["max_shard_size"])
    if len(shards) == 1:
        groups: list[Files] = [{container.single: container.layout(shards[0])}]
    else:
        named = {
            f"{container.stem}-{at:05d}-of-{len(shards):05d}{container.suffix}": shard
            for at, shard in enumerate(shards, 1)
        }
        groups = [{name: container.layout(shard)} for name, shard in named.items()]
        groups.append({container.index: [json_text.render(_index(named))]})

    how_to_load = f"transformers.{_model_class(checkpoint.config)}.from_pretrained({for_transformers()})"
    return Output(groups + side_files.plan(checkpoint), how_to_load, _warnings(checkpoint))


def _model_class(config: Config) -> str:
    name = next(iter(config.get("architectures") or ()), "")
    if name.endswith(("CausalLM", "LMHeadModel")):
        return "AutoModelForCausalLM"
    return name if name.isidentifier() and not config.get("auto_map") else "AutoModel"


def _warnings(checkpoint: Checkpoint) -> tuple[str, ...]:
    if side_files.has_tokenizer(checkpoint.side_files):
        return side_files.tokenizer_warnings(checkpoint.side_files)
    ids = "" if "eos_token_id" in checkpoint.config else " Its config has no eos_token_id either: set it to generate."
    lack = f"The source has no Hugging Face tokenizer files, so the output has none.{ids}"
    return side_files.no_tokenizer_warning(checkpoint, lack)


def _read_config(folder: Folder, options: SourceOptions) -> Config:
    why = "it says what the model is (or give --config)"
    config = options.config or json_text.read_config(folder.storage, folder.require(side_files.CONFIG, why))
    return checked_config(config, options)


def checked_config(config: Config, options: SourceOptions) -> Config:
    check_field_types(config)
    stated = config.get("model_type")
    if options.model_type not in (None, stated) and family_named(str(options.model_type)).model_type != stated:
        raise BadInputError(
            f"--model-type is {options.model_type}, but the config's model_type is {stated!r}. "
            "Leave the option out, or give another config with --config."
        )
    return dict(config)


def _fill_shards(container: Container, tensors: Tensors, limit: int) -> list[Tensors]:
    """Layers stay in order. A file, header included, exceeds the limit only if it holds a single tensor."""
    shards: list[Tensors] = []
    size = 0
    for name in sorted(tensors, key=natural_order):
        needed = container.size_bound(name, tensors[name], limit)
        if not shards or size + needed > limit:
            shards.append({})
            size = container.empty_size
        shards[-1][name] = tensors[name]
        size += needed
    return shards


def _index(shards: dict[str, dict[str, Tensor]]) -> dict[str, Any]:
    tensors = [tensor for shard in shards.values() for tensor in shard.values()]
    totals = {"total_parameters": sum(t.count for t in tensors), "total_size": sum(t.nbytes for t in tensors)}
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    return {"metadata": totals, "weight_map": dict(sorted(weight_map.items()))}


def _writer(name: str, container: Container) -> Writer:
    def detect(folder: Folder) -> Sureness:
        found, sureness = _container_of(folder)
        return sureness if found is container else Sureness.NONE

    def adopt(checkpoint: Checkpoint[Any], _storage: Storage, _source: Reader) -> Checkpoint[Any]:
        if checkpoint.naming is not HUGGING_FACE:
            return checkpoint
        checkpoint = config_agreement.without_frequencies(checkpoint)  # a source that was quantised still has them
        return without_tied_head(checkpoint) if container is SAFETENSORS else checkpoint

    reader = Reader(
        name, TRANSFORMERS, HUGGING_FACE, detect, partial(read, container), reads_named_file=True, describe=describe
    )
    return Writer(reader, partial(plan, container), HUGGING_FACE, ("max_shard_size",), adopt=adopt)


WRITERS = (replace(_writer("hf", SAFETENSORS), quantisers=QUANTISERS), _writer("hf-bin", BIN))
