"""What a job is. The command line, the Python API and the Prefect form are all views of this one model."""

import os
import re
import string
import warnings
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StrictInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from ... import pasted
from ...checks import Level
from ...hazards import HazardName
from ...storage.spelling import normalise
from ...tensors import DType
from ...transforms.select.layers import parse_selection
from ...transforms.setting import assignments

FormatName = Literal[
    "hf", "hf-bin", "megatron", "megatron-ranks", "bridge", "nemo2", "nemo", "meta", "mindspore", "gguf"
]
Fill = Literal["real", "constant", "random"]
QuantiserName = Literal["fp8", "fp8-channel", "q8_0", "q4_0"]
DTypeName = Literal["bf16", "fp16", "fp32"]

DTYPES: dict[DTypeName, DType] = {"bf16": DType.BF16, "fp16": DType.F16, "fp32": DType.F32}
DEFAULT_SHARD_SIZE = "5GB"
# Other spellings of the choices, in lower case and with hyphens.
ALIASES: dict[str, dict[str, str]] = {
    "dtype": {"bfloat16": "bf16"}
    | dict.fromkeys(("float16", "f16", "half"), "fp16")
    | dict.fromkeys(("float32", "f32", "float"), "fp32"),
    "to": dict.fromkeys(("huggingface", "hugging-face", "safetensors"), "hf")
    | {"megatron-bridge": "bridge", "nemo-2": "nemo2", "nemo1": "nemo", "mindformers": "mindspore"},
    "quantize": {"q8-0": "q8_0", "q4-0": "q4_0"},
    "fill": {},
    "fused_order": {},
    "validate": {},
    "allow": {},
}


class _Size(ByteSize):
    """Also takes `5Gi`, and neither bits nor further words. The factor keeps a float from making 4.1GB a byte less."""

    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"
    byte_sizes = {  # noqa: RUF012
        unit: size * (1 + 2**-51)
        for name, size in ByteSize.byte_sizes.items()
        for unit in (name, name.replace("ib", "i"))
        if "bit" not in name
    }


def parse_size(text: str) -> int:
    """`5GB` is decimal and `5GiB` is binary. A bare number counts bytes."""
    with suppress(ValueError):
        if (size := int(TypeAdapter(_Size).validate_python(text))) > 0:
            return size
    raise ValueError("give a positive size such as 500MB or 2GiB")


def _checked_size(text: str) -> str:
    """In one spelling, since recipes are compared."""
    parse_size(text)
    spelled = "".join(text.split()).upper().removesuffix("B").replace("I", "i")
    return spelled + "B" * spelled[-1].isalpha()


def _size_as_text(size: Any) -> Any:
    """YAML takes 5e9 for a float."""
    return str(int(size)) if type(size) is int or (type(size) is float and size.is_integer()) else size


def usual_spelling(option: str, value: Any) -> Any:
    """`bf16` for `BF16`, `bfloat16` or `torch.bfloat16`, and so on for each option that is a choice."""
    if option == "allow" and isinstance(value, list | tuple):
        return [usual_spelling(option, name) for name in value]
    if option not in ALIASES or not (isinstance(value, str) or type(value).__name__ == "dtype"):
        return value
    spelled = re.sub(r"[_ ]", "-", str(value).strip().lower().removeprefix("torch."))
    return ALIASES[option].get(spelled, spelled)


def _checked_layers(selection: int | str) -> int | str:
    parse_selection(selection)
    return int(selection) if str(selection).isdecimal() else selection


def _path_as_text(value: Any) -> Any:
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def trimmed(value: Any) -> Any:
    """Without the spaces and line breaks at its ends, unless a file has that very name."""
    if isinstance(value, list | tuple):
        return [trimmed(item) for item in value]
    is_padded = isinstance(value, str) and value != value.strip(string.whitespace)
    return value.strip(string.whitespace) if is_padded and not os.path.lexists(value) else value


def _checked_location(location: str) -> str:
    if "\0" in location:
        raise ValueError("a location cannot hold a NUL character")
    return normalise(location)


Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text), AfterValidator(_checked_location)]
Size = Annotated[str, BeforeValidator(_size_as_text), AfterValidator(_checked_size)]
Layers = Annotated[StrictInt | str, AfterValidator(_checked_layers)]
Count = Annotated[int, Field(ge=1)]


def _as_list(value: Any) -> Any:
    """A job file may give one entry bare, and the form sends null for none."""
    return [] if value is None else [value] if isinstance(value, str) else value


Patterns = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_list)]
Hazards = Annotated[tuple[HazardName, ...], BeforeValidator(_as_list)]


def _as_assignments(value: Any) -> Any:
    """Python and job files may give a mapping."""
    return [assignments.spelled(*item) for item in value.items()] if isinstance(value, dict) else _as_list(value)


def _checked_assignments(given: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(assignments.spelled(*item) for item in sorted(assignments.parsed(given).items()))


Assignments = Annotated[tuple[str, ...], BeforeValidator(_as_assignments), AfterValidator(_checked_assignments)]


def _option(default: Any, description: str) -> Any:
    return Field(default, description=description, kw_only=True)


# `validate` is the option's name on the command line. It hides only a deprecated method of pydantic's.
warnings.filterwarnings("ignore", message='Field name "validate" in "Recipe(Options)?" shadows')


class Recipe(BaseModel):
    """A conversion: where the model comes from, what to make of it, and where it goes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: Location = Field(
        description="A folder or weight file, s3://bucket/key, hf://org/name@revision, org/name or its Hub address."
    )
    destination: Location = Field(
        description="A folder (a file for nemo, mindspore and gguf), s3://bucket/key or hf://org/name@branch."
    )

    to: FormatName | None = _option(None, "The format to write. Default: the source's.")
    layers: Layers | None = _option(
        None, "A count such as 4 keeps the first layers. A list such as 0-2,31 keeps those."
    )
    experts: Count | None = _option(None, "Keep the first N experts of each mixture-of-experts layer.")
    tp: Count | None = _option(None, "Tensor-parallel size. Default: the source's when the format stays, else 1.")
    pp: Count | None = _option(None, "Pipeline-parallel size. Default: the source's when the format stays, else 1.")
    ep: Count | None = _option(None, "Expert-parallel size. Default: the source's when the format stays, else 1.")
    etp: Count | None = _option(None, "The experts' own tensor-parallel size. Default: the source's own, else TP.")
    pp_split_rank: Count | None = _option(None, "The pipeline stage at which the decoder of an encoder-decoder starts.")
    first_stage_layers: Count | None = _option(None, "Layers in the first pipeline stage, for an uneven split.")
    last_stage_layers: Count | None = _option(None, "Layers in the last pipeline stage, for an uneven split.")
    vocab_multiple: Count | None = _option(
        None, "Megatron pads the vocabulary to this times TP. Default: as in a Megatron source, or 128."
    )
    dtype: DTypeName | None = _option(None, "Cast the weights, and dequantise FP8, MXFP4 or INT4. Default: unchanged.")
    quantize: QuantiserName | None = _option(None, "Quantise: fp8 or fp8-channel for hf, q8_0 or q4_0 for gguf.")
    lora: Location | None = _option(None, "A PEFT LoRA adapter to merge: a folder, s3://bucket/key or org/name.")
    optimizer: bool = _option(False, "Carry a Megatron-LM run's optimizer state and counters, so that it can resume.")
    fill: Fill = _option("real", "constant and random make test weights, and read none from the source.")
    set: Assignments = _option((), "FIELD=VALUE, such as eos_token_id=2, changes the config. Sizes need test weights.")
    max_shard_size: Size = _option(DEFAULT_SHARD_SIZE, "A size such as 5GB: the largest file of hf and hf-bin.")
    crc: bool = _option(False, "End a MindSpore file with a CRC. Default: only if the source has one.")
    tokenizer: Location | None = _option(None, "A tokenizer to use in place of the source's.")
    include: Patterns = _option((), "Also carry the source's files that match this pattern, such as *.sh.")
    exclude: Patterns = _option((), "Leave out the source's side files that match this pattern.")
    public: bool = _option(False, "Make a new Hub repository public. Default: private.")

    config: Location | None = _option(
        None, "The model's config.json, params.json or hparams.yaml, for a source that lacks one."
    )
    base: Location | None = _option(
        None, "The model that an adapter is merged into, or that gives a run its config and tokenizer."
    )
    model_type: str | None = _option(None, "The model's family, for a source that does not name it.")
    checkpoint_name: str | None = _option(None, "Which checkpoint to read, where a folder holds several.")
    megatron_legacy: bool = _option(False, "The source has Megatron's legacy order of Q, K and V.")
    old_rotary_layout: bool = _option(False, "The MindSpore source has wq and wk in the old order.")
    fused_order: Literal["interleaved", "stacked"] | None = _option(
        None,
        "The row order of a MindSpore source's fused matrices: stacked up to MindFormers 1.3. Default: interleaved.",
    )

    validate: Level = _option("bytes", "bytes compares the output with the source; logits and native also run both.")  # type: ignore[assignment]
    memory: Size = _option("128MB", "A size such as 512MB or 2GiB: the budget for buffers of weights.")
    stream: bool = _option(False, "Read a remote source without keeping it on local disk.")
    staging: Location | None = _option(None, "A folder or S3 prefix for unfinished work. Default: by the destination.")
    workers: Count = _option(1, "Share the writing and checking among this many workers, in a deployed job.")
    overwrite: bool = _option(False, "Replace a destination that holds something else, once the new one is checked.")
    allow: Hazards = _option((), "Go ahead despite this hazard, which a refusal has named.")
    dry_run: bool = _option(False, "Check the job and say what it would write, but move no weights.")

    @field_validator(*ALIASES, mode="before")
    @classmethod
    def _spelled_as_usual(cls, value: Any, info: ValidationInfo) -> Any:
        return usual_spelling(str(info.field_name), value)

    @field_validator("*", mode="before")
    @classmethod
    def _not_pasted(cls, value: Any) -> Any:
        for text in map(_path_as_text, value if isinstance(value, list | tuple) else [value]):
            character = pasted.stray(text) if isinstance(text, str) and "\0" not in text else None
            if character and not os.path.lexists(text):
                raise ValueError(f"it has {pasted.named(character)}, as pasted text may. Type it again")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _trimmed(cls, value: Any, info: ValidationInfo) -> Any:
        """An option that holds only spaces looks empty, and so it has its default."""
        field, tidy = cls.model_fields[str(info.field_name)], trimmed(value)
        return field.default if value != "" == tidy and not field.is_required() else tidy
