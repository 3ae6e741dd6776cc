"""Reads two checkpoints for `diff`. Each speaks for itself as far as it can: a shared config would hide differences."""

from dataclasses import dataclass, replace

from ... import formats
from ...errors import BadInputError
from ...formats import SourceOptions
from ...formats.files.carried import CARRIED
from ...formats.files.side_files import CONFIG
from ...model import Checkpoint, Config
from ...storage import Folder
from ..plan.arithmetic import as_trained
from ..plan.source import Source, with_base


@dataclass(frozen=True)
class Reading:
    """`contradiction` is a fault of the checkpoint's own description. `note` says what it had to be told."""

    checkpoint: Checkpoint
    contradiction: str | None = None
    note: str | None = None


def read_both(folders: list[Folder], options: SourceOptions) -> list[Reading]:
    if option := formats.unheeded(options, map(formats.detect, folders), folders):
        raise BadInputError(f"{option[0]} applies to neither checkpoint.")
    alone = [_read(folder, _undescribed(options)) for folder in folders]
    configs = [read.config if isinstance(read, Checkpoint) else {} for read in alone]
    return [_settle(*own, options) for own in zip(folders, alone, configs[::-1], strict=True)]


def _undescribed(options: SourceOptions) -> SourceOptions:
    own = {
        name: value for name, value in options.own.items() if name not in formats.AS_CONFIG or name == "adapter_config"
    }
    return replace(options, config=None, model_type=None, own=own)


def _settle(folder: Folder, alone: Checkpoint | BadInputError, borrowed: Config, options: SourceOptions) -> Reading:
    if isinstance(alone, Checkpoint) and alone.config:
        return Reading(_refined(folder, alone, borrowed, options))
    trouble = alone.obstacle if isinstance(alone, Checkpoint) else str(alone)

    # Megatron goes by its own settings, even where the config that is carried beside them says otherwise.
    uncarried = Folder(folder.storage, folder.location, folder.revision)
    if (uncarried / CARRIED).listing.files.pop(CONFIG, None) and (own := _described(uncarried, SourceOptions())):
        return Reading(_refined(uncarried, own, borrowed, options), contradiction=trouble)

    is_given = options.config or options.own.keys() & formats.AS_CONFIG & {*formats.detect(folder).takes}
    config = options.config if is_given else borrowed or None
    if helped := _described(folder, replace(options, config=config)):
        source = "--config" if is_given else "the other's config" if borrowed else "--model-type"
        return Reading(helped, note=f"does not settle its own config, and was read with {source}.")
    if isinstance(alone, BadInputError):
        raise alone
    if not config:
        return Reading(alone, note="does not settle its own config, so its tensors are compared as they are stored.")
    refused = _read(folder, replace(options, config=config))
    return Reading(alone, contradiction=refused.obstacle if isinstance(refused, Checkpoint) else str(refused))


def _refined(folder: Folder, own: Checkpoint, borrowed: Config, options: SourceOptions) -> Checkpoint:
    """Megatron's settings name no family, and often no vocabulary size."""
    if not own.config_is_derived:
        return own
    attempts = [options] if options.config and own.vocab_is_padded else []
    family = options.model_type or (options.config or borrowed).get("model_type")
    attempts.append(replace(options, config=None, model_type=family))
    read = (_described(folder, attempt) for attempt in attempts)
    return next((replace(found, config_is_derived=True) for found in read if found and not found.obstacle), own)


def _described(folder: Folder, options: SourceOptions) -> Checkpoint | None:
    read = _read(folder, options)
    return read if isinstance(read, Checkpoint) and read.config else None


def _read(folder: Folder, options: SourceOptions) -> Checkpoint | BadInputError:
    try:
        found = formats.detect(folder)
        return as_trained(with_base(Source(folder, found, formats.read(found, folder, options)), options))
    except BadInputError as error:
        return error
