"""What reading has in common for all forms, once the whole tensors are known."""

from dataclasses import replace
from typing import Any

from ...errors import BadInputError, some
from ...model import Checkpoint
from ...model.families import read_architecture
from ...model.naming import canonical
from ...storage import Folder
from ..files import side_files
from ..files.carried import CARRIED
from ..padding import set_padding_apart
from .directory import is_trained, iteration_folder
from .names import EMBEDDING, HEAD, TRAINING_STATE_RULE
from .settings.description import Description


def check_version(saved: dict[str, Any], where: object) -> None:
    version = saved.get("checkpoint_version", 0)
    if not isinstance(version, int | float) or not 2 <= version < 4:
        raise BadInputError(
            f"{where} has checkpoint_version {version!r}. ckptflow knows the QKV order of versions 2 and 3 only."
        )


def complete(
    checkpoint: Checkpoint, folder: Folder, description: Description, trained: bool | None = None
) -> Checkpoint:
    """Give bare tensors their config and side files, set the padding apart, and account for every tensor.

    What does not fit becomes the checkpoint's obstacle, so that it can still be inspected and compared.
    """
    statement, iteration = description.statement, iteration_folder(folder)
    checkpoint = replace(checkpoint, layout=statement.layout, settings=statement.settings)
    if not checkpoint.side_files:
        carried, left = side_files.collect(
            folder / CARRIED if CARRIED in folder.listing.folders else iteration / "tokenizer"
        )
        checkpoint = replace(checkpoint, side_files=carried, dropped=checkpoint.dropped + left)
    try:
        embedding = checkpoint.tensors.get(EMBEDDING)
        if embedding is None or len(embedding.shape) != 2:
            raise BadInputError(f"{folder} has no matrix {EMBEDDING}. Its tensors are {some(checkpoint.tensors)}.")
        trained = is_trained(iteration) if trained is None else trained
        checkpoint = replace(checkpoint, is_trained=trained)
        checkpoint = description.apply(checkpoint, embedding.shape[0], folder, trained)
        architecture = read_architecture(checkpoint.config)
        owners = {EMBEDDING: EMBEDDING, HEAD: EMBEDDING if architecture.tie_word_embeddings else HEAD}
        checkpoint = set_padding_apart(checkpoint, architecture.vocab_size, owners)
        checkpoint = canonical(checkpoint, architecture)
    except BadInputError as error:
        return replace(checkpoint, config=checkpoint.config or description.config or {}, obstacle=str(error))
    if any(item.rule == TRAINING_STATE_RULE for item in checkpoint.dropped):
        checkpoint = checkpoint.warn(
            "The source's optimizer, scheduler and RNG state is dropped. The output holds weights only: "
            "it can start a new training run (--finetune), but cannot resume this one."
        )
    return checkpoint
