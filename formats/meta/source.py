"""Reads Meta's shards, or Mistral's one set of safetensors, and settles their config."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from ...containers import json_text, limits, safetensors
from ...errors import BadInputError, some
from ...families.common.hugging_face import by_role
from ...families.common.registry import model_of, portable_model
from ...model import Checkpoint, Config, Copy, Dropped, Facts, Layout
from ...model.checkpoint import DERIVED_RULE
from ...model.wrappers import unwrapped
from ...storage import Folder
from ...tensors import DType, Tensor, Zeros
from .. import hf, plain_llama
from ..base import SourceOptions, Sureness
from ..files import side_files
from ..files.carried import CARRIED, find_config
from ..files.side_files import PARAMS
from ..plain_llama import matrix_shape
from ..tokenizers import sentencepiece
from . import params_json
from .names import EMBEDDING, FOR_LLAMA_2, HEAD, NAMING, TOKENIZER, partition_of

SHARD = re.compile(r"consolidated\.(\d+)\.pth")
MISTRAL_FILE = re.compile(r"consolidated(-\d+-of-(\d+))?\.safetensors")
CHECKLIST = "checklist.chk"
FREQUENCIES = re.compile(r"(^|\.)rope\.freqs$")
Tensors = dict[str, Tensor]


def detect(folder: Folder) -> Sureness:
    if name := folder.chosen:
        return Sureness.of(SHARD.fullmatch(name) or MISTRAL_FILE.fullmatch(name.removesuffix(".index.json")))
    names = [*folder.listing.files, *folder.listing.unreadable]
    is_there = any(SHARD.fullmatch(name) or MISTRAL_FILE.fullmatch(name) for name in names)
    return Sureness.of(is_there and not plain_llama.has_hugging_face_weights(folder))


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    files, shards = _read_shards(folder)
    checkpoint = _with_side_files(Checkpoint(NAMING, shards[0], {}, layout=Layout(tp=len(shards))), folder, files)
    try:
        if len(shards) > 1:
            _check_alike(files, shards)
        # A rank's share of the head is always whole rows, so an embedding that is narrower is cut by columns.
        whole_rows = HEAD if HEAD in shards[0] else "layers.0.attention.wq.weight"
        by_columns = matrix_shape(shards[0], EMBEDDING)[1] < matrix_shape(shards[0], whole_rows)[1]
        checkpoint = _merged(checkpoint, files, shards, by_columns=by_columns)
        checkpoint = _with_config(checkpoint, folder, options, by_columns=by_columns)
        _check_shard_count(checkpoint, model_of(checkpoint.config).facts, folder)
        return by_role(checkpoint)
    except BadInputError as error:
        return replace(checkpoint, obstacle=str(error))


def has_only_params(folder: Folder, options: SourceOptions) -> bool:
    """Whether nothing but a params.json says what the model of a folder without weights is."""
    has_config = options.config is not None or folder.find(side_files.CONFIG)
    return not has_config and bool(options.own.get("params") is not None or folder.find(PARAMS))


def describe(folder: Folder, options: SourceOptions) -> Checkpoint | None:
    """The config and the side files of a folder without weights. Meta's releases are in bfloat16."""
    if detect(folder):
        return None
    checkpoint = _with_side_files(Checkpoint(NAMING, {}, {}), folder, [])
    params, where = _find_params(folder, options)
    facts = params_json.stated(params or {}, where).facts
    rows = facts.get("vocab_size") or (find_config(folder, CARRIED, options).config or {}).get("vocab_size")
    if not rows and (file := (options.tokenizer or checkpoint.side_files).get(TOKENIZER)):
        tokens = sentencepiece.parse(limits.SENTENCEPIECE.read(folder.storage, file.whole))
        rows = tokens and tokens.count
    if type(rows) is not int or "num_hidden_layers" not in facts:
        raise BadInputError(
            f"{where} does not state {'n_layers' if type(rows) is int else 'vocab_size'}, and there are no weights "
            "to show it. Add it to the file, or give the model's config.json with --config."
        )
    checkpoint = replace(checkpoint, tensors={EMBEDDING: Zeros(DType.BF16, (rows, facts["hidden_size"]))})
    return _with_config(checkpoint, folder, options, by_columns=False)


def _read_shards(folder: Folder) -> tuple[list[str], list[Tensors]]:
    """The names of the weight files, and each rank's tensors."""
    names = sorted([*folder.listing.files, *folder.listing.unreadable])
    if folder.chosen:  # of two kinds of weights, the one that was named
        names = [name for name in names if name.endswith(".pth") == folder.chosen.endswith(".pth")]
    numbered = sorted((int(match[1]), match[0]) for match in map(SHARD.fullmatch, names) if match)
    if whole := [match for match in map(MISTRAL_FILE.fullmatch, names) if match]:
        if numbered:
            raise BadInputError(f"{folder} has both {whole[0][0]} and {numbered[0][1]}. Remove the one that is stale.")
        return [match[0] for match in whole], [_read_safetensors(folder, whole)]
    if [number for number, _ in numbered] != list(range(len(numbered))):
        raise BadInputError(
            f"{folder} has {some((name for _, name in numbered), 8)}, which are not numbered from 00 on without a gap. "
            "Download or copy the checkpoint again."
        )
    files = [folder.require(name, "a link to it is there") for _, name in numbered]
    shards = folder.read_headers(partial(hf.read_state_dict, folder.storage), files)
    return [name for _, name in numbered], [unwrapped(shard, folder) for shard in shards]


def _read_safetensors(folder: Folder, matches: list[re.Match[str]]) -> Tensors:
    if any(int(match[2] or 1) != len(matches) for match in matches):
        found = some(match[0] for match in matches)
        raise BadInputError(
            f"{folder} has {found}, which are not one whole set. Download or copy the checkpoint again."
        )
    files = [folder.require(match[0], "a link to it is there") for match in matches]
    tensors: Tensors = {}
    for file, part in zip(files, folder.read_headers(partial(safetensors.read, folder.storage), files), strict=True):
        if repeated := tensors.keys() & part.keys():
            raise BadInputError(f"{file.location} holds {some(sorted(repeated))}, and so does an earlier file.")
        tensors |= part
    return unwrapped(tensors, folder)


def _check_alike(files: list[str], shards: list[Tensors]) -> None:
    first, *others = ({name: (tensor.dtype, tensor.shape) for name, tensor in shard.items()} for shard in shards)
    for file, other in zip(files[1:], others, strict=True):
        if differing := sorted(name for name in first | other if first.get(name) != other.get(name)):
            raise BadInputError(
                f"{files[0]} and {file} are not shards of one checkpoint: they differ in the presence, dtype or shape "
                f"of {some(differing)}. One may be left from an earlier split."
            )


def _merged(checkpoint: Checkpoint, files: list[str], shards: list[Tensors], *, by_columns: bool) -> Checkpoint:
    tensors, copies, dropped = {}, [], []
    for name, first in shards[0].items():
        partition = partition_of(name, by_columns)
        if FREQUENCIES.search(name):
            dropped.append(Dropped(name, DERIVED_RULE))
        elif partition.axis is None or len(first.shape) != 2:
            tensors[name] = first
            for rank, shard in enumerate(shards[1:], 1):
                copies.append(Copy(name, f"its copy in {files[rank]}", first, shard[name]))
        else:
            tensors[name] = partition.merge([shard[name] for shard in shards])
    return replace(checkpoint, tensors=tensors, copies=tuple(copies), dropped=(*checkpoint.dropped, *dropped))


def _with_side_files(checkpoint: Checkpoint, folder: Folder, weights: list[str]) -> Checkpoint:
    if CARRIED not in folder.listing.folders:
        carried, left = side_files.collect(folder, used=[PARAMS, CHECKLIST, *weights])
        return replace(checkpoint, side_files=carried, dropped=left)
    carried, left = side_files.collect(folder / CARRIED)
    if tokenizer := folder.find(TOKENIZER):  # the one that Meta's code uses
        carried[TOKENIZER] = tokenizer
    return replace(checkpoint, side_files=carried, dropped=left)


def _find_params(folder: Folder, options: SourceOptions) -> tuple[Config | None, str]:
    if options.own.get("params") is None and (file := folder.find(PARAMS)):
        return json_text.read_config(folder.storage, file), file.location
    return options.own.get("params"), "--config"


def _with_config(checkpoint: Checkpoint, folder: Folder, options: SourceOptions, *, by_columns: bool) -> Checkpoint:
    found = find_config(folder, CARRIED, options)
    params, where = _find_params(folder, options)
    if params is None:
        if found.config is None:
            raise BadInputError(f"{folder} has no {PARAMS}. Give one, or the model's config.json, with --config.")
        return plain_llama.with_config(checkpoint, plain_llama.StatedLlama(), found, options)

    tensors, is_split = checkpoint.tensors, checkpoint.layout.tp > 1
    has_frequencies = any(FREQUENCIES.search(item.name) for item in checkpoint.dropped)
    is_llama_2 = by_columns or has_frequencies or params.get("vocab_size", -1) == -1
    signs = params_json.Signs(matrix_shape(tensors, EMBEDDING)[0], is_llama_2, is_split and not by_columns)
    statement = params_json.as_loaded(
        params, where, signs, portable_model(found.config).facts if found.config else None
    )
    measured = {"vocab_size": signs.vocab_size, "num_hidden_layers": plain_llama.layer_count(tensors, "layers.")}
    statement = replace(statement, assumed=measured | statement.assumed)
    if is_llama_2 or signs.is_llama_3:
        checkpoint = replace(checkpoint, settings={FOR_LLAMA_2: is_llama_2})
    return plain_llama.with_config(checkpoint, statement, found, options)


def _check_shard_count(checkpoint: Checkpoint, facts: Facts, folder: Folder) -> None:
    """Nothing records how many files there should be."""
    name, ranks = "layers.0.attention.wq.weight", checkpoint.layout.tp
    rows, needed = matrix_shape(checkpoint.tensors, name)[0], facts.num_attention_heads * facts.head_dim
    if rows != needed and (needed * ranks) % rows == 0:
        raise BadInputError(
            f"{folder} has {ranks} of the consolidated files, but the model needs {needed * ranks // rows}: "
            f"they hold {rows} rows of {name}, and not {needed}. A file is lost, or is left from another split."
        )
