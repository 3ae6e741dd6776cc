"""The structure check: the output reads back as the model that was meant, around the weights and apart from them."""

from ..containers import size_of, total_size
from ..errors import BadInputError, CheckFailedError, some
from ..formats import Format, Output, SourceOptions
from ..models import Checkpoint, rename
from ..storage import Folder
from .report import Check


def read_back(folder: Folder, target: Format, expected: Checkpoint) -> Checkpoint:
    """The output as the format's reader sees it, under the source's names."""
    try:
        actual = target.read(folder, SourceOptions())
        if actual.obstacle:
            raise BadInputError(actual.obstacle)
        return rename(actual, expected.naming)
    except BadInputError as error:
        raise CheckFailedError(f"The output does not read back as {target.name}. {error}") from None


def check(expected: Checkpoint, actual: Checkpoint, output: Output, folder: Folder) -> Check:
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
        if (other.dtype, other.shape) != (tensor.dtype, tensor.shape):
            raise CheckFailedError(
                f"{name} is {other.dtype} {[*other.shape]} in the output, and not {tensor.dtype} {[*tensor.shape]}."
            )
    for name in expected.side_files:
        if actual.side_files[name].size != expected.side_files[name].size:
            raise CheckFailedError(f"{name} has another size in the output than in the source.")
    if not expected.vocab_is_padded:
        _check_config(expected, actual)
    _check_headers(output, folder)
    detail = f"the output reads back with its config and {len(actual.tensors)} tensors of the right dtype and shape"
    return Check(name="structure", detail=detail)


def _check_config(expected: Checkpoint, actual: Checkpoint) -> None:
    for name in {**expected.config, **actual.config}:
        wanted, found = (repr(side.config.get(name, "absent")) for side in (expected, actual))  # NaN equals NaN
        if wanted != found:
            raise CheckFailedError(f"The output's config has {name} = {found:.80} in place of {wanted:.80}.")


def _check_headers(output: Output, folder: Folder) -> None:
    """Bytes that our reader passes over may still matter to the framework's."""
    for name, segments in output.files():
        file, offset = folder.find(name), 0
        if not file or file.size != total_size(segments):
            raise CheckFailedError(f"{name} is missing from the output, or has the wrong size.")
        for segment in segments:
            if isinstance(segment, bytes) and folder.storage.read(file, offset, len(segment)) != segment:
                raise CheckFailedError(f"{name} is damaged in the output, outside its tensors, near byte {offset}.")
            offset += size_of(segment)
