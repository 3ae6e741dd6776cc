"""The `config.json` beside an adapter: what training changed in it is part of the merged model."""

import re
from dataclasses import replace

from ...errors import BadInputError, some
from ...model import Config
from ...model.checkpoint import Checkpoint
from ...model.config_parts import language_parts, with_part
from ...tensors import DType
from ..encodings.quantisation import FIELDS
from .lora_head import LABEL_FIELDS
from .lora_vocabulary import SIZES, TIED

# These describe how training loaded the model, or follow the adapter's tensors. They stay the source's.
OF_THE_SOURCE = frozenset(
    (
        *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
        *("use_cache", "gradient_checkpointing", "attn_implementation", "output_router_logits", "return_dict"),
        *("output_attentions", "output_hidden_states", "unsloth_version", "unsloth_fixed", "model_name"),
        *FIELDS,
        *LABEL_FIELDS,
        *SIZES,
        TIED,
    )
)
WITHOUT_WEIGHTS = re.compile(r"rope_.*|.*_token_id|.*drop.*|max_position_embeddings|(use_)?sliding_window")
ADVICE = "Check that the adapter was trained on this model, or remove that file."


def with_trained_config(base: Checkpoint, trained: Config | None) -> Checkpoint:
    """Returns the same checkpoint if the two differ only in their spelling."""
    if not trained:
        return base
    own = next((part for part in language_parts(base.config) if _is_same_type(part.fields, trained)), None)
    if not own:
        found = f"the model_type {trained.get('model_type')!r:.40}, and the source's {base.config.get('model_type')!r}"
        return base.risk("config-mismatch", f"The config.json beside the adapter has {found}. {ADVICE}")
    config = with_part(base.config, own.path, _over(own.fields, trained))
    if not (changed := _changes(base.config, config)):
        return base
    from ..in_transformers import empty_model  # it imports torch and transformers

    if model_class := empty_model.model_class(base.config):
        if not (changed := _changes(empty_model.spelled_out(base.config), empty_model.spelled_out(config))):
            return base
        before, after = (empty_model.blank_tensors(model_class, side, DType.F32) for side in (base.config, config))
        if before != after:
            raise BadInputError(
                f"The config.json beside the adapter changes {some(changed)}, and no longer fits the weights. {ADVICE}"
            )
    elif unknown := [
        name for name in changed if not WITHOUT_WEIGHTS.fullmatch(name) and _differs(own.fields, trained, name)
    ]:
        cause = f"The config.json beside the adapter changes {some(unknown)}, which may not fit the weights."
        base = base.risk("config-mismatch", f"{cause} {ADVICE}")
    return replace(base, config=config).warn(
        f"The config beside the adapter changes {some(changed, 8)}, and is followed."
    )


def unties(base: Config, trained: Config | None) -> bool:
    """Whether training gave the head weights of its own."""
    return _stated(trained, TIED) == {False} and _stated(base, TIED) != {False}


def held_to_trained_sizes(base: Config, merged: Checkpoint, trained: Config | None) -> Checkpoint:
    """The tensors settle the vocabulary and the tie. A config that says otherwise shows that some are missing."""
    wanted, found = _stated(trained, SIZES[0]), _stated(merged.config, SIZES[0])
    if wanted and found and wanted.isdisjoint(found | _stated(base, SIZES[0])):
        return merged.risk(
            "partial-adapter",
            f"The config.json beside the adapter has a vocab_size of {some(wanted)}, but the merged embedding has "
            f"{some(found)} rows. Save the adapter again with save_embedding_layers=True.",
        )
    if _stated(trained, TIED) == {True} and _stated(base, TIED) == {False}:
        cause = f"The config.json beside the adapter sets {TIED}, and the source has a head of its own."
        return merged.risk("config-mismatch", f"{cause} {ADVICE}")
    return merged


def _stated(config: Config | None, name: str) -> set[int]:
    return {value for part in language_parts(config or {}) if isinstance(value := part.fields.get(name), int)}


def _is_same_type(own: Config, trained: Config) -> bool:
    return own.get("model_type") == trained.get("model_type")


def _differs(own: Config, trained: Config, name: str) -> bool:
    """Saving adds fields that were left to their defaults."""
    return name in own and name in trained


def _over(own: Config, trained: Config) -> Config:
    """The trained config, with the source's values for the fields that are not training's to change."""
    taken = {
        name: _over(own[name], value) if isinstance(value, dict) and isinstance(own.get(name), dict) else value
        for name, value in trained.items()
        if name not in OF_THE_SOURCE and not name.startswith("_")
    }
    return taken | {name: value for name, value in own.items() if name in OF_THE_SOURCE or name.startswith("_")}


def _changes(old: Config, new: Config) -> list[str]:
    changed = []
    for name in sorted({*old, *new}):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict) and name.endswith("_config"):
            changed += _changes(before, after)
        elif before != after:
            changed.append(name)
    return changed
