"""The structure check: the output reads back as the model that was meant, around the weights and apart from them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import BadInputError, CheckFailedError, some
from ...families.common.hugging_face import by_role
from ...formats import SourceOptions, Writer
from ...formats.carrying import selection
from ...model import Checkpoint
from ...storage import Folder, Range
from ...tensors import DType, computed
from ...transforms.encodings.decoding import dequantise
from ..report import Check


def read_back(folder: Folder, target: Writer, expected: Checkpoint[Any], *, decodes: bool = False) -> Checkpoint[Any]:
    """The output as the format's reader sees it, keyed as `expected` is. What it `decodes` becomes float32."""
    try:
        if target.is_final:
            return replace(expected, tensors=target.reader.read(folder, SourceOptions()).tensors, copies=(), padding=())
        actual = selection.reclaim(target.reader.read(folder, SourceOptions()), expected.side_files)
        if actual.obstacle:
            raise BadInputError(actual.obstacle)
        if decodes:
            actual = dequantise(actual, lambda _name, _tensor: DType.F32, folder.storage, computed)
        return by_role(actual) if expected.model else actual
    except BadInputError as error:
        cause = str(error) if folder.is_local else str(error).replace(folder.location, "output")
        raise CheckFailedError(f"The output does not read back as {target.name}. {cause}") from None


def check(expected: Checkpoint, actual: Checkpoint, decoded: Collection[str] = ()) -> Check:
    for what, wanted, found in [
        ("tensors", expected.tensors.keys(), actual.tensors.keys()),
        ("side files", expected.side_files.keys(), actual.side_files.keys()),
    ]:
        if missing := sorted(wanted - found):
            raise CheckFailedError(f"The output lacks the {what} {some(missing)}.")
        if spare := sorted(found - wanted):
            raise CheckFailedError(f"The output has spare {what}: {some(spare)}.")
    for name, tensor in expected.tensors.items():
        other = actual.tensors[name]
        if (other.dtype, other.shape) != (DType.F32 if name in decoded else tensor.dtype, tensor.shape):
            raise CheckFailedError(
                f"{name} is {other.dtype} {[*other.shape]} in the output, and not {tensor.dtype} {[*tensor.shape]}."
            )
    for name in expected.side_files:
        if actual.side_files[name].size != expected.side_files[name].size:
            raise CheckFailedError(f"{name} has another size in the output than in the source.")
    _check_config(expected, actual)
    detail = "the output reads back with its config, and with every tensor in the right dtype and shape"
    return Check(name="structure", detail=detail)


def _check_config(expected: Checkpoint, actual: Checkpoint) -> None:
    for name in {**expected.config, **actual.config}:
        wanted, found = (repr(side.config.get(name, "absent")) for side in (expected, actual))  # NaN equals NaN
        if wanted != found and not (expected.vocab_is_padded and name.endswith("vocab_size")):
            raise CheckFailedError(f"The output's config has {name} = {found:.80} in place of {wanted:.80}.")


class Literal(NamedTuple):
    """Bytes that our reader passes over may still matter to the framework's."""

    span: Range
    content: bytes


def check_sizes(sizes: Mapping[str, int], folder: Folder) -> None:
    """Call it after comparing tensors: it names none."""
    for name, size in sizes.items():
        if not (file := folder.find(name)) or file.size != size:
            raise CheckFailedError(f"{name} is missing from the output, or has the wrong size.")


def check_literals(literals: Iterable[Literal], folder: Folder) -> None:
    """Likewise."""

    def compare(literal: Literal) -> None:
        file, offset, _ = literal.span
        if folder.storage.read(file, offset, len(literal.content)) != literal.content:
            name = folder.path_of(file)
            raise CheckFailedError(f"{name} is damaged in the output, outside its tensors, near byte {offset}.")

    folder.read_headers(compare, literals)
