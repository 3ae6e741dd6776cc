"""The files that travel with the weights: tokenizer, chat template, generation config, licence, and so on.

Everything is carried unless a rule here leaves it behind, because a list of known names always misses one.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from ..containers import json_text
from ..errors import BadInputError, human_size, some
from ..models import Checkpoint, Dropped
from ..storage import File, Folder
from ..tensors import whole_file
from .base import Files

CONFIG = "config.json"
RECORD = "ckptflow.json"
LARGEST = 256_000_000
DEEPEST = 4

WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|ggml|onnx|onnx_data|tflite|mlmodel|nemo|distcp|npz|pdparams)"
    r"(\.index(\.\w+)?\.json)?$"
)
TRAINING_STATE = re.compile(r"^(trainer_state\.json|zero_to_fp32\.py|latest|events\.out\.tfevents\..*)$")
TRAINING_FOLDER = re.compile(r"^(runs|logs|wandb|__pycache__|checkpoint-\d+|global_step\d+)$")
TOKENIZER = re.compile(r"^(tokenizer.*|spiece\.model|vocab\.(json|txt)|.*tiktoken.*|tekken\.json)$")
RAW_TOKENIZER = re.compile(r"tokenizer\.model(\.v\w+)?|tokenizer_checklist\.chk|tekken\.json")
PARAMS = "params.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = re.compile(r"adapter_model\.(safetensors|bin)")
ADAPTER_RULE = "adapter beside the weights"
# As browsers, wget, aria2, rclone, gsutil, the AWS CLI and huggingface_hub name a file until it is whole.
UNFINISHED = re.compile(
    r"(?P<name>.+?)(\.(incomplete|part|crdownload|download|aria2)|(\.[0-9a-f]{8})?\.partial|_\.gstmp"
    r"|(?:(?<=\.safetensors)|(?<=\.bin)|(?<=\.pth)|(?<=\.distcp)|(?<=\.nemo)|(?<=\.ckpt))\.([0-9A-Fa-f]{8}|tmp))"
)
SPARE_COPY = re.compile(r"(?P<name>.+)(\.(\d+|bak|old|orig)|~)")
SETTINGS = re.compile(r"(.*_config|special_tokens_map|added_tokens|chat_template|tokenizer|vocab)\.json")
LARGEST_SETTINGS = 2_000_000


def collect(folder: Folder, used: Collection[str] = ()) -> tuple[dict[str, File], tuple[Dropped, ...]]:
    """The side files under a folder, and those left behind. `used` names files that the caller reads itself."""
    carried: dict[str, File] = {}
    left: list[Dropped] = []

    def visit(current: Folder, prefix: str) -> None:
        left.extend(Dropped(prefix + name, "unreadable file") for name in sorted(current.listing.unreadable))
        for name, file in sorted(current.listing.files.items()):
            if prefix + name in (CONFIG, RECORD, *used) or name.startswith("."):
                continue
            if rule := _file_rule(name, file):
                left.append(Dropped(prefix + name, rule))
            elif name == PARAMS and _describes_other_weights(current, file):
                left.append(Dropped(prefix + name, "config of other weights"))
            else:
                carried[prefix + name] = file
        for name in sorted(name for name in current.listing.folders if not name.startswith(".")):
            if rule := _folder_rule(name, current / name, prefix.count("/")):
                left.append(Dropped(f"{prefix}{name}/", rule))
            else:
                visit(current / name, f"{prefix}{name}/")

    visit(folder, "")
    return carried, tuple(left)


def plan(checkpoint: Checkpoint, prefix: str = "", *, with_config: bool = True) -> list[Files]:
    """The config and the side files, byte for byte, each a group of its own."""
    files: Files = {name: [whole_file(file)] for name, file in checkpoint.side_files.items()}
    if with_config:
        files[CONFIG] = [json_text.render(checkpoint.config)]
    return [{prefix + name: segments} for name, segments in sorted(files.items())]


def without_byte_order_marks(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    """transformers reads JSON only as plain UTF-8, and would drop a generation config that Notepad has saved."""
    files = checkpoint.side_files
    names = [name for name, file in files.items() if SETTINGS.fullmatch(name) and file.size <= LARGEST_SETTINGS]
    plain = {}
    for name, content in zip(
        names, folder.read_headers(folder.storage.read, [files[name] for name in names]), strict=True
    ):
        if (encoding := json.detect_encoding(content)) != "utf-8":
            with suppress(UnicodeError):
                plain[name] = folder.storage.hold(name, content.decode(encoding).encode())
    return replace(checkpoint, side_files=files | plain) if plain else checkpoint


def has_tokenizer(files: Mapping[str, File]) -> bool:
    return any(map(TOKENIZER.match, files))


def has_hugging_face_tokenizer(files: Mapping[str, File]) -> bool:
    """Meta's and Mistral's own files do not say which class reads them, nor what the special tokens are."""
    return any(TOKENIZER.match(name) and not RAW_TOKENIZER.fullmatch(name) for name in files)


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


def _file_rule(name: str, file: File) -> str | None:
    if TRAINING_STATE.match(name):
        return "training state"
    if UNFINISHED.fullmatch(name):
        return "unfinished download"
    if name == ADAPTER_CONFIG:  # without its weights, transformers would fail on it
        return ADAPTER_RULE
    original = copy["name"] if (copy := SPARE_COPY.fullmatch(name)) else name
    if WEIGHTS.search(original) and not TOKENIZER.match(name):
        return "file of other weights or of training state"
    return f"side file above {human_size(LARGEST)}" if file.size > LARGEST else None


def _folder_rule(name: str, folder: Folder, depth: int) -> str | None:
    if TRAINING_FOLDER.match(name):
        return "training state"
    if depth >= DEEPEST:
        return f"folder more than {DEEPEST} levels down"
    return "folder of other weights" if any(map(WEIGHTS.search, folder.listing.files)) else None
