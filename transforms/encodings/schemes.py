"""The encodings that a checkpoint says it has, or the name of a scheme that cannot be undone."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_
from typing import Any

from ...containers import json_text
from ...errors import BadInputError
from ...model import Checkpoint, Config
from ...storage import Storage
from ...tensors.floats import FP8_KINDS
from . import Encoding
from .fp8 import USUAL_BLOCK, Fp8
from .int4 import Int4
from .module_lists import LISTING_FILES
from .mxfp4 import Mxfp4
from .quantisation import is_packed_weight, statements

MX_BLOCK = (1, 32)
BY_SHAPES = Fp8(frozenset([USUAL_BLOCK, MX_BLOCK]), unblocked=True)
PACKED = "pack-quantized"
FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", "dense", PACKED)
TITLES = {"gptq": "GPTQ", "awq": "AWQ", "hqq": "HQQ", "aqlm": "AQLM", "modelopt": "ModelOpt"}


class OtherSchemeError(BadInputError):
    def __init__(self, scheme: str) -> None:
        super().__init__(
            f"The source is quantised with {scheme}, and ckptflow dequantises only FP8, MXFP4 and compressed-tensors' "
            "symmetric INT4. Start from another release, or keep the model in hf and leave out --dtype and --lora."
        )
        self.scheme = scheme


def encodings_of(checkpoint: Checkpoint, storage: Storage) -> list[Encoding]:
    """One of each kind that the checkpoint has. Another scheme is refused by its name."""
    tensors, stated = checkpoint.tensors, list(statements(checkpoint.config))
    packed = [name for name, tensor in tensors.items() if is_packed_weight(name, tensor)]
    is_fp8 = any(tensor.dtype in FP8_KINDS for tensor in tensors.values())
    if not all(tensor.dtype.is_plain_float for tensor in tensors.values()):
        files = [name for name in LISTING_FILES if name in checkpoint.side_files]
        stated += [(name, json_text.read(storage, checkpoint.side_files[name])) for name in files]
    else:  # a field that transformers does not heed may be left over from a quantised release
        stated = [(where, statement) for where, statement in stated if where != "quantization"]
    if not stated:
        if packed:
            raise OtherSchemeError(
                f"a scheme that its config does not name ({packed[0]} is {tensors[packed[0]].dtype})"
            )
        return [BY_SHAPES] if is_fp8 else []
    found: list[Encoding] = []
    for where, statement in stated:
        try:
            found += _read(where, statement, packed)
        except OtherSchemeError as error:
            if packed or not is_fp8:
                raise
            raise BadInputError(
                f"The source's weights are FP8, but its {where} describes {error.scheme}, which ckptflow cannot "
                "undo. If that is left over from another model, remove it. Else start from an unquantised release."
            ) from None
    kinds: dict[type, list[Any]] = {type(each): [own for own in found if type(own) is type(each)] for each in found}
    return [reduce(or_, dict.fromkeys(alike)) for alike in kinds.values()] or [Fp8()]


def titles(encodings: Iterable[Encoding]) -> str:
    return " or ".join(each.title for each in encodings)


def _read(where: str, stated: Any, packed: list[str]) -> Iterable[Encoding]:
    if not isinstance(stated, dict):
        raise OtherSchemeError(f"{where} = {stated!r:.40}")
    if isinstance(stated.get("quantization"), dict):  # ModelOpt's side file
        stated = stated["quantization"]
    method = str(stated.get("quant_method") or "").lower().replace("_", "-")
    if method in ("fp8", "mxfp8"):
        return [_fine_grained(stated, MX_BLOCK if method == "mxfp8" else USUAL_BLOCK)]
    if method == "fbgemm-fp8":
        return [Fp8(unblocked=True)]
    if method == "mxfp4":
        return [Mxfp4()]
    if method in ("compressed-tensors", "sparseml"):
        return _compressed_tensors(stated)
    if "quant_algo" in stated and method in ("", "modelopt"):
        if packed:  # its names are many, and one model may mix them
            raise OtherSchemeError(f"ModelOpt's {stated['quant_algo']!s:.40}, which packs {packed[0]} into integers")
        return [BY_SHAPES]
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


def _fine_grained(stated: Config, usual: tuple[int, int]) -> Fp8:
    if (experts := stated.get("expert_dtype")) not in (None, "fp8"):
        raise OtherSchemeError(f"{experts!s:.40} experts (see expert_dtype)")
    if "weight_block_size" not in stated:  # transformers then assumes blocks, and vLLM none
        return Fp8(frozenset([usual]), unblocked=True)
    if stated["weight_block_size"] is None:
        return Fp8(unblocked=True)
    return _blocked("weight_block_size", stated["weight_block_size"])


def _blocked(field: str, block: Any) -> Fp8:
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise BadInputError(f"The quantisation config's {field} must be two positive numbers, not {block!r:.40}.")
    return Fp8(frozenset([(block[0], block[1])]))


def _compressed_tensors(stated: Config) -> Iterator[Encoding]:
    if stated.get("transform_config"):
        raise OtherSchemeError("compressed-tensors after a rotation (see transform_config)")
    sparsity, groups = stated.get("sparsity_config"), stated.get("config_groups") or {}
    if not (isinstance(groups, dict) and all(isinstance(group, dict) for group in groups.values())):
        raise OtherSchemeError("compressed-tensors, in config_groups that name no weights")
    for part in (stated, sparsity if isinstance(sparsity, dict) else {}, *groups.values()):
        if (part.get("format") or "dense") not in FORMATS:
            raise OtherSchemeError(f"compressed-tensors ({part['format']!s:.40})")
    if not groups:
        yield Fp8(unblocked=True)
    for group in groups.values():
        if isinstance(weights := group.get("weights"), dict):
            yield _compressed_weights(weights, is_packed=(group.get("format") or stated.get("format")) == PACKED)


def _compressed_weights(weights: Config, *, is_packed: bool) -> Encoding:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    is_asymmetric = weights.get("symmetric") is False
    if is_asymmetric or (kind, bits) != (("int", 4) if is_packed else ("float", 8)):
        how = "packed " if is_packed else "unpacked " * ((kind, bits) == ("int", 4))
        raise OtherSchemeError(f"compressed-tensors ({'asymmetric ' * is_asymmetric}{how}{kind!s:.20}{bits!s:.20})")
    if (order := weights.get("actorder")) not in (None, False, "weight", "static"):
        raise OtherSchemeError(f"compressed-tensors (actorder {order!s:.40}, which reorders the groups)")
    if is_packed:
        return _int4(strategy, weights.get("group_size"))
    if strategy == "block":
        return _blocked("block_structure", weights.get("block_structure"))
    if strategy == "group":
        return _blocked("group_size", [1, weights.get("group_size")])
    if strategy not in (None, "tensor", "channel"):
        raise OtherSchemeError(f"compressed-tensors (strategy {strategy!s:.40})")
    return Fp8(unblocked=True)


def _int4(strategy: Any, size: Any) -> Int4:
    """Without a strategy, the size implies one."""
    if strategy == "channel" or (strategy, size) == (None, -1):
        return Int4(frozenset([None]))
    if strategy in ("group", None) and type(size) is int and size > 0:
        return Int4(frozenset([size]))
    raise OtherSchemeError(f"compressed-tensors (int4 with strategy {strategy!s:.40} and group_size {size!s:.40})")
