"""Makes generation stop at the end token of the output's own tokenizer."""

from dataclasses import replace
from typing import Any

from ...containers import json_text
from ...model import Checkpoint
from ...model.config_parts import language_parts
from ...storage import Storage
from . import hf_tokenizer
from .hf_tokenizer import GENERATION

END = "eos_token_id"
GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "ChatGLMModel")


def following_the_tokenizer(checkpoint: Checkpoint, storage: Storage) -> Checkpoint:
    """Where there is a generation config, transformers takes the stop ids from it alone. Those that it has stay."""
    config, files = checkpoint.config, checkpoint.side_files
    if not (GENERATION in files or any(name.endswith(GENERATING) for name in config.get("architectures") or ())):
        return checkpoint
    if (end := hf_tokenizer.special_id(storage, files, "eos_token")) is None:
        return checkpoint
    parts = [part.fields for part in language_parts(config) if part.side != "encoder"][::-1]
    generation = hf_tokenizer.read_if_sound(storage, files.get(GENERATION))
    configured = next((listed(part[END]) for part in parts if part.get(END) is not None), [])
    stops = listed(generation.get(END)) if generation else configured
    if end in stops or not _generates_tokens(checkpoint, storage, parts, end):
        return checkpoint
    ids = [*(stops or (at for at in configured if at != end)), end]
    stated = {END: ids if len(ids) > 1 else end}
    if generation:
        files = files | {GENERATION: storage.hold(GENERATION, json_text.render(generation | stated))}
    config = config if generation and configured else config | stated
    note = f"Generation now stops at {end}, the tokenizer's end token, which the source's {END} lacks."
    return replace(checkpoint, config=config, side_files=files).warn(*([note] if stops else []))


def listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _generates_tokens(checkpoint: Checkpoint, storage: Storage, parts: list[dict[str, Any]], end: int) -> bool:
    """A model of speech or music reads the tokenizer's tokens, and generates codes of its own."""
    sizes = (part.get(name) for part in parts for name in ("vocab_size", "padded_vocab_size"))
    if type(size := next(filter(None, sizes), None)) is not int or end >= size:
        return False
    if all(name.endswith("CausalLM") for name in checkpoint.config.get("architectures") or ("",)):
        return True
    return (hf_tokenizer.vocab_size(storage, checkpoint.side_files, with_added=False) or 0) <= size
