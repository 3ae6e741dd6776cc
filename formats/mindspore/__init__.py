"""The `mindspore` format: one `.ckpt` with the tensor names of MindFormers' Llama, and its YAML config beside it."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ...containers import protobuf_ckpt, safetensors, yaml_text
from ...errors import BadInputError, some
from ...models import Architecture, Checkpoint, Dropped, Naming, Rule
from ...models.checkpoint import Checksum
from ...models.families import portable_architecture, read_architecture
from ...models.naming import canonical
from ...models.precision import main_dtype
from ...models.rotary import to_halves
from ...storage import File, Folder
from ...tensors import Tensor
from .. import plain_llama, side_files
from ..base import Files, Format, Output, SourceOptions, TargetOptions
from ..carried import CARRIED, find_config
from ..meta import params_json
from ..plain_llama import Statement, matrix_shape
from . import model_yaml

TITLE = "MindFormers' Llama"
FILE = "model.ckpt"
YAML, COMPANIONS = "{}.yaml", "{}." + CARRIED  # beside a file, and named after it
TORCH_STARTS = (b"PK", b"\x80")  # Lightning's .ckpt files
FIRST_RANK = "rank_0"
HAS_CRC = "mindspore_crc"  # a setting

EMBEDDING, FINAL_NORM, HEAD = "model.tok_embeddings.embedding_weight", "model.norm_out.weight", "lm_head.weight"
LAYERS = "model.layers."
LAYER_RULES = plain_llama.layer_rules("model.")
FUSED_QKV = re.compile(r"(.*\.attention\.)w_qkv(\.weight|\.bias)")
FUSED_MLP = re.compile(r"(.*\.feed_forward\.)w_gate_hidden(\.weight)")
ROTATED = re.compile(r"\.attention\.w[qk]\.(weight|bias)$")
OPTIMIZER_STATE = re.compile(r"(adam_[mv]|moments?[12]?|exp_avg(_sq)?|vhat|accu_grads|fp32)\.(model|lm_head)\.")
CACHE = re.compile(r"\.(key|value)_(cache|past)$")

Tensors = dict[str, Tensor]


def _rules(architecture: Architecture) -> list[Rule]:
    plain_llama.refuse_misfits(architecture, plain_llama.misfits(architecture, plain_llama.NAMEABLE), TITLE)
    return [Rule(EMBEDDING, ("embedding",)), *LAYER_RULES, Rule(FINAL_NORM, ("final_norm",)), Rule(HEAD, ("head",))]


def _separated(tensors: Mapping[str, Tensor], architecture: Architecture) -> Tensors:
    """Take apart what `qkv_concat` fused: queries, keys and values by key/value head, and the MLP row by row."""
    groups = architecture.num_key_value_heads
    rows = [heads * architecture.head_dim for heads in (architecture.num_attention_heads, groups, groups)]
    separate = dict(tensors)
    for name, fused in tensors.items():
        if (match := FUSED_QKV.fullmatch(name)) and fused.shape[:1] == (sum(rows),):
            parts = dict(zip(("wq", "wk", "wv"), Rule(name, (), groups).separate(fused, rows), strict=True))
        elif (match := FUSED_MLP.fullmatch(name)) and fused.shape[:1] == (2 * architecture.intermediate_size,):
            parts = {"w1": fused.slice(0, 0, fused.shape[0], 2), "w3": fused.slice(0, 1, fused.shape[0], 2)}
        else:
            continue
        named = {match[1] + module + match[2]: part for module, part in parts.items()}
        if not named.keys() & tensors.keys():  # else the fused one stays, and is refused
            del separate[name]
            separate |= named
    return separate


NAMING = Naming("MindFormers", _rules, _separated)


def detect(folder: Folder) -> bool:
    return bool(_candidates(folder) or (FIRST_RANK in folder.listing.folders and _candidates(folder / FIRST_RANK)))


def read(folder: Folder, options: SourceOptions) -> Checkpoint:
    name = _choose(folder, options.checkpoint_name)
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
        architecture = read_architecture(checkpoint.config)
        checkpoint = canonical(checkpoint, architecture)
    except BadInputError as error:
        return replace(checkpoint, obstacle=str(error))
    if not options.old_rotary_layout:
        return checkpoint
    if carried in directory.listing.folders:
        checkpoint = checkpoint.warn(
            f"{carried} suggests that ckptflow wrote {name}, in the new layout. --old-rotary-layout then spoils it."
        )
    rotated = {key: tensor for key, tensor in checkpoint.tensors.items() if ROTATED.search(key)}
    renewed = {key: to_halves(tensor, architecture.head_dim) for key, tensor in rotated.items()}
    return replace(checkpoint, tensors=checkpoint.tensors | renewed)


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    architecture = portable_architecture(checkpoint.config)
    biases = ("qkv_bias", "attention_bias")
    plain_llama.writable(checkpoint, TITLE, biases, scaling_fits=model_yaml.can_scale(architecture))
    settings = model_yaml.write(architecture, checkpoint.config, main_dtype(checkpoint.tensors.values()))
    tensors = _in_usual_order(checkpoint.tensors, architecture)
    groups: list[Files] = [
        {FILE: protobuf_ckpt.layout(tensors, with_crc=HAS_CRC in checkpoint.settings)},
        {YAML.format(FILE): [yaml_text.render(settings)]},
        *side_files.plan(checkpoint, COMPANIONS.format(FILE) + "/"),
    ]
    path = "{destination}/" + FILE
    return Output(groups, f'MindFormers with load_checkpoint="{path}" and the model section of {YAML.format(path)}')


def with_crc(checkpoint: Checkpoint) -> Checkpoint:
    """The same checkpoint, to be written with a CRC trailer."""
    return replace(checkpoint, settings=checkpoint.settings | {HAS_CRC: True})


def _in_usual_order(tensors: Tensors, architecture: Architecture) -> Tensors:
    """That of MindFormers' own converter, so that the two files can be compared byte by byte."""
    names = [
        rule.name.format(layer=layer, parameter=parameter)
        for layer in range(architecture.num_hidden_layers)
        for rule in LAYER_RULES
        for parameter in ("weight", "bias")
    ]
    return {name: tensors[name] for name in (EMBEDDING, *names, FINAL_NORM, HEAD) if name in tensors}


def _candidates(folder: Folder) -> list[str]:
    files = folder.listing.files
    names = sorted(name for name in files if name.endswith(".ckpt") and not name.startswith("."))
    if plain_llama.has_hugging_face_weights(folder) and (side_files.CONFIG in files or not names):
        names = []
    if names:
        first = files[names[0]]
        return [] if folder.storage.read(first, 0, min(first.size, 2)).startswith(TORCH_STARTS) else names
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
    return with_crc(replace(checkpoint, checksums=(Checksum(contents.records, contents.crc32),)))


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


def _statement(tensors: Tensors, companion: File | None, folder: Folder, options: SourceOptions) -> Statement:
    """What the YAML or the params.json says, with the sizes that it leaves out taken from the tensors."""
    vocab_size, _ = matrix_shape(tensors, EMBEDDING)
    if options.params is not None:
        statement = _from_params(params_json.stated(options.params, "--config"), vocab_size)
    elif options.hparams is not None:
        statement = model_yaml.stated(options.hparams, "--config")
    elif companion:
        settings = yaml_text.parse_mapping(folder.storage.read(companion), companion.location)
        statement = model_yaml.stated(settings, companion.location)
    else:
        return Statement()

    attention, facts = f"{LAYERS}0.attention.", statement.facts
    if (fused := f"{attention}w_qkv.weight") in tensors:
        key_rows = (matrix_shape(tensors, fused)[0] - facts["num_attention_heads"] * facts["head_dim"]) // 2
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


def _from_params(statement: Statement, vocab_size: int) -> Statement:
    """MindFormers' own converter takes a params.json with no more than `dim` and `n_heads`."""
    defaults = dict(model_yaml.NUMBERS.values())
    guesses = [f"{name} is {value}" for name, value in defaults.items() if name not in statement.facts]
    warning = (
        f"The params.json leaves some of the model open, so the output's config says that {' and '.join(guesses)}, "
        "as MindFormers assumes. If that is wrong, so are the logits: add the fields, or give a config.json."
    )
    length = 131072 if statement.facts.get("rope_scaling") else 4096
    return replace(
        statement,
        assumed=defaults | {"max_position_embeddings": length} | statement.assumed,
        token_ids=params_json.token_ids(vocab_size),
        warnings=(warning,) if guesses else (),
    )


MINDSPORE = Format(
    "mindspore",
    NAMING,
    has_ranks=False,
    detect=detect,
    read=read,
    plan=plan,
    takes=("params", "hparams", "checkpoint_name", "old_rotary_layout"),
    export=plain_llama.without_settings,
)
