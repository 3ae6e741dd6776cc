"""Reading the folder of a PEFT adapter."""

import re
from collections.abc import Iterator, Sequence

from ...containers import json_text, safetensors
from ...containers.torch import torch_save
from ...errors import BadInputError, some
from ...families.common.registry import check_field_types
from ...model.wrappers import Tensors
from ...storage import File, Folder
from ...tensors import Tensor
from ...transforms.merge.adapter import Adapter, bare_names, sort_tensors
from ...transforms.merge.adapter_config import read_config
from ...transforms.merge.lora_further import OF_THE_MODEL
from .. import hf
from ..carrying import selection
from ..files import side_files

CONFIG = side_files.ADAPTER_CONFIG
WEIGHTS = {"adapter_model.safetensors": hf.SAFETENSORS, "adapter_model.bin": hf.BIN}
TENSOR_FILE = re.compile(r"[^.].*\.(safetensors|bin|pt|pth)")
OTHER_COPY = re.compile(r"adapter_model|-\d+-of-\d+|(?<![a-z])(ema|orig|original|backup|old|init|initial|ref)(?![a-z])")
HOLDERS = ("state_dict", "model_state_dict", "model")


def read(folder: Folder, exclude: Sequence[str] = (), *, is_source: bool = False) -> Adapter:
    """In a folder that `is_source` too, the config and most files of tensors are the base's."""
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
    others = {
        name: file
        for name, file in sorted(folder.listing.files.items())
        if not selection.matches(name, exclude) and (not is_source or OF_THE_MODEL.fullmatch(name))
    }
    trained = json_text.read_config(folder.storage, others[side_files.CONFIG]) if side_files.CONFIG in others else None
    check_field_types(trained or {})
    parts = sort_tensors(bare_names(tensors, file.location), config)
    return Adapter(folder, config, tensors, *parts, trained, dict(_tensor_files(folder, others)))


def _tensor_files(folder: Folder, files: dict[str, File]) -> Iterator[tuple[str, Tensors]]:
    for name, file in files.items():
        if not TENSOR_FILE.fullmatch(name) or OTHER_COPY.search(name) or side_files.TRAINING_STATE.fullmatch(name):
            continue
        try:
            yield name, _state_dict(folder, name, file)
        except BadInputError:
            if OF_THE_MODEL.fullmatch(name):  # any other is judged as a side file
                raise


def _state_dict(folder: Folder, name: str, file: File) -> Tensors:
    if name.endswith(".safetensors"):
        return safetensors.read(folder.storage, file)
    saved = torch_save.read(folder.storage, file)
    if isinstance(saved, dict):
        saved = next((saved[key] for key in HOLDERS if isinstance(saved.get(key), dict)), saved)
    if not (isinstance(saved, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in saved.items())):
        raise BadInputError(f"{file.location} is not a dictionary of tensors.")
    return dict(saved)
