"""Whether an adapter has every tensor that its config calls for. peft would start the missing ones afresh."""

from collections.abc import Collection, Iterator, Mapping

from ...errors import some
from ...families.common.registry import follows_family
from ...hazards import Hazard
from ...model import prediction
from ...model.checkpoint import Checkpoint
from ...model.tensor_names import DERIVED_BUFFER, TOWER, first_index
from ..select.layers import stated_layer_count
from .adapter import Adapter
from .adapter_config import AdapterConfig
from .lora_vocabulary import EMBEDDING, HEAD


def missing_parts(
    base: Checkpoint, adapter: Adapter, updated: Mapping[str, str], replaced: Collection[str]
) -> list[Hazard]:
    """`updated` gives, by stored name, the module or parameter in memory whose factors were merged into it."""
    config, names = adapter.config, _trainable(base, updated)
    lacking = {
        "target_modules": _without_factors(base, names, config, updated),
        "modules_to_save": [name for name in names if name not in replaced and _is_saved(name, config)],
        "bias": [name for name in names if name not in replaced and _is_trained_bias(base, name, config, updated)],
    }
    if any(lacking.values()) and not follows_family(base.config):
        from ..in_transformers.loaded_names import load  # it imports torch and transformers

        if loaded := load(base.config):
            kinds = {_in_any_layer(name) for name in (*updated, *replaced)}
            lacking = {
                field: [name for name in found if _is_loaded_as_stored(name, loaded.name_of(name), kinds)]
                for field, found in lacking.items()
            }
    lacking["lora_bias"] = [update.module for update in adapter.updates if config.lora_bias and not update.bias]
    lacking["trainable_token_indices"] = ["the tokens"] * bool(
        config.trainable_token_indices and not adapter.trained_rows
    )
    return [_hazard(field, found) for field, found in lacking.items() if found]


def _is_loaded_as_stored(name: str, loaded: str | None, kinds: set[str]) -> bool:
    """A model may not have a stored tensor, or call it something that the config does not name."""
    return loaded is not None and (loaded.split(".")[-2:] == name.split(".")[-2:] or _in_any_layer(name) in kinds)


def _in_any_layer(name: str) -> str:
    return found[0] + found[2] if (found := first_index(name)) else name


def _hazard(field: str, names: list[str]) -> Hazard:
    modules = some(name.removesuffix(".weight") for name in names)
    advice = "Save it again with every rank's and stage's weights, or correct adapter_config.json."
    return Hazard("partial-adapter", f"The adapter's {field} calls for tensors that it lacks, for {modules}. {advice}")


def _trainable(base: Checkpoint, updated: Collection[str]) -> list[str]:
    """Training may have loaded the language model alone, and never loads a prediction layer."""
    touched = {found[0] for found in map(first_index, updated) if found}
    count = None if base.config.get("is_encoder_decoder") else stated_layer_count(base.config)

    def was_loaded(name: str) -> bool:
        found = first_index(name)
        if TOWER.search(name):
            return bool(found and found[0] in touched)
        if prediction.MODULE.search(name) or DERIVED_BUFFER.search(name):
            return False
        return not (found and count) or ((found[0] in touched or not touched) and found[1] < count)

    return list(filter(was_loaded, base.tensors))


def _without_factors(
    base: Checkpoint, names: list[str], config: AdapterConfig, updated: Mapping[str, str]
) -> list[str]:
    """Names in memory are taken from the modules that the adapter has, where it has the like in another layer."""
    stacks: dict[str, str] = {}
    siblings: dict[tuple[str, str], str] = {}
    for name, key in updated.items():
        if (stored := first_index(name)) and (own := first_index(key)):
            stacks[stored[0]], siblings[stored[0], stored[2]] = own[0], own[2]

    def lacking() -> Iterator[str]:
        for name in (name for name in names if name not in updated and len(base.tensors[name].shape) > 1):
            module, found = name.removesuffix(".weight"), first_index(name)
            if not found:
                is_loaded = EMBEDDING.fullmatch(name) or (HEAD.fullmatch(name) and config.task_type == "CAUSAL_LM")
                yield from [name] if is_loaded and config.adapts(module, is_linear=False) else ()
            elif rest := siblings.get((found[0], found[2])):
                yield from [name] if config.adapts(f"{stacks[found[0]]}{found[1]}{rest}", is_linear=True) else ()
            elif module != name and ".experts." not in name:  # in memory, those may be one parameter
                key = stacks.get(found[0], found[0]) + module.removeprefix(found[0])
                yield from [name] if config.adapts(key, is_linear=False) else ()

    return list(lacking())


def _is_saved(name: str, config: AdapterConfig) -> bool:
    if not name.endswith(".weight") or (HEAD.fullmatch(name) and config.task_type == "FEATURE_EXTRACTION"):
        return False
    return ".experts." not in name and config.is_within_saved(name)


def _is_trained_bias(base: Checkpoint, name: str, config: AdapterConfig, updated: Collection[str]) -> bool:
    if not name.endswith(".bias") or len(base.tensors[name].shape) != 1:
        return False
    return config.bias == "all" or (config.bias == "lora_only" and name.removesuffix("bias") + "weight" in updated)
