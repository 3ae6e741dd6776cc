"""The Hugging Face config and side files that wait inside another format's checkpoint for the way back."""

from typing import NamedTuple

from ...containers import json_text
from ...families.common.family import Family
from ...model import Config, Facts
from ...storage import Folder
from ...transforms.encodings.quantisation import unquantised
from ...transforms.precision import DTYPE_FIELDS
from ..base import SourceOptions
from .side_files import CONFIG

CARRIED = "huggingface"


class FoundConfig(NamedTuple):
    config: Config | None
    name: str  # for messages


def find_config(folder: Folder, carried: str, options: SourceOptions) -> FoundConfig:
    """The config that the user gives, or else the one that ckptflow left in the folder `carried`.

    These formats hold plain floats, whatever the release that the config came from.
    """
    if options.config is None and (file := folder.find(f"{carried}/{CONFIG}")):
        return FoundConfig(unquantised(json_text.read_config(folder.storage, file)), file.location)
    return FoundConfig(options.config and unquantised(options.config), "--config")


def rewritten(config: Config, family: Family, facts: Facts) -> Config:
    """The config of the same model in another family. Its dtype and token ids stay."""
    kept = {key: value for key, value in config.items() if key in DTYPE_FIELDS or key.endswith("_token_id")}
    return family.write(facts) | kept
