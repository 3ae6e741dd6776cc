"""Reading the folder of a PEFT adapter."""

from ..containers import json_text
from ..errors import BadInputError, some
from ..models.adapter import Adapter, sort_tensors
from ..models.adapter_config import read_config
from ..models.wrappers import unwrapped
from ..storage import Folder
from . import hf, side_files, tokenizer_swap

CONFIG = side_files.ADAPTER_CONFIG
WEIGHTS = {"adapter_model.safetensors": hf.SAFETENSORS, "adapter_model.bin": hf.BIN}


def read(folder: Folder) -> Adapter:
    if not (config_file := folder.find(CONFIG)):
        inner = [name for name in sorted(folder.listing.folders) if (folder / name).find(CONFIG)]
        advice = f"Name one of its folders that has: {some(inner)}." if inner else "Give a folder that peft saved."
        raise BadInputError(f"--lora {folder} has no {CONFIG}. {advice}")
    config = read_config(json_text.read(folder.storage, config_file), config_file.location)
    name = next((name for name in WEIGHTS if folder.find(name)), next(iter(WEIGHTS)))
    file = folder.require(name, f"{CONFIG} describes it")
    if not (tensors := WEIGHTS[name].read(folder.storage, file)):
        raise BadInputError(f"{file.location} holds no tensors, as when ZeRO-3 or FSDP saves without gathering.")
    folder.storage.expect_revisits(file)
    tokenizer = {name: file for name, file in folder.listing.files.items() if tokenizer_swap.belongs(name)}
    return Adapter(
        folder.location,
        folder.revision,
        config,
        *sort_tensors(unwrapped(tensors, file.location), config),
        tokenizer if side_files.has_tokenizer(tokenizer) else {},
    )
