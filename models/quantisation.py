"""What a checkpoint says about its quantisation: which FP8 scheme it has, or the name of one that cannot be undone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..containers import json_text
from ..errors import BadInputError
from ..storage import Storage
from .architecture import Config
from .checkpoint import Checkpoint, Dropped
from .families import QUANTISATION
from .module_lists import LISTING_FIELDS, LISTING_FILES

FIELDS = frozenset((*QUANTISATION, *LISTING_FIELDS))
USUAL_BLOCK = (128, 128)
MX_BLOCK = (1, 32)
FLOAT_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense")
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
TITLES = {"gptq": "GPTQ", "awq": "AWQ", "mxfp4": "MXFP4", "hqq": "HQQ", "aqlm": "AQLM", "modelopt": "ModelOpt"}


@dataclass(frozen=True)
class Fp8Scheme:
    """A weight has a scale per block of a size in `blocks` or, if `unblocked`, one per channel or one in all."""

    blocks: frozenset[tuple[int, int]] = frozenset()
    unblocked: bool = False

    def __or__(self, other: "Fp8Scheme") -> "Fp8Scheme":
        return Fp8Scheme(self.blocks | other.blocks, self.unblocked or other.unblocked)


class OtherSchemeError(BadInputError):
    def __init__(self, scheme: str) -> None:
        super().__init__(
            f"The source is quantised with {scheme}, and ckptflow dequantises only FP8. Start from an unquantised or "
            "FP8 release, or keep the model in hf and leave out --dtype and --lora."
        )


def fp8_scheme(checkpoint: Checkpoint, storage: Storage) -> Fp8Scheme | None:
    """None if the checkpoint states no quantisation. Any other kind than FP8 is refused by its name."""
    statements = list(_statements(checkpoint.config))
    if not all(tensor.dtype.is_plain_float for tensor in checkpoint.tensors.values()):
        files = [name for name in LISTING_FILES if name in checkpoint.side_files]
        statements += [(name, json_text.read(storage, checkpoint.side_files[name])) for name in files]
    else:  # a field that transformers does not heed may be left over from a quantised release
        statements = [(where, stated) for where, stated in statements if where != "quantization"]
    scheme = Fp8Scheme()
    for where, stated in statements:
        scheme |= _read(where, stated)
    return scheme if statements else None


def without_statements(checkpoint: Checkpoint, rule: str) -> Checkpoint:
    """Returns the same checkpoint if neither its config nor a side file speaks of quantisation."""
    config = _unquantised(checkpoint.config)
    files = {name: file for name, file in checkpoint.side_files.items() if name not in LISTING_FILES}
    left = [Dropped(name, rule) for name in checkpoint.side_files if name not in files]
    if config == checkpoint.config and not left:
        return checkpoint
    return replace(checkpoint, config=config, side_files=files, dropped=(*checkpoint.dropped, *left))


def _unquantised(config: Config) -> Config:
    return {
        name: _unquantised(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not (name in FIELDS and value)
    }


def _statements(config: Config, *, is_nested: bool = False) -> Iterator[tuple[str, Any]]:
    """The config of a part, such as an audio codec, may use these words for a quantiser of its own."""
    for name, value in config.items():
        names_method = isinstance(value, dict) and not value.keys().isdisjoint(("quant_method", "quant_algo"))
        if name in FIELDS and value and (names_method or not is_nested):
            yield name, value
        elif isinstance(value, dict):
            yield from _statements(value, is_nested=True)


def _read(where: str, stated: Any) -> Fp8Scheme:
    if not isinstance(stated, dict):
        raise OtherSchemeError(f"{where} = {stated!r:.40}")
    if isinstance(stated.get("quantization"), dict):  # ModelOpt's side file
        stated = stated["quantization"]
    method = str(stated.get("quant_method") or "").lower().replace("_", "-")
    if method in ("fp8", "mxfp8"):
        return _fine_grained(stated, MX_BLOCK if method == "mxfp8" else USUAL_BLOCK)
    if method == "fbgemm-fp8":
        return Fp8Scheme(unblocked=True)
    if method in ("compressed-tensors", "sparseml"):
        return _compressed_tensors(stated)
    if "quant_algo" in stated and method in ("", "modelopt"):
        if str(stated["quant_algo"]).upper() not in MODELOPT_ALGORITHMS:
            raise OtherSchemeError(f"ModelOpt's {stated['quant_algo']}")
        return Fp8Scheme(unblocked=True)
    raise OtherSchemeError(_title(where, stated))


def _title(where: str, stated: Config) -> str:
    if method := stated.get("quant_method"):
        title = TITLES.get(str(method).lower())
        return f"{title} (quant_method {method})" if title else f"{method!s:.40}"
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        return "bitsandbytes"
    known = {"quantization": "MLX", "quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
    is_known = where in known and ("bits" in stated or "w_bit" in stated)
    return f"{known[where]} (see {where})" if is_known else f"a scheme that its {where} does not name"


def _fine_grained(stated: Config, usual: tuple[int, int]) -> Fp8Scheme:
    if (experts := stated.get("expert_dtype")) not in (None, "fp8"):
        raise OtherSchemeError(f"{experts!s:.40} experts (see expert_dtype)")
    if "weight_block_size" not in stated:  # transformers then assumes blocks, and vLLM none
        return Fp8Scheme(frozenset([usual]), unblocked=True)
    if stated["weight_block_size"] is None:
        return Fp8Scheme(unblocked=True)
    return _blocked("weight_block_size", stated["weight_block_size"])


def _blocked(field: str, block: Any) -> Fp8Scheme:
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise BadInputError(f"The quantisation config's {field} must be two positive numbers, not {block!r:.40}.")
    return Fp8Scheme(frozenset([(block[0], block[1])]))


def _compressed_tensors(stated: Config) -> Fp8Scheme:
    if stated.get("transform_config"):
        raise OtherSchemeError("compressed-tensors after a rotation (see transform_config)")
    sparsity, groups = stated.get("sparsity_config"), stated.get("config_groups") or {}
    if not (isinstance(groups, dict) and all(isinstance(group, dict) for group in groups.values())):
        raise OtherSchemeError("compressed-tensors, in config_groups that name no weights")
    for part in (stated, sparsity if isinstance(sparsity, dict) else {}, *groups.values()):
        if (part.get("format") or "dense") not in FLOAT_FORMATS:
            raise OtherSchemeError(f"compressed-tensors ({part['format']!s:.40})")
    scheme = Fp8Scheme(unblocked=not groups)
    for group in groups.values():
        if isinstance(weights := group.get("weights"), dict):
            scheme |= _compressed_weights(weights)
    return scheme


def _compressed_weights(weights: Config) -> Fp8Scheme:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    if (kind, bits) != ("float", 8) or weights.get("symmetric") is False:
        raise OtherSchemeError(
            f"compressed-tensors ({'asymmetric ' * (weights.get('symmetric') is False)}{kind}{bits})"
        )
    if strategy == "block":
        return _blocked("block_structure", weights.get("block_structure"))
    if strategy == "group":
        return _blocked("group_size", [1, weights.get("group_size")])
    if strategy not in (None, "tensor", "channel"):
        raise OtherSchemeError(f"compressed-tensors (strategy {strategy!s:.40})")
    return Fp8Scheme(unblocked=True)
