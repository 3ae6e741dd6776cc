"""Chooses a MindSpore file, leaves out its training state, and settles its config."""

import re
from dataclasses import replace
from typing import Any

from ...containers import protobuf_ckpt, safetensors, yaml_text
from ...errors import BadInputError, some
from ...families.common.hugging_face import by_role
from ...families.common.registry import model_of
from ...model import Checkpoint, Dropped
from ...model.checkpoint import Checksum
from ...model.rules import ROTARY_PAIRS
from ...storage import File, Folder
from ...tensors import Tensor
from .. import plain_llama
from ..base import SourceOptions, Sureness
from ..files import side_files
from ..files.carried import find_config
from ..meta import params_json
from ..nemo1.lightning import is_from_torch
from ..plain_llama import StatedLlama, matrix_shape
from . import fused, model_yaml
from .names import COMPANIONS, EMBEDDING, HAS_CRC, LAYERS, NAMING, YAML, Tensors
from .rotary_order import OLD_LAYOUT

LLAMA_2_VOCABULARY = 32000  # MindFormers' defaults are that model's, and no later one's
FIRST_RANK = "rank_0"
OPTIMIZER_STATE = re.compile(r"(adam_[mv]|moments?[12]?|exp_avg(_sq)?|vhat|accu_grads|fp32)\.(model|lm_head)\.")
CACHE = re.compile(r"\.(key|value)_(cache|past)$")


def detect(folder: Folder) -> Sureness:
    if not (_candidates(folder) or (FIRST_RANK in folder.listing.folders and _candidates(folder / FIRST_RANK))):
        return Sureness.NONE
    return Sureness.CERTAIN if plain_llama.has_hugging_face_weights(folder) else Sureness.CLEAR


def read(folder: Folder, options: SourceOptions) -> Checkpoint[Any]:
    name = _choose(folder, options.own.get("checkpoint_name"))
    checkpoint = _without_training_state(_read_file(folder, folder.listing.files[name]))
    directory, carried = folder.directory, COMPANIONS.format(name)
    if carried in directory.listing.folders:
        files, left = side_files.collect(directory / carried)
        checkpoint = replace(checkpoint, side_files=files, dropped=checkpoint.dropped + left)
    elif _candidates(folder) == [name]:  # else the other files may be another model's
        used = [name, YAML.format(name), side_files.PARAMS, f"{name}.{side_files.RECORD}"]
        files, left = side_files.collect(folder, used)
        checkpoint = replace(checkpoint, side_files=files, dropped=checkpoint.dropped + left)
    try:
        found = find_config(directory, carried, options)
        statement = _statement(checkpoint.tensors, directory.find(YAML.format(name)), folder, options)
        if not statement.where and found.config is None:
            raise BadInputError(
                f"{directory}/{name} does not state its architecture. "
                "Give the model's config.json, params.json or MindFormers YAML with --config."
            )
        checkpoint = plain_llama.with_config(checkpoint, statement, found, options)
        facts = model_of(checkpoint.config).facts
        roles = by_role(fused.with_fused_names(checkpoint, facts, options.own.get("fused_order")))
    except BadInputError as error:
        return replace(checkpoint, obstacle=str(error))
    if not options.own.get("old_rotary_layout"):
        return roles
    if carried in directory.listing.folders:
        cause = f"{carried} shows that ckptflow wrote {name}, in the new rotary order. Leave out --old-rotary-layout."
        roles = roles.risk("config-mismatch", cause)
    attention = roles.known_model.text.layers[0][0]
    renewed = {
        role: ROTARY_PAIRS.undo(own, 0, attention)
        for role, own in roles.tensors.items()
        if role.part in ("query", "key")
    }
    return replace(roles, tensors=roles.tensors | renewed, settings=roles.settings | {OLD_LAYOUT: True})


def _candidates(folder: Folder) -> list[str]:
    files = folder.listing.files
    names = sorted(name for name in files if name.endswith(".ckpt") and not name.startswith("."))
    if plain_llama.has_hugging_face_weights(folder) and (side_files.CONFIG in files or not names):
        names = []
    if names:
        return [] if is_from_torch(folder.storage, files[names[0]]) else names
    # The safetensors variant has the file name of a Hugging Face model, so only its header tells.
    names = [name for name in files if name.endswith(".safetensors")]
    if len(names) != 1 or side_files.CONFIG in files or side_files.PARAMS in files:
        return []
    try:
        return names if EMBEDDING in safetensors.read(folder.storage, files[names[0]]) else []
    except BadInputError:
        return []


def _choose(folder: Folder, wanted: str | None) -> str:
    names = _candidates(folder)
    if wanted and names:
        names = sorted(name for name in folder.listing.files if name.endswith((".ckpt", ".safetensors")))
        if not (found := [name for name in names if name in (wanted, f"{wanted}.ckpt")]):
            raise BadInputError(f"--checkpoint-name is {wanted}, but {folder} holds only {some(names, 8)}.")
        return found[0]
    if not names and FIRST_RANK in folder.listing.folders:
        raise BadInputError(
            f"{folder} holds the rank folders of a MindSpore run. If one rank has the whole model, give its .ckpt as "
            "the source. Else merge the ranks first, with mindspore.transform_checkpoints and the run's strategy files."
        )
    if len(names) != 1:
        raise BadInputError(f"{folder} holds {some(names) or 'no .ckpt'}. Choose one with --checkpoint-name.")
    return names[0]


def _read_file(folder: Folder, file: File) -> Checkpoint:
    if file.location.endswith(".safetensors"):
        return Checkpoint(NAMING, safetensors.read(folder.storage, file), {})
    contents = protobuf_ckpt.read(folder.storage, file)
    dropped = tuple(Dropped(name, "trainer's note") for name in contents.texts)
    checkpoint = Checkpoint(NAMING, contents.tensors, {}, dropped=dropped)
    if contents.crc32 is None:
        return checkpoint
    return replace(checkpoint, checksums=(Checksum(contents.records, contents.crc32),), settings={HAS_CRC: True})


def _without_training_state(checkpoint: Checkpoint) -> Checkpoint:
    def rule(name: str, tensor: Tensor) -> str | None:
        if OPTIMIZER_STATE.match(name):
            return "optimizer state"
        if CACHE.search(name):
            return "attention cache"
        return "trainer's note" if tensor.count <= 1 and not name.startswith(("model.", "lm_head.")) else None

    rules = {name: found for name, tensor in checkpoint.tensors.items() if (found := rule(name, tensor))}
    if "optimizer state" in rules.values():
        checkpoint = checkpoint.warn("The source's optimizer state is dropped. The output holds weights only.")
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in rules}
    return replace(checkpoint, tensors=tensors, dropped=(*checkpoint.dropped, *map(Dropped, rules, rules.values())))


def _statement(tensors: Tensors, companion: File | None, folder: Folder, options: SourceOptions) -> StatedLlama:
    """What the YAML or the params.json says, with the sizes that it leaves out taken from the tensors."""
    vocab_size, _ = matrix_shape(tensors, EMBEDDING)
    if (params := options.own.get("params")) is not None:
        statement = _from_params(params_json.stated(params, "--config"), vocab_size)
    elif (hparams := options.own.get("hparams")) is not None:
        statement = model_yaml.stated(hparams, "--config")
    elif companion:
        settings = yaml_text.read(folder.storage, companion)
        statement = model_yaml.stated(settings, companion.location)
    else:
        return StatedLlama()

    attention, facts = f"{LAYERS}0.attention.", statement.facts
    if (qkv := f"{attention}w_qkv.weight") in tensors:
        key_rows = (matrix_shape(tensors, qkv)[0] - facts["num_attention_heads"] * facts["head_dim"]) // 2
    else:
        key_rows = matrix_shape(tensors, f"{attention}wk.weight")[0]
    measured = {
        "vocab_size": vocab_size,
        "num_hidden_layers": plain_llama.layer_count(tensors, LAYERS),
        "num_key_value_heads": max(1, key_rows // facts["head_dim"]),
        "intermediate_size": matrix_shape(tensors, f"{LAYERS}0.feed_forward.w2.weight")[1],
        "qkv_bias": f"{attention}wq.bias" in tensors or f"{attention}w_qkv.bias" in tensors,
        "attention_bias": f"{attention}wo.bias" in tensors,
    }
    return replace(statement, assumed=measured | statement.assumed)


def _from_params(statement: StatedLlama, vocab_size: int) -> StatedLlama:
    """MindFormers' own converter takes a params.json with no more than `dim` and `n_heads`."""
    defaults = dict(model_yaml.NUMBERS.values())
    guesses = [f"{name} is {value}" for name, value in defaults.items() if name not in statement.facts]
    cause = (
        f"The params.json leaves some of the model open, and MindFormers would assume that {' and '.join(guesses)}. "
        "Add rope_theta and norm_eps to the file, or give a config.json."
    )
    length = 131072 if statement.facts.get("rope_scaling") else 4096
    return replace(
        statement,
        assumed=defaults | {"max_position_embeddings": length} | statement.assumed,
        token_ids=params_json.token_ids(vocab_size),
        warnings=(cause,) if guesses else (),
        guesses=(cause,) if guesses and vocab_size > LLAMA_2_VOCABULARY else (),
    )
