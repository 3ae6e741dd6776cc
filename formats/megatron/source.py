"""What reading has in common for all forms, once the whole tensors are known."""

from dataclasses import replace
from typing import Any

from ...errors import BadInputError, some
from ...families.common.hugging_face import by_role
from ...families.common.registry import model_of
from ...model import EMBEDDING, HEAD, Checkpoint
from ...storage import Folder
from ..files import side_files
from ..files.carried import CARRIED
from ..padding import set_padding_apart
from .directory import is_trained, iteration_folder
from .names import TRAINING_STATE_RULE
from .settings.description import Description

WEIGHTS_ONLY = (
    "The source's optimizer, scheduler and RNG state is dropped. The output holds weights only: it can start a new "
    "training run (--finetune), but cannot resume this one. --optimizer moves a run of Megatron-LM's whole."
)


def check_version(saved: dict[str, Any], where: object) -> None:
    version = saved.get("checkpoint_version", 0)
    if not isinstance(version, int | float) or not 2 <= version < 4:
        raise BadInputError(
            f"{where} has checkpoint_version {version!r}. ckptflow knows the QKV order of versions 2 and 3 only."
        )


def complete(
    checkpoint: Checkpoint, folder: Folder, description: Description, trained: bool | None = None
) -> Checkpoint[Any]:
    """Give bare tensors their config and side files, set the padding apart, and account for every tensor.

    What does not fit becomes the checkpoint's obstacle, so that it can still be inspected and compared.
    """
    statement, iteration = description.statement, iteration_folder(folder)
    checkpoint = replace(checkpoint, layout=statement.layout, settings=statement.settings)
    checkpoint = with_side_files(checkpoint, folder)
    try:
        table, head = (checkpoint.naming.name_of(role, description.model) for role in (EMBEDDING, HEAD))
        if (embedding := checkpoint.tensors.get(table)) is None or len(embedding.shape) != 2:
            raise BadInputError(f"{folder} has no matrix {table}. Its tensors are {some(checkpoint.tensors)}.")
        checkpoint = replace(checkpoint, is_trained=is_trained(iteration) if trained is None else trained)
        checkpoint = description.apply(checkpoint, embedding, folder)
        facts = model_of(checkpoint.config).facts
        owners = {table: table, head: table if facts.tie_word_embeddings else head}
        roles = by_role(checkpoint := set_padding_apart(checkpoint, facts.vocab_size, owners))
    except BadInputError as error:
        return replace(checkpoint, config=checkpoint.config or description.config or {}, obstacle=str(error))
    return with_training_notice(roles)


def with_side_files(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    if checkpoint.side_files:
        return checkpoint
    home = folder / CARRIED if CARRIED in folder.listing.folders else iteration_folder(folder) / "tokenizer"
    carried, left = side_files.collect(home)
    return replace(checkpoint, side_files=carried, dropped=checkpoint.dropped + left)


def with_training_notice(checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    if any(item.rule == TRAINING_STATE_RULE for item in checkpoint.dropped):
        return checkpoint.warn(WEIGHTS_ONLY)
    return checkpoint
