"""All that ckptflow uses of transformers beyond its public names, and so all that a new release of it may break.

Each function imports what it needs, because a tokenizer should not wait for the models' modules.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def config_from(kind: Any, fields: dict[str, Any]) -> Any:
    """As from a config.json, which spells infinity in a way of its own."""
    return kind.from_dict(kind._decode_special_floats(fields))


def build(model_class: Any, config: Any, dtype: Any) -> Any:
    """With the dtypes that loading gives. The public way is only for the Auto classes."""
    return model_class._from_config(config, dtype=dtype, attn_implementation="eager")


def initialise(model: Any, module: Any) -> None:
    model._init_weights(module)


def rope_sections(module: Any) -> list[tuple[list[int], int]]:
    stated = getattr(module, "mrope_section", None)
    by_table = {f"{kind}_inv_freq": stated[kind] for kind in stated} if type(stated) is dict else {"inv_freq": stated}
    return [([*own], len(getattr(module, name))) for name, own in by_table.items() if own and hasattr(module, name)]


def counts_positions_from_padding(module: Any) -> bool:
    """As RoBERTa does. A learned table of positions then has a padding row, and a computed one the method."""
    table = getattr(module, "position_embeddings", None)
    return getattr(table, "padding_idx", None) is not None or hasattr(module, "create_position_ids_from_input_ids")


def saved_tensors(model: Any) -> dict[str, Any]:
    """What `save_pretrained` would write."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    saved = remove_tied_weights_from_state_dict(model.state_dict(), model)
    return reverted(model, {name: saved[name] for name in saved if name not in unsaved_names(model)})


def reverted(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Tensors under their names in memory, as `save_pretrained` renames, splits and joins them."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def unsaved_names(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def tied_names(model: Any) -> dict[str, str]:
    """Each, with the name of the tensor that it is tied to."""
    return dict(model.all_tied_weights_keys)


def renamer(model: Any) -> Callable[[str], tuple[str, bool]]:
    """Gives a stored tensor's name in memory, and whether loading also splits, joins or permutes it."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

    def rename(stored: str) -> tuple[str, bool]:
        name, converter = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        return name, bool(converter)

    return rename


def declared_float32(models: Iterable[Any], *, in_float16: bool) -> Callable[[str], bool]:
    """Whether one of these models or classes keeps a tensor in float32, by its name in memory."""
    fields = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * in_float16]
    globs = [glob for model in models for field in fields for glob in getattr(model, field, None) or ()]
    pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
    return lambda name: bool(globs and pattern.search(name))


def class_in_own_code(reference: str, folder: Path) -> Any:
    """Runs the folder's Python files. `reference` is an entry of `auto_map`."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    return get_class_from_dynamic_module(reference, folder)


def tokenizer_from_tekken(path: Path) -> Any:
    from transformers.integrations.mistral.tokenizer import MistralConverter

    return MistralConverter(str(path)).converted()


def tokenizer_from_ranks(path: Path, special_tokens: list[str]) -> Any:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter: Any = TikTokenConverter
    return converter(str(path), extra_special_tokens=special_tokens).converted()
