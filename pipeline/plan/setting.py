"""--set within a job: what the tokenizer and the target format must say to another config."""

from dataclasses import replace

from ...errors import BadInputError, some
from ...families.common.hugging_face import HUGGING_FACE, by_name
from ...formats import Writer
from ...formats.files.side_files import Reason
from ...formats.tokenizers import hf_tokenizer, tokenizer_swap
from ...formats.tokenizers.stop_tokens import END
from ...model import Checkpoint, Dropped
from ...transforms.setting import assignments, sizes, weights
from ...transforms.setting.applying import with_fields
from ...transforms.setting.fields import Change, Kind
from ..job import Job


def sets_stop_tokens(job: Job) -> bool:
    return any(name.rpartition(".")[2] == END for name in assignments.parsed(job.recipe.set))


def with_set_fields(job: Job, target: Writer, checkpoint: Checkpoint) -> Checkpoint:
    if job.recipe.optimizer:
        raise BadInputError("--optimizer does not go with --set: the run resumes with its own flags, so change those.")
    if checkpoint.naming is not HUGGING_FACE and not checkpoint.naming.rules:
        raise BadInputError(
            f"--set is for a Hugging Face config, and from {target.name} to {target.name} the model keeps its own. "
            "Convert it with --to hf and --set, and that output back."
        )
    values, size = assignments.parsed(job.recipe.set), weights.vocab_size(checkpoint.config)
    after, changes = with_fields(by_name(checkpoint), values, job.storage, is_blank=job.recipe.fill != "real")
    if (new_size := weights.vocab_size(after.config)) and size and new_size < size:
        after = _with_fitting_tokenizer(job, after, new_size)
    if stops := next((values[change.name] for change in changes if change.key == END), None):
        end = hf_tokenizer.special_id(job.storage, after.side_files, "eos_token")
        if end not in (None, *sizes.token_ids({END: stops})[END]):
            if target.is_final:
                raise BadInputError(
                    f"--set {END}: {target.name} always stops at {end}, the tokenizer's end. List it too."
                )
            after = after.warn(f"Generation does not stop at {end}, the tokenizer's end token, which {END} now lacks.")
    settings = after.settings
    if any(change.key == "max_position_embeddings" for change in changes):  # a run's length must not exceed it
        settings = {name: value for name, value in settings.items() if name != "seq_length"}
    is_derived = after.config_is_derived and (after.vocab_is_padded or not changes)
    return _carried(replace(after, settings=settings, config_is_derived=is_derived), changes, target)


def _with_fitting_tokenizer(job: Job, checkpoint: Checkpoint, size: int) -> Checkpoint:
    files = checkpoint.side_files
    own, count = [*filter(tokenizer_swap.belongs, files)], tokenizer_swap.token_count(job.storage, files)
    if not own or (count and count <= size):
        return checkpoint
    if job.recipe.tokenizer and count:
        raise BadInputError(f"--set vocab_size={size}: --tokenizer has {count} tokens.")
    if job.recipe.tokenizer:
        return checkpoint
    return replace(
        checkpoint,
        side_files={name: file for name, file in files.items() if name not in own},
        dropped=(*checkpoint.dropped, *(Dropped(name, Reason.LARGE_TOKENIZER) for name in own)),
    ).warn(f"The tokenizer is left out, since its ids go beyond {size}. Keep vocab_size, or give one with --tokenizer.")


def _carried(checkpoint: Checkpoint, changes: list[Change], target: Writer) -> Checkpoint:
    """A writer takes what the family declares into its own settings, or refuses it. The rest needs a config file."""
    rest = [own.name for own in changes if own.kind is not Kind.DECLARED and not (target.is_final and own.key == END)]
    if not rest or target.for_transformers:
        return checkpoint
    if target.is_final:
        raise BadInputError(f"--set {some(rest)}: {target.name} has no place for that. Leave it out.")
    if checkpoint.vocab_is_padded:
        raise BadInputError(
            f"--set {some(rest)}: {target.name} keeps that in a config.json, and the source has none. "
            "Give it with --config."
        )
    return checkpoint.warn(
        f"--set {some(rest)} is kept in the output's Hugging Face files, for the way back. "
        f"{target.framework} may not follow it."
    )
