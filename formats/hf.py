"""The `hf` format: a Hugging Face folder with safetensors weights, in one file or in shards."""

import re
from dataclasses import replace
from typing import Any

from ..containers import json_text, safetensors
from ..errors import BadInputError, some
from ..models import Checkpoint, Config
from ..models.families import check_field_types, follows_family, read_architecture
from ..models.naming import HUGGING_FACE, require_shapes, resolve_tied_head
from ..storage import Folder
from ..tensors import Tensor
from . import side_files
from .base import Files, Format, Output, SourceOptions, TargetOptions

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
EXPLICIT_WEIGHTS = "transformers_weights"
ANY_WEIGHTS = re.compile(r"(model.*\.safetensors|pytorch_model.*\.bin)(\.index\.json)?")


def detect(folder: Folder) -> bool:
    names = [*folder.listing.files, *folder.listing.unreadable]
    other_name = side_files.CONFIG in names and any(name.endswith(".safetensors") for name in names)
    return other_name or any(map(ANY_WEIGHTS.fullmatch, names))


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    config = dict(
        options.config or _read_json(folder, side_files.CONFIG, "it says what the model is (or give --config)")
    )
    check_field_types(config)
    entry = _entry_file(folder, config.pop(EXPLICIT_WEIGHTS, None))
    weight_map = _read_weight_map(folder, entry) if entry.endswith(".json") else None
    names = sorted(set(weight_map.values())) if weight_map else [entry]
    files = [folder.require(name, f"{entry if weight_map else side_files.CONFIG} names it") for name in names]
    shards = folder.read_headers(lambda file: safetensors.read(folder.storage, file), files)
    if weight_map:
        _check_index(weight_map, dict(zip(names, shards, strict=True)), f"{folder}/{entry}")
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    if not tensors:
        raise BadInputError(f"{folder}/{entry} holds no tensors.")

    carried, left = side_files.collect(folder, used=[entry, *names])
    checkpoint = Checkpoint(HUGGING_FACE, tensors, config, carried, dropped=left)
    try:
        if follows_family(config):
            architecture = read_architecture(config)
            require_shapes(resolve_tied_head(checkpoint, architecture).tensors, HUGGING_FACE.shapes(architecture))
    except BadInputError as error:
        return replace(checkpoint, obstacle=str(error))
    return checkpoint


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    if checkpoint.vocab_is_padded:
        raise BadInputError(
            "The source does not state its vocab_size, so its padding rows cannot be told from real ones. "
            "Give the model's config.json with --config."
        )
    shards = _fill_shards(checkpoint.tensors, options.max_shard_size)
    if len(shards) == 1:
        groups: list[Files] = [{SINGLE: safetensors.layout(shards[0])}]
    else:
        named = {f"model-{at:05d}-of-{len(shards):05d}.safetensors": shard for at, shard in enumerate(shards, 1)}
        groups = [{name: safetensors.layout(shard)} for name, shard in named.items()]
        groups.append({INDEX: [json_text.render(_index(named))]})

    how_to_load = f'transformers.{_model_class(checkpoint.config)}.from_pretrained("{{destination}}")'
    return Output(groups + side_files.plan(checkpoint), how_to_load, _warnings(checkpoint))


def _model_class(config: Config) -> str:
    name = next(iter(config.get("architectures") or ()), "")
    if name.endswith(("CausalLM", "LMHeadModel")):
        return "AutoModelForCausalLM"
    return name if name.isidentifier() and not config.get("auto_map") else "AutoModel"


def _warnings(checkpoint: Checkpoint) -> tuple[str, ...]:
    if side_files.has_tokenizer(checkpoint.side_files):
        return ()
    ids = "" if "eos_token_id" in checkpoint.config else " Its config has no eos_token_id either: set it to generate."
    return (f"The source has no Hugging Face tokenizer files, so the output has none.{ids}",)


def _read_json(folder: Folder, name: str, why: str) -> Config:
    return json_text.read(folder.storage, folder.require(name, why))


def _entry_file(folder: Folder, explicit: str | None) -> str:
    """The file that transformers would open first."""
    if explicit:
        return str(explicit)
    present = [name for name in (SINGLE, INDEX) if folder.find(name)]
    if len(present) == 2 and set(_read_weight_map(folder, INDEX).values()) != {SINGLE}:
        raise BadInputError(f"{folder} has both {SINGLE} and an index of other shards. Remove the one that is stale.")
    if present:
        return present[0]
    if broken := sorted(filter(ANY_WEIGHTS.fullmatch, folder.listing.unreadable)):
        raise BadInputError(f"{folder}/{broken[0]} is a dangling link. Copy the files that the links point to.")
    if found := [name for name in sorted(folder.listing.files) if name.endswith(".safetensors")]:
        raise BadInputError(f"{folder} has {some(found)}, but neither {SINGLE} nor {INDEX}.")
    raise BadInputError(f"{folder} has only pytorch_model.bin weights, and ckptflow reads only safetensors.")


def _read_weight_map(folder: Folder, index: str) -> dict[str, str]:
    weight_map = _read_json(folder, index, f"{side_files.CONFIG} names it").get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(name, str) for name in weight_map.values())):
        raise BadInputError(f"{folder}/{index} has no weight_map from tensor names to file names.")
    return weight_map


def _check_index(weight_map: dict[str, str], shards: dict[str, dict[str, Tensor]], index: str) -> None:
    for name, shard in weight_map.items():
        if name not in shards[shard]:
            raise BadInputError(f"{index} puts {name} in {shard}, which does not hold it.")
    for shard, tensors in shards.items():
        if strays := [name for name in tensors if weight_map.get(name) != shard]:
            raise BadInputError(f"{shard} holds {some(strays)}, which {index} does not list there.")


def _fill_shards(tensors: dict[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    """Layers stay in order. A file, header included, exceeds the limit only if it holds a single tensor."""
    shards: list[dict[str, Tensor]] = []
    size = 0
    for name in sorted(tensors, key=_natural_order):
        needed = safetensors.size_bound(name, tensors[name], limit)
        if not shards or size + needed > limit:
            shards.append({})
            size = safetensors.EMPTY_FILE_BOUND
        shards[-1][name] = tensors[name]
        size += needed
    return shards


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [(int(part) if part.isdecimal() else -1, part) for part in name.split(".")]


def _index(shards: dict[str, dict[str, Tensor]]) -> dict[str, Any]:
    tensors = [tensor for shard in shards.values() for tensor in shard.values()]
    totals = {"total_parameters": sum(t.count for t in tensors), "total_size": sum(t.nbytes for t in tensors)}
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    return {"metadata": totals, "weight_map": dict(sorted(weight_map.items()))}


HF = Format("hf", HUGGING_FACE, has_ranks=False, detect=detect, read=read, plan=plan)
FORMATS = (HF,)
