"""The sharded checkpoints of training runs. They are only read, and as the Hugging Face model that was trained."""

from collections.abc import Callable

from ...families.common.hugging_face import HUGGING_FACE
from ...model import Checkpoint
from ...storage import Folder
from .. import hf, peft
from ..base import TRANSFORMERS, Reader, SourceOptions, Sureness
from . import dcp, live, rank_files, verl_megatron, zero

OPTIONS = ("base", "adapter_config")


def _reader(
    name: str, is_own: Callable[[Folder], object], read: Callable[[Folder, SourceOptions], Checkpoint], *takes: str
) -> Reader:
    def detect(folder: Folder) -> Sureness:
        """Where someone has merged the shards in place, the result is read."""
        if not is_own(folder):
            return Sureness.NONE
        files = folder.listing.files
        is_whole = any(map(hf.OWN_FILES.fullmatch, files))
        is_adapters_copy = any(map(peft.FSDP_COPY.fullmatch, files)) and peft.READER.detect(folder)
        return Sureness.HINT if is_whole or is_adapters_copy else Sureness.CERTAIN

    return Reader(name, TRANSFORMERS, HUGGING_FACE, detect, read, (*OPTIONS, *takes), written_as="hf")


def _is_fsdp(folder: Folder) -> bool:
    if (keys := dcp.keys_sample(folder)) is None:
        return any(map(rank_files.ACCELERATE.fullmatch, folder.listing.files))
    return not dcp.TORCHTITANS_KEYS.search(keys)


def _read_fsdp(folder: Folder, options: SourceOptions) -> Checkpoint:
    return (rank_files.read_accelerate if dcp.keys_sample(folder) is None else dcp.read)(folder, options)


def _read_zero(folder: Folder, options: SourceOptions) -> Checkpoint:
    tensors, warnings = zero.read(folder, wants_masters=options.wants_masters)
    return live.exported(folder, options, tensors).warn(*warnings)


READERS = (
    _reader("fsdp", _is_fsdp, _read_fsdp, "checkpoint_name"),
    _reader("torchtitan", lambda folder: dcp.TORCHTITANS_KEYS.search(dcp.keys_sample(folder) or b""), dcp.read),
    _reader("verl", lambda folder: any(map(rank_files.VERL.fullmatch, folder.listing.files)), rank_files.read_verl),
    verl_megatron.READER,
    _reader("deepspeed", zero.is_present, _read_zero),
)
