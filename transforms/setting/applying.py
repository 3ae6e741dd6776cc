"""Gives a checkpoint the config that was asked for. Real weights must fit it, and test weights are made to."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ...containers import json_text
from ...errors import BadInputError, some
from ...families.common.registry import follows_family, model_of
from ...model import Checkpoint, Config
from ...model.config_parts import language_parts, part_at
from ...storage import Storage
from ..blank import blank_from_config
from ..select import experts
from ..select.layers import keep_layers, stacks, stated_layer_count
from ..select.layers.keeping import GENERATION
from . import implied, rope, sections, sizes, weights
from .assignments import spelled
from .fields import Change, Configs, Kind, changed, defaults_at

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
FILL = "--layers and --experts cut a model, and with --fill any size can change."


def with_fields(
    checkpoint: Checkpoint, values: Config, storage: Storage, *, is_blank: bool
) -> tuple[Checkpoint, list[Change]]:
    """Also returns the changes, without those to a value that the field had."""
    if is_blank:
        checkpoint, values = _with_fewer(checkpoint, values, storage)
    file = checkpoint.side_files.get(GENERATION)
    with _blaming(values):
        before = Configs(checkpoint.config, json_text.read(storage, file) if file else {}, checkpoint.config)
    after, changes = _changed(before, values)
    blamed = {own.name: values[own.name] for own in changes if own.kind is not Kind.GENERATION}
    with _blaming(blamed):
        for change in (own for own in changes if own.key in (rope.NEW, rope.SCALING)):
            rope.require_whole_scaling(part_at(after.model, change.places[0]))
        after = replace(after, model=implied.with_twins(before.model, after.model))
        after = replace(after, model=implied.with_windows(before.model, after.model, changes))
        if is_blank and blamed:
            checkpoint, after = _resized(checkpoint, before, after, changes, values)
        elif cause := weights.contradiction(checkpoint, after.model, changes):
            raise BadInputError(f"{cause} {FILL}")
        if blamed:
            weights.require_sound(after.model)
    if not is_blank:
        with _blaming({own.name: values[own.name] for own in changes}):
            after = replace(after, model=implied.with_trained_length(before.model, after.model, changes))
            implied.require_same_positions(before.model, changes)
            if any(own.key in rope.NAMES for own in changes):
                sections.require_fit(after.model, before.model)
    _require_known_tokens(after, changes, values)
    if after.generation != before.generation:
        made = storage.hold(GENERATION, json_text.render(after.generation))
        checkpoint = replace(checkpoint, side_files=checkpoint.side_files | {GENERATION: made})
    return replace(checkpoint, config=after.model).warn(*_without_effect(before, after, changes)), changes


@contextmanager
def _blaming(values: Config) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"--set {some((f'{spelled(*item):.80}' for item in values.items()), 8)}: {error}") from None


def _changed(before: Configs, values: Config) -> tuple[Configs, list[Change]]:
    after, changes = before, []
    for name, value in values.items():
        with _blaming({name: value}):
            after, change = changed(after, name, value)
            changes += [] if change.is_idle else [change]
    for name, value in values.items() if len(values) > 1 else ():
        with _blaming({name: value}):
            if not changed(after, name, value)[1].is_idle:
                raise BadInputError("Another name for the same field is given another value.")
    return after, changes


def _with_fewer(checkpoint: Checkpoint, values: Config, storage: Storage) -> tuple[Checkpoint, Config]:
    """Many fields follow the counts of layers and of experts, as the cuts know. Also returns what is left to set."""
    cut, prefixes = checkpoint, [".".join(part.path) for part in language_parts(checkpoint.config) if not part.side]
    left = dict(values)
    counts = {name: value for name, value in values.items() if type(value) is int and value > 0}
    for name in sorted(counts, key=lambda name: name.rpartition(".")[2] not in experts.COUNTS):
        prefix, _, key = name.rpartition(".")
        with _blaming({name: counts[name]}):
            if prefix in prefixes and key in experts.COUNTS and counts[name] < experts.stated_count(cut.config):
                cut = experts.keep_experts(cut, counts[name], storage)
            elif prefix in prefixes and key in stacks.COUNTS and counts[name] < (stated_layer_count(cut.config) or 0):
                cut = keep_layers(cut, left.pop(name), storage)
    return replace(cut, dropped=checkpoint.dropped), left


def _resized(
    checkpoint: Checkpoint, before: Configs, asked: Configs, changes: list[Change], values: Config
) -> tuple[Checkpoint, Configs]:
    defaults: Config = {}
    with suppress(BadInputError):  # only the config that results must be sound
        defaults = defaults_at(before.model, ())[0]
    limit = next((values[own.name] for own in changes if own.key == "vocab_size"), None)
    was, now = (sizes.with_defaults(own.model, defaults, limit) for own in (before, asked))
    after = _changed(replace(asked, model=sizes.following(was, now)), values)[0]
    followed = _differing(now, after.model)
    old, new = weights.vocab_size(before.model), weights.vocab_size(after.model)
    if old and new and new < old:
        after, moved = sizes.with_tokens_below(after, new)
        after = _changed(after, values)[0]
        found = some(f"{at} is now {to}" for at, to in sorted(moved.items()))
        checkpoint = checkpoint.warn(*[f"Special tokens moved into the smaller vocabulary: {found}."] * bool(moved))
    weights.require_sound(after.model)
    if (fitted := sections.fitted(after.model, before.model)) is not after.model:
        followed |= {name: own for name, own in _differing(after.model, fitted).items() if name == sections.NAME}
        after = _changed(replace(after, model=fitted), values)[0]
        sections.require_fit(after.model)
    if followed:
        found = some((f"{spelled(*item):.60}" for item in followed.items()), 8)
        checkpoint = checkpoint.warn(f"These fields follow the sizes that were set: {found}.")
    if weights.shapes_in_transformers(after.model) or follows_family(after.model):
        checkpoint = blank_from_config(
            replace(checkpoint, config=after.model, vocab_is_padded=checkpoint.vocab_is_padded and old == new), None
        )
        return checkpoint, replace(after, model=checkpoint.config)
    if cause := weights.contradiction(checkpoint, after.model, changes):
        raise BadInputError(cause)
    return checkpoint, after


def _differing(before: Config, after: Config) -> Config:
    stated = dict(sizes.flattened(before))
    return {name.rpartition(".")[2]: own for name, own in sizes.flattened(after) if own != stated.get(name)}


def _require_known_tokens(after: Configs, changes: list[Change], values: Config) -> None:
    for change in changes:
        ids = sizes.token_ids({change.key: values[change.name]}).get(change.key)
        if ids and (size := weights.vocab_size(after.model)) and max(ids) >= size:
            with _blaming({change.name: values[change.name]}):
                raise BadInputError(f"The vocabulary has {size} tokens, so the last id is {size - 1}.")


def _without_effect(before: Configs, after: Configs, changes: list[Change]) -> Iterator[str]:
    sampling = [own.name for own in changes if own.key in SAMPLING and after.generation.get(own.key) is not None]
    if sampling and not after.generation.get("do_sample"):
        yield f"--set {some(sampling)} has no effect while do_sample is off. Add --set do_sample=true."
    declared = [own.name for own in changes if own.kind is Kind.DECLARED]
    if declared and follows_family(before.model) and model_of(before.model).facts == model_of(after.model).facts:
        yield f"--set {some(declared)} does not change what this model computes."
