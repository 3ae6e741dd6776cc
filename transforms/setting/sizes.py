"""For test weights of other sizes: the fields that must follow those which were set."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import Any

from ...families.common.registry import follows_family, model_of
from ...model import Config
from ...model.config_parts import Path, language_parts
from ..select.layers.config import ONE_PER_LAYER
from ..select.layers.stacks import COUNTS
from .fields import TOKEN, Configs
from .sections import scaled

HIDDEN, HEADS, GROUPS, WIDTH = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
# Anywhere in the config, these follow a size of the language model if they were equal to it.
EQUAL_TO = {
    HIDDEN: ("out_hidden_size", "projection_dim", "text_hidden_size", "output_proj_dims", "ple_embed_dim"),
    "vocab_size": ("vocab_size_per_layer_input", "padded_vocab_size", "unpadded_vocab_size", "decoder_vocab_size"),
}
RELATED = (*EQUAL_TO, *chain(*EQUAL_TO.values()), "rotary_dim", "n_embd", "n_head")
TOKEN_LISTS = re.compile(r"(begin_)?suppress_tokens|bad_words_ids|forced_decoder_ids")


def with_defaults(config: Config, defaults: Config, vocab_size: int | None) -> Config:
    """A size or a token that is left to transformers can follow only once it is stated."""

    def state(_path: Path, own: Config, part: Config) -> Config:
        names = [name for name in RELATED if _whole(own, name)]
        names += [name for name in own if TOKEN.fullmatch(name) and max(_listed(own[name]), default=0) >= limit]
        return part | {name: own[name] for name in names if name not in part}

    limit = vocab_size or math.inf
    return _in_each_part(defaults, config, state)


def following(before: Config, after: Config) -> Config:
    """What differs between the two already was set, and stays."""
    old, new = _sizes(before), _sizes(after)
    text = next(language_parts(after)).path

    def follow(_path: Path, was: Config, part: Config) -> Config:
        changes = {
            name: new[size] for size in old if size in new for name in EQUAL_TO[size] if old[size] == was.get(name)
        }
        if "embed_dim" in was and HIDDEN in new and was.get(HIDDEN) == old.get(HIDDEN):  # such a tower's output width
            changes[HIDDEN] = new[HIDDEN]
        changes |= _attention(was, part) | _mixer(was, part) | _tower(was, part) | _per_layer(was, part)
        return part | {name: value for name, value in changes.items() if name in was and was[name] == part[name]}

    after = _in_each_part(before, after, follow)
    widths = _width(before), _width(after)
    if not all(widths) or widths[0] == widths[1]:
        return after
    return _in_each_part(
        before, after, lambda path, was, part: _rotary(was, part, *widths) if path[: len(text)] == text else part
    )


def with_tokens_below(configs: Configs, size: int) -> tuple[Configs, dict[int, int]]:
    """Special tokens beyond a smaller vocabulary take its last free ids. Also returns where each went."""
    used = {at for own in (configs.model, configs.generation) for ids in token_ids(own).values() for at in ids}
    free = (each for each in reversed(range(size)) if each not in used)
    moved = {each: next(free, 0) for each in sorted(used, reverse=True) if each >= size}

    def renumber(_path: Path, _was: Config, part: Config) -> Config:
        ids = {name: value for name, value in part.items() if TOKEN.fullmatch(name) and _listed(value)}
        ids = {
            name: [moved.get(at, at) for at in own] if type(own) is list else moved.get(own, own)
            for name, own in ids.items()
        }
        return part | ids | dict.fromkeys(filter(TOKEN_LISTS.fullmatch, part))

    model, generation = (_in_each_part(own, own, renumber) for own in (configs.model, configs.generation))
    return replace(configs, model=model, generation=generation), moved


def token_ids(config: Config) -> dict[str, list[int]]:
    return {name: _listed(value) for name, value in flattened(config) if TOKEN.fullmatch(name.rpartition(".")[2])}


def flattened(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        yield from flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _listed(ids: Any) -> list[int]:
    return [each for each in (ids if isinstance(ids, list) else [ids]) if type(each) is int]


def _in_each_part(
    before: Config, after: Config, edit: Callable[[Path, Config, Config], Config], path: Path = ()
) -> Config:
    parts = {
        name: _in_each_part(before[name], part, edit, (*path, name))
        for name, part in after.items()
        if isinstance(part, dict) and isinstance(before.get(name), dict)
    }
    return edit(path, before, after | parts)


def _sizes(config: Config) -> dict[str, Any]:
    text = next(language_parts(config)).fields
    return {name: text[name] for name in EQUAL_TO if text.get(name)}


def _whole(part: Config, *names: str) -> list[int]:
    """Empty unless all are stated."""
    values = [part.get(name) for name in names]
    return [value for value in values if type(value) is int] if all(type(n) is int and n > 0 for n in values) else []


def _attention(was: Config, part: Config) -> Config:
    changes: Config = {}
    for name in (GROUPS, "num_global_key_value_heads", "swa_num_key_value_heads"):
        if (old := _whole(was, HEADS, name)) and (new := _whole(part, HEADS)):
            changes[name] = new[0] if old[0] == old[1] else math.gcd(new[0], old[1])
    if latent := _whole(part, "qk_nope_head_dim", "qk_rope_head_dim"):
        is_rope_width = was.get(WIDTH) == was.get("qk_rope_head_dim")
        return changes | {"qk_head_dim": sum(latent)} | ({WIDTH: latent[1]} if is_rope_width else {})
    for name in (WIDTH, "kv_channels"):
        old, new = _whole(was, HIDDEN, HEADS, name), _whole(part, HIDDEN, HEADS)
        if old and new and old[0] == old[1] * old[2] and not new[0] % (2 * new[1]):
            changes[name] = new[0] // new[1]
    return changes


def _mixer(was: Config, part: Config) -> Config:
    """Mamba's heads fill a multiple of the hidden size."""
    for expand, heads, width in (("mamba_expand", "mamba_n_heads", "mamba_d_head"), ("expand", "num_heads", WIDTH)):
        if (
            (sizes := _whole(part, HIDDEN, expand, heads))
            and was.get(HIDDEN) != sizes[0]
            and not part.get("mamba_d_ssm")
        ):
            return {width: sizes[0] * sizes[1] // sizes[2]}
    return {}


def _tower(was: Config, part: Config) -> Config:
    if not (depth := _whole(part, "depth")) or was.get("depth") == depth[0]:
        return {}
    listed = {name: _listed(part.get(name)) for name in ("deepstack_visual_indexes", "fullatt_block_indexes")}
    return {name: [layer for layer in layers if layer < depth[0]] for name, layers in listed.items()}


def _per_layer(was: Config, part: Config) -> Config:
    """Further layers repeat the pattern."""
    count = next((name for name in COUNTS if _whole(was, name) and _whole(part, name)), "")
    lists = {name: own for name, own in part.items() if ONE_PER_LAYER.fullmatch(name) and isinstance(own, list | str)}
    fitted = {name: [*islice(cycle(own), part[count])] for name, own in lists.items() if len(own) == was.get(count)}
    return {name: "".join(own) if isinstance(lists[name], str) else own for name, own in fitted.items()}


def _width(config: Config) -> int:
    """Of an attention head."""
    text = next(language_parts(config)).fields
    if stated := _whole(text, WIDTH) or _whole(text, "kv_channels"):
        return stated[0]
    if sizes := _whole(text, "n_embd", "n_head"):
        return sizes[0] // sizes[1]
    if follows_family(config) and not text.get("rotary_dim"):
        return int(model_of(config).facts.head_dim)
    return sizes[0] // sizes[1] if (sizes := _whole(text, HIDDEN, HEADS)) else 0


def _rotary(was: Config, part: Config, old: int, new: int) -> Config:
    """What counts a head's pairs of values."""
    changes: Config = {}
    if turned := _whole(part, "rotary_dim"):
        changes["rotary_dim"] = turned[0] * new // old
    if sections := _listed(part.get("mrope_section")):
        changes["mrope_section"] = scaled(sections, sum(sections) * new // old)
    for name in ("short_factor", "long_factor"):
        if isinstance(factors := part.get(name), list):
            changes[name] = [factors[at * old // new] for at in range(len(factors) * new // old)]
    return part | {name: value for name, value in changes.items() if was.get(name) == part[name]}
