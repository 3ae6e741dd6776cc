"""Which of a destination's files are a checkpoint's, where no record says so. All others are the user's, and stay."""

import posixpath
import re
from collections.abc import Collection

from ...formats.load_line import FLAGS_FILE
from ...formats.megatron.directory import TRACKER

_WEIGHTS = (
    r"[^.].*\.(safetensors|distcp)|(pytorch_|tf_|flax_|rust_|adapter_)?model(_weights|[-.].*)?"
    r"\.(bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|gguf|nemo)|consolidated.*\.pth"
    r"|(value_head|mm_projector|non_lora_trainables)\.bin|\.metadata|common\.pt|model\.ckpt\.yaml"
)
_SETTINGS = (
    r".*\.(safetensors|bin|h5|msgpack)\.index(\.\w+)?\.json"
    r"|((generation|adapter|(\w+_)?(pre)?processor|quantize|quantization|(hf_)?quant|sentence_\w+)_)?config\.json"
    r"|(config_sentence_transformers|modules|params)\.json|(model|run)_config\.yaml|(tokenizer_)?checklist\.chk"
)
_TOKENIZER = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template|normalizer)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(\w*tokenizer|spiece|spm|sentencepiece.*|tiktoken)\.model(\.v\w+)?"
    r"|.*\.(spm|tiktoken)"
)
_TRAINING_STATE = (
    r"(optimizer|scheduler|scaler|(latest_)?train_state)\.pt|rng_state.*\.pth|training_args\.bin|trainer_state\.json"
    rf"|{re.escape(TRACKER)}|{re.escape(FLAGS_FILE)}"
)
# Left from another model, these would be loaded with the new weights, or in their place.
LOADED = re.compile("|".join((_WEIGHTS, _SETTINGS, _TOKENIZER, _TRAINING_STATE)))
TEMPLATE = re.compile(r"(.*/)?additional_chat_templates/[^/]*\.jinja")
LICENCE = re.compile(r"(licen[sc]e|notice|copying|use_policy)([-_.]\w+)?(\.md|\.txt)?", re.IGNORECASE)
DOCUMENT = re.compile(r".*\.(md|txt|pdf|docx?|png|jpe?g|svg|log|out|csv|jsonl|ipynb|py|sh)", re.IGNORECASE)
# A file that shows its top folder to be one that a framework has saved.
SAVED_FOLDER = re.compile(
    r"(release|iter_\d{7,}|(model_)?weights)/(\.metadata|metadata\.json|[^/]*\.distcp|mp_rank_[^/]*/.*)"
    r"|context/(io\.json|model\.yaml)|(mp|tp)_rank_[^/]*/model_[^/]*"
)
ITERATION = re.compile(r"release|iter_\d{7,}")
CARRIED = re.compile(r"(.*\.ckpt\.)?huggingface")


def checkpoint_files(present: Collection[str], planned: Collection[str], *, has_record: bool) -> set[str]:
    """A training run's iterations stay where the output's tracker points past them."""
    written = {posixpath.dirname(name) for name in planned}
    saved = {name.partition("/")[0] for name in present if SAVED_FOLDER.fullmatch(name)}
    carries = bool(saved) or "model.ckpt" in present
    if TRACKER in planned:
        saved -= set(filter(ITERATION.fullmatch, saved)) - {folder.partition("/")[0] for folder in written}

    def is_model_folder(folder: str) -> bool:
        return not folder or folder in written or (carries and bool(CARRIED.fullmatch(folder)))

    found, licences = set(), set()
    for name in present:
        folder, base = posixpath.split(name)
        if folder.partition("/")[0] in saved and not DOCUMENT.fullmatch(base):
            found.add(name)
        elif TEMPLATE.fullmatch(name):
            found |= {name} if is_model_folder(posixpath.dirname(folder)) else set()
        elif is_model_folder(folder):
            found |= {name} if LOADED.fullmatch(base) else set()
            licences |= {name} if LICENCE.fullmatch(base) else set()
    # The old model's licence would pass for the new one's. A record would list it.
    return found | licences if found and not has_record else found
