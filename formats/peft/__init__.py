"""Reading the folder of a PEFT adapter."""

import os
import re
from collections.abc import Iterator, Sequence

from ...containers import json_text, safetensors
from ...containers.torch import torch_save
from ...errors import BadInputError, some
from ...families.common.hugging_face import HUGGING_FACE
from ...families.common.registry import check_field_types
from ...model import Config
from ...model.wrappers import Tensors
from ...storage import File, Folder
from ...storage.files import HUB_SCHEME
from ...storage.spelling import COMMIT, REPOSITORY
from ...tensors import Tensor
from ...transforms.merge.adapter import Adapter, bare_names, sort_tensors
from ...transforms.merge.adapter_config import read_config
from ...transforms.merge.lora_further import OF_THE_MODEL
from .. import hf
from ..base import TRANSFORMERS, Adapted, Reader, SourceOptions, Sureness
from ..carrying import selection
from ..files import side_files

CONFIG = side_files.ADAPTER_CONFIG
WEIGHTS = {"adapter_model.safetensors": hf.SAFETENSORS, "adapter_model.bin": hf.BIN}
TENSOR_FILE = re.compile(r"[^.].*\.(safetensors|bin|pt|pth)")
OTHER_COPY = re.compile(r"adapter_model|-\d+-of-\d+|(?<![a-z])(ema|orig|original|backup|old|init|initial|ref)(?![a-z])")
FSDP_COPY = re.compile(r"pytorch_model_fsdp\w*\.bin")  # of the adapter, from which the Trainer resumes
HUB_CACHE = re.compile(rf"(^|/)models--(?P<org>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>{COMMIT})/?$")
LARGEST_VALUE_HEAD = 200_000
HOLDERS = ("state_dict", "model_state_dict", "model")


def read(folder: Folder, exclude: Sequence[str] = (), *, is_source: bool = False) -> Adapter:
    """In a folder that `is_source` too, the config and most files of tensors are the base's."""
    if not (config_file := folder.find(CONFIG)):
        inner = [name for name in sorted(folder.listing.folders) if (folder / name).find(CONFIG)]
        advice = f"Name one of its folders that has: {some(inner)}." if inner else "Give a folder that peft saved."
        raise BadInputError(f"--lora {folder} has no {CONFIG}. {advice}")
    config = read_config(fields := json_text.read(folder.storage, config_file), config_file.location)
    name = next((name for name in WEIGHTS if folder.find(name)), next(iter(WEIGHTS)))
    file = folder.require(name, f"{CONFIG} describes it")
    if not (tensors := WEIGHTS[name].read(folder.storage, file)):
        raise BadInputError(f"{file.location} holds no tensors, as when ZeRO-3 or FSDP saves without gathering.")
    folder.storage.expect_revisits(file)
    others = {
        name: file
        for name, file in sorted(folder.listing.files.items())
        if not (selection.matches(name, exclude) or FSDP_COPY.fullmatch(name))
        and (not is_source or OF_THE_MODEL.fullmatch(name))
    }
    trained = json_text.read_config(folder.storage, others[side_files.CONFIG]) if side_files.CONFIG in others else None
    check_field_types(trained or {})
    parts = sort_tensors(bare_names(tensors, file.location), config)
    return Adapter(
        folder, config, tensors, *parts, trained, dict(_tensor_files(folder, others)), base_of(fields, folder)
    )


def base_of(fields: Config, folder: Folder) -> str | None:
    """The location that an adapter names. One on the Hub is a stranger's, and cannot name the user's own files."""
    name, revision = fields.get("base_model_name_or_path"), fields.get("revision")
    if not (isinstance(name, str) and name.strip()):
        return None
    if cached := HUB_CACHE.search(name):  # trainers pass the snapshot that they downloaded
        is_here = not side_files.is_published(folder) and os.path.isdir(name)
        return name if is_here else f"{HUB_SCHEME}{cached['org']}/{cached['name']}@{cached['commit']}"
    if re.fullmatch(REPOSITORY, name) and (side_files.is_published(folder) or not os.path.lexists(name)):
        return HUB_SCHEME + name + (f"@{revision}" if revision else "")
    return None if side_files.is_published(folder) else name


def other_base(adapter: Adapter, base: str) -> list[str]:
    """A warning, unless the location is the one that the adapter names."""
    if not adapter.base or _place(adapter.base) == _place(base):
        return []
    return [f"The adapter was trained on {adapter.base}, by its config, and is merged into {base}."]


def _place(location: str) -> str:
    if cached := HUB_CACHE.search(location):
        return f"{cached['org']}/{cached['name']}".lower()
    if location.startswith(HUB_SCHEME) or (
        re.fullmatch(f"{REPOSITORY}(@.+)?", location) and not os.path.exists(location)
    ):
        return location.removeprefix(HUB_SCHEME).partition("@")[0].lower()
    return location.rstrip("/") if "://" in location else os.path.realpath(os.path.expanduser(location))


def _as_source(folder: Folder, options: SourceOptions) -> Adapted:
    folder.require(CONFIG, "the adapter's weights are there")
    return Adapted(HUGGING_FACE, {}, {}, adapter=read(folder, options.exclude))


def _detect(folder: Folder) -> Sureness:
    """Beside a model, an adapter is not what is read. TRL saves a small value head under the name of a model."""
    files, has_config = folder.listing.files, side_files.CONFIG in folder.listing.files
    models = (file for name, file in files.items() if hf.ANY_WEIGHTS.fullmatch(name) and not FSDP_COPY.fullmatch(name))
    is_alone = not any(has_config or file.size > LARGEST_VALUE_HEAD for file in models)
    return Sureness.CERTAIN if is_alone and WEIGHTS.keys() & {*files, *folder.listing.unreadable} else Sureness.NONE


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


READER = Reader("peft", TRANSFORMERS, HUGGING_FACE, _detect, _as_source, ("base",), written_as="hf")
