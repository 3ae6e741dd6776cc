"""The words that wrappers such as DistributedDataParallel, torch.compile and peft put into a state dict's names."""

import re
from collections.abc import Callable

from ..errors import BadInputError
from ..tensors import Tensor
from .config_parts import Config

Tensors = dict[str, Tensor]

PEFT = "base_model.model."
OUTER = ("module.", "_module.", "pretrained_model.")  # within a name, these may be the model's own words
VALUE_HEAD = "v_head."  # TRL keeps it outside the wrapped model
ANYWHERE = re.compile(
    r"(?<![^.])(_orig_mod|_(checkpoint|fsdp)_wrapped_module|_fpw_module|_forward_module|_original_module)\."
)
BASE_LAYER = ".base_layer."
LORA_PART = re.compile(r"\.lora_((embedding_)?[AB]|magnitude_vector)(\.|$)")
PEFT_PART = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.|^prompt_encoder\.\w+\.embedding\.")
FLATTENED = re.compile(r"(^|\.)_?flat_param(_\d+)?$")


def unwrapped(tensors: Tensors, where: object) -> Tensors:
    """The same tensors, under the names that the bare model has. peft's words stay if an adapter is among them."""
    if any("_orig_mod." in name or "_module." in name for name in tensors):
        tensors = renamed(tensors, lambda name: ANYWHERE.sub("", name), where)
    tensors = without_prefixes(tensors, OUTER)
    if any(name.startswith(PEFT) or BASE_LAYER in name for name in tensors) and not _adapter_part(tensors):
        tensors = renamed(tensors, lambda name: name.replace(BASE_LAYER, "."), where)
        tensors = without_prefixes(tensors, (PEFT, *OUTER))
    return tensors


def without_prefixes(tensors: Tensors, prefixes: tuple[str, ...]) -> Tensors:
    """A prefix is a wrapper's only if every name has it."""
    for prefix in prefixes:
        if all(name.startswith((prefix, VALUE_HEAD)) for name in tensors) and any(
            name.startswith(prefix) for name in tensors
        ):
            return without_prefixes({name.removeprefix(prefix): tensor for name, tensor in tensors.items()}, prefixes)
    return tensors


def renamed(tensors: Tensors, rename: Callable[[str], str], where: object) -> Tensors:
    stored: dict[str, str] = {}
    for name in tensors:
        if (other := stored.setdefault(rename(name), name)) != name:
            raise BadInputError(f"{where} holds both {other} and {name}, which are one tensor. Keep one of them.")
    return {bare: tensors[name] for bare, name in stored.items()}


def still_wrapped(tensors: Tensors, config: Config) -> str | None:
    """Why no change of names gives the bare model. A model's own code may have an adapter built in."""
    if flat := next((name for name in tensors if "flat_param" in name and FLATTENED.search(name)), None):
        return (
            f"The source holds FSDP's flattened parameters, such as {flat}, and not the model's own. "
            "Save it again with FSDP's full state dict."
        )
    part = _adapter_part(tensors)
    if not part or (config.get("auto_map") and not part.startswith(PEFT)):
        return None
    kind = "LoRA" if LORA_PART.search(part) else "PEFT"
    return (
        f"The source is an unmerged {kind} model: it holds the state dict of a PeftModel, with {part} among the base's "
        "weights. Load it in peft, and save what merge_and_unload() gives. Or, for LoRA, give the base model as the "
        "source, and as --lora a folder with the run's adapter_config.json and these weights as adapter_model.bin "
        "or adapter_model.safetensors."
    )


def _adapter_part(tensors: Tensors) -> str | None:
    """A tensor of an adapter. One of an unknown kind shows by lying beside the layer that it wraps."""
    if part := next((name for name in tensors if ".lora_" in name and LORA_PART.search(name)), None):
        return part
    wrapping = tuple({name.partition(BASE_LAYER)[0] + "." for name in tensors if BASE_LAYER in name})
    if not wrapping and not any(name.startswith(PEFT) for name in tensors):
        return None
    beside = (name for name in tensors if BASE_LAYER not in name and name.startswith(wrapping))
    return next(filter(PEFT_PART.search, tensors), None) or next(beside, None)
