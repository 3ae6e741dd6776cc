"""What an adapter does to the embedding and the head: it may part them where they are tied, and resize them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...errors import BadInputError, some
from ...families.common.registry import follows_family, model_of
from ...model import Config
from ...model.checkpoint import TIED_RULE, Checkpoint, Copy, Dropped
from ...model.config_parts import language_parts, part_at, with_part
from ...model.tensor_names import TOWER
from ...tensors import Tensor
from .adapter import Adapter

TIED = "tie_word_embeddings"
SIZES = ("vocab_size", "padded_vocab_size")
EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embeddings?|word_embeddings?|tok_embeddings|tokens_embed|wte|shared|w)\.weight"
)
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|output_layer)\.weight|(model\.)?output\.weight")
# The models that have such an embedding call their head lm_head, and tie nothing else to it.
PLAIN_EMBEDDING = re.compile(
    r"((model|language_model|decoder)\.)*embed_tokens\.weight|(transformer\.)?(wte|word_embeddings)\.weight"
    r"|backbone\.embeddings?\.weight"
)
WITH_OTHER_TIES = ("whisper", "trocr", "blt", "csm", "zamba", "zamba2")  # despite such an embedding
HEADLESS = re.compile(r"((?<!Head)(?<!Heads)Model|Classification|QuestionAnswering)$")


@dataclass(frozen=True)
class Tables:
    """The stored names of the embedding and the head. If they are `tied`, the head need not be stored."""

    embedding: str
    head: str | None
    tied: bool


def find_vocabulary(checkpoint: Checkpoint, adapter: Adapter) -> Tables | None:
    """None if the adapter leaves both alone."""
    modules = [update.module for update in adapter.updates] + [rows.module for rows in adapter.trained_rows]
    touched = [f"{module}.weight" for module in modules] + [saved.name for saved in adapter.saved]
    if not (touched := _named(touched, EMBEDDING) + _named(touched, HEAD)):
        return None
    config, tensors = checkpoint.config, checkpoint.tensors
    embeddings, heads = _named(list(tensors), EMBEDDING), _named(list(tensors), HEAD)
    has_other_ties = config.get("is_encoder_decoder") or config.get("model_type") in WITH_OTHER_TIES
    if len(embeddings) != 1 or len(heads) > 1 or has_other_ties:
        raise _unknown_ties(touched)
    (embedding,), flags = embeddings, {part.fields[TIED] for part in language_parts(config) if TIED in part.fields}
    if heads:
        by_default = tensors[heads[0]] == tensors[embedding] or (
            follows_family(config) and model_of(config).facts.tie_word_embeddings
        )
        return Tables(embedding, heads[0], all(flags) if flags else by_default)
    classes = config.get("architectures") or ()
    has_head = not classes or not HEADLESS.search(classes[0]) or adapter.config.task_type == "CAUSAL_LM"
    if not has_head or (flags and not any(flags)):
        return Tables(embedding, None, tied=False)
    if not PLAIN_EMBEDDING.fullmatch(embedding):
        raise _unknown_ties(touched)
    beside = "language_model." if embedding.startswith("language_model.model.") else ""
    return Tables(embedding, f"{beside}lm_head.weight", tied=True)


def follow(base: Checkpoint, merged: Checkpoint, vocabulary: Tables, adapter: Adapter) -> Checkpoint:
    """`merged` has both the embedding and the head. Make its config agree with them."""
    merged = _resized(base, merged, vocabulary)
    embedding, head = vocabulary.embedding, vocabulary.head
    if not head:
        return merged
    tensors, copies = dict(merged.tensors), list(merged.copies)
    if not vocabulary.tied:
        return replace(merged, config=_untied(merged.config))
    if head in base.tensors and base.tensors[head] != base.tensors[embedding]:
        copies.append(Copy(embedding, f"{head}, which {TIED} ties to it", base.tensors[embedding], base.tensors[head]))
    if tensors[head] != tensors[embedding]:
        if not adapter.config.ensure_weight_tying:
            return replace(merged, config=_untied(merged.config), copies=tuple(copies)).warn(
                f"The adapter trained {embedding} and {head} apart, so the output holds both, and its {TIED} is false."
            )
        where = f"{head} after the merge, though the adapter has ensure_weight_tying"
        copies.append(Copy(embedding, where, tensors[embedding], tensors[head]))
    del tensors[head]
    dropped = [Dropped(head, TIED_RULE)] if head in base.tensors else []
    return replace(merged, tensors=tensors, copies=tuple(copies), dropped=(*merged.dropped, *dropped))


def resizable(vocabulary: Tables | None) -> set[str]:
    if not vocabulary:
        return set()
    head = vocabulary.head or ""
    return {vocabulary.embedding, head, head.removesuffix("weight") + "bias"}


def _resized(base: Checkpoint, merged: Checkpoint, vocabulary: Tables) -> Checkpoint:
    before, after = (_rows(side.tensors, vocabulary) for side in (base, merged))
    if all(after[name] == rows for name, rows in before.items()):
        return merged
    old, new = before[vocabulary.embedding], after[vocabulary.embedding]
    if len(set(after.values())) > 1:
        found = some(f"{rows} in {name}" for name, rows in after.items())
        raise BadInputError(f"The adapter resizes the vocabulary, but not all of it: the rows would be {found}.")
    config = merged.config
    for part in language_parts(config):
        fields = part_at(config, part.path)
        config = with_part(config, part.path, fields | {name: new for name in SIZES if fields.get(name) == old})
    if config == merged.config:
        raise BadInputError(f"The adapter resizes the vocabulary from {old} to {new}, but no vocab_size is {old}.")
    return replace(merged, config=config, padding=(), vocab_is_padded=False).warn(
        f"The adapter resizes the vocabulary from {old} to {new}."
    )


def _rows(tensors: Mapping[str, Tensor], vocabulary: Tables) -> dict[str, int]:
    return {name: tensors[name].shape[0] for name in sorted(resizable(vocabulary)) if name in tensors}


def _untied(config: Config) -> Config:
    for part in language_parts(config):
        config = with_part(config, part.path, part_at(config, part.path) | {TIED: False})
    return config


def _named(names: list[str], pattern: re.Pattern[str]) -> list[str]:
    return [name for name in names if pattern.fullmatch(name) and not TOWER.search(name)]


def _unknown_ties(touched: list[str]) -> BadInputError:
    return BadInputError(
        f"--lora cannot merge {some(dict.fromkeys(touched))}: what else shares those weights is known only for "
        "decoder-only models with one embedding and an lm_head. Merge this adapter with peft."
    )
