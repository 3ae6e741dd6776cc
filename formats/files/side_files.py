"""The files that travel with the weights: tokenizer, chat template, generation config, licence, and so on.

A reader collects them by their names alone. `selection` then settles the rest for a job.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...containers import json_text, limits
from ...errors import BadInputError, some
from ...model import Checkpoint, Dropped
from ...storage import File, Folder
from ...storage.files import HUB_SCHEME
from ...tensors import whole_file
from ..base import Files
from . import belonging
from .further_weights import may_be_part

CONFIG = "config.json"
RECORD = "ckptflow.json"
DEEPEST = 4

WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|ggml|onnx|onnx_data|tflite|mlmodel|nemo|distcp|npz|pdparams)"
    r"(\.index(\.\w+)?\.json)?$"
)
ARRAYS = re.compile(r"\.(npy|pkl|pickle|joblib|hdf5|keras)$")
# As the Trainer, accelerate, DeepSpeed, FSDP, verl and Megatron name theirs.
TRAINING_STATE = re.compile(
    r"trainer_state\.json|zero_to_fp32\.py|latest|events\.out\.tfevents\..*"
    r"|(optim(izer)?([\d_.-].*)?|(lr_)?scheduler[\d_]*|(grad_)?scaler|rng_state.*|random_states.*|sampler[\d_]*"
    r"|(dl|train(ing|er)?)_(args|state).*|.*_(optim|model)_states|.*_world_size_\d+_rank_\d+|custom_checkpoint_\d+"
    r"|distrib_optim)\.(pt|pth|bin|pkl|safetensors)"
)
TRAINING_FOLDER = re.compile(
    r"runs|logs|wandb|mlruns|tensorboard|lightning_logs|checkpoints|(tmp-)?(checkpoint|ckpt|(global_)?step|epoch|iter)[_-]?\d+"
    r"|.*(step|epoch)=\d+.*"
)
EXPORT_FOLDER = re.compile(r"original|onnx|openvino|coreml|tflite|gguf|metal|mlx", re.IGNORECASE)
LITTER = re.compile(r"\.git(attributes|ignore)?|\.cache|\._.*|\.DS_Store|__pycache__|\..*\.ckptflow")
TOKENIZER = re.compile(r"^(tokenizer.*|spiece\.model|vocab\.(json|txt)|.*tiktoken.*|tekken\.json)$")
RAW_TOKENIZER = re.compile(r"tokenizer\.model(\.v\w+)?|tokenizer_checklist\.chk|tekken\.json")
PARAMS = "params.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = re.compile(r"adapter_model\.(safetensors|bin)")
ADAPTER_FILE = re.compile(rf"{re.escape(ADAPTER_CONFIG)}|{ADAPTER_WEIGHTS.pattern}")
# As browsers, wget, aria2, rclone, gsutil, the AWS CLI and huggingface_hub name a file until it is whole.
UNFINISHED = re.compile(
    r"(?P<name>.+?)(\.(incomplete|part|crdownload|download|aria2)|(\.[0-9a-f]{8})?\.partial|_\.gstmp"
    r"|(?:(?<=\.safetensors)|(?<=\.bin)|(?<=\.pth)|(?<=\.distcp)|(?<=\.nemo)|(?<=\.ckpt))\.([0-9A-Fa-f]{8}|tmp))"
)
SPARE_COPY = re.compile(r"(?P<name>.+)(\.(\d+|bak|old|orig)|~)")
SETTINGS = re.compile(r"(.*_config|special_tokens_map|added_tokens|chat_template|tokenizer|vocab)\.json")
LARGEST_SETTINGS = 2_000_000


class Reason:
    """Why a file stays behind, in the report's words."""

    FOREIGN = "no part of the model (--include carries it)"
    AROUND = "beside the checkpoint (--include carries it)"
    TRAINING = "training state"
    COPY = "other copy of the weights"
    WEIGHTS = "further weights"
    ADAPTER = "adapter beside the weights"
    MERGED = "adapter that --lora merges"
    PARAMS = "config of other weights"
    UNFINISHED = "unfinished download"
    UNREADABLE = "unreadable file"
    LINK = "link that leads out of the source"
    DEEP = f"folder more than {DEEPEST} levels down"
    EXCLUDED = "--exclude"
    LARGE_TOKENIZER = "tokenizer of a larger vocabulary"


@dataclass(frozen=True)
class Left(Dropped):
    """A file, or a folder that was not looked into, that stays unless `selection` finds a reason to carry it."""

    file: File | None = None
    folder: Folder | None = None


def collect(folder: Folder, used: Collection[str] = ()) -> tuple[dict[str, File], tuple[Dropped, ...]]:
    """The files that travel on the strength of their names, and the others. The caller reads those in `used` itself."""
    carried: dict[str, File] = {}
    left: list[Dropped] = []
    skipped = {RECORD, *used}

    def wanted(names: Iterable[str], prefix: str) -> list[str]:
        return sorted(name for name in names if prefix + name not in skipped and not LITTER.fullmatch(name))

    def visit(current: Folder, prefix: str) -> None:
        listing = current.listing
        left.extend(Left(prefix + name, Reason.UNREADABLE) for name in wanted(listing.unreadable, prefix))
        for name in wanted(listing.files, prefix):
            path, file = prefix + name, listing.files[name]
            if not current.owns(file.location):
                left.append(Left(path, Reason.LINK, file))
            elif rule := _file_rule(current, path, file):
                left.append(Left(path, rule, file))
            elif path != CONFIG:
                carried[path] = file
        for name in wanted(listing.folders, prefix):
            if rule := _folder_rule(name, current / name, prefix.count("/")):
                left.append(Left(f"{prefix}{name}/", rule, folder=current / name))
            else:
                visit(current / name, f"{prefix}{name}/")

    visit(folder, "")
    return carried, tuple(left)


def is_published(folder: Folder) -> bool:
    """Whoever made a repository has chosen its files already."""
    return folder.location.startswith(HUB_SCHEME)


def holds_weights(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(WEIGHTS.search(name) or ARRAYS.search(name)) and not name.startswith(("tokenizer.", "vocab."))


def is_needed(path: str) -> bool:
    """As far as its name shows, whether the model is another without this file."""
    if path.endswith("/"):
        return bool(belonging.PART_FOLDER.fullmatch(path[:-1]) or may_be_part(path) or re.search("lora|adapter", path))
    if holds_weights(path):
        return may_be_part(path) and not TRAINING_STATE.fullmatch(posixpath.basename(path))
    return bool(ADAPTER_FILE.fullmatch(path)) or (belonging.by_name(path) and belonging.is_needed(path))


def unusable(item: Left, folder: Folder) -> str:
    """What is wrong with a file that is there only in name, and the remedy."""
    if item.rule == Reason.UNFINISHED:
        return f"{item.name} in {folder} shows that a download was interrupted. Finish it."
    cause = "a link that leads out of it, which is not followed" if item.rule == Reason.LINK else "a dangling link"
    return f"{item.name} in {folder} is {cause}. Put the file itself there, as with cp -L."


def plan(checkpoint: Checkpoint[Any], prefix: str = "", *, with_config: bool = True) -> list[Files]:
    """The config and the side files, byte for byte, each a group of its own."""
    files: Files = {name: [whole_file(file)] for name, file in checkpoint.side_files.items()}
    if with_config:
        files[CONFIG] = [json_text.render(checkpoint.config)]
    return [{prefix + name: segments} for name, segments in sorted(files.items())]


def as_plain_text(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    """transformers reads JSON only as plain UTF-8, and would drop a generation config that Notepad has saved."""
    storage, files = folder.storage, checkpoint.side_files

    def plain(name: str) -> File:
        file = files[name]
        if file.size > LARGEST_SETTINGS and (is_published(folder) or _is_utf8(storage.read(file, 0, 4))):
            return file
        content = limits.INDEX.read(storage, file.whole)
        if name.endswith("generation_config.json"):
            json_text.require_none_pasted(content, file.location)
        if not _is_utf8(content):
            with suppress(UnicodeError):
                return storage.hold(name, content.decode(json.detect_encoding(content)).encode())
        return file

    names = list(filter(SETTINGS.fullmatch, files))
    return replace(checkpoint, side_files=files | dict(zip(names, folder.read_headers(plain, names), strict=True)))


def _is_utf8(start: bytes) -> bool:
    return json.detect_encoding(start) == "utf-8"


def has_tokenizer(files: Mapping[str, File]) -> bool:
    return any(map(TOKENIZER.match, files))


def has_hugging_face_tokenizer(files: Mapping[str, File]) -> bool:
    """Meta's and Mistral's own files do not say which class reads them, nor what the special tokens are."""
    return any(TOKENIZER.match(name) and not RAW_TOKENIZER.fullmatch(name) for name in files)


def no_tokenizer_warning(checkpoint: Checkpoint[Any], text: str) -> tuple[str, ...]:
    """A job that has left out the source's tokenizer has said so already."""
    return () if any(own.rule == Reason.LARGE_TOKENIZER for own in checkpoint.dropped) else (text,)


def tokenizer_warnings(files: Mapping[str, File]) -> tuple[str, ...]:
    """For an output whose framework reads its tokenizer with transformers."""
    if has_hugging_face_tokenizer(files) or not has_tokenizer(files):
        return ()
    return (
        f"The tokenizer is only {some(name for name in files if TOKENIZER.match(name))}, without tokenizer.json or "
        "tokenizer_config.json. It is carried as it is, and is no Hugging Face tokenizer: give one with --tokenizer.",
    )


def _describes_other_weights(folder: Folder, file: File) -> bool:
    """Whether a params.json is Meta's or Mistral's, which no cut or cast would keep true."""
    if any(name.startswith("consolidated") for name in folder.listing.files):
        return True
    with suppress(BadInputError):
        return {"dim", "n_layers"} <= json_text.read(folder.storage, file).keys()
    return False


def _file_rule(folder: Folder, path: str, file: File) -> str | None:
    name = posixpath.basename(path)
    if name.startswith("."):
        return Reason.FOREIGN
    if TRAINING_STATE.fullmatch(name):
        return Reason.TRAINING
    if UNFINISHED.fullmatch(name):
        return Reason.UNFINISHED
    if ADAPTER_FILE.fullmatch(name):
        return Reason.ADAPTER
    if (copy := SPARE_COPY.fullmatch(name)) and holds_weights(copy["name"]):
        return Reason.COPY
    if holds_weights(name):
        return Reason.WEIGHTS
    if name == PARAMS and _describes_other_weights(folder, file):
        return Reason.PARAMS
    return None if is_published(folder) or belonging.by_name(path) else Reason.FOREIGN


def _folder_rule(name: str, folder: Folder, depth: int) -> str | None:
    if not folder.owns(folder.location):
        return Reason.LINK
    if name.startswith("."):
        return Reason.FOREIGN
    if TRAINING_FOLDER.fullmatch(name):
        return Reason.TRAINING
    if depth >= DEEPEST:
        return Reason.DEEP
    if any(map(ADAPTER_FILE.fullmatch, folder.listing.files)):
        return Reason.ADAPTER
    is_distributed = not folder.listing.files.keys().isdisjoint((".metadata", "common.pt", "model_optim_rng.pt"))
    return Reason.COPY if is_distributed or EXPORT_FOLDER.fullmatch(name) else None
