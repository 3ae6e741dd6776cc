"""The files that a config refers to: finding them, and naming them as members of an archive."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import xxhash

from ....containers import limits
from ....errors import BadInputError
from ....model import Checkpoint, Dropped
from ....storage import File, Storage
from ...files import belonging, side_files
from ...files.side_files import Reason
from ..model import CARRIED, NemoModel, Section, nemo_of
from .tokens import REFERENCE

FILE_FIELDS = ("model", "vocab_file", "merge_file", "tokenizer_model")
PACKED = re.compile(r"[0-9a-f]{32}_.+")  # as NeMo names the files that a config refers to
Members = dict[str, File]


class ArtifactField(NamedTuple):
    section: str  # empty for the top of the config
    field: str
    value: str

    @property
    def label(self) -> str:
        return f"{self.section}.{self.field}".lstrip(".")

    @property
    def base_name(self) -> str:
        return posixpath.basename(self.value.removeprefix(REFERENCE).replace("\\", "/"))


def sections(model: NemoModel) -> tuple[str, ...]:
    """NeMo counts the first one's tokens."""
    return ("encoder_tokenizer", "decoder_tokenizer") if model.kind == "nmt" else ("tokenizer",)


def references(model: NemoModel) -> Iterator[ArtifactField]:
    for name in sections(model):
        section = Section(model.top.get(name, {}), f"{name}.")
        yield from (ArtifactField(name, field, value) for field in FILE_FIELDS if (value := section.get(field, "")))
    if model.kind == "retro" and (value := model.top.get("shape_file", "")):
        yield ArtifactField("", "shape_file", value)


def member(storage: Storage, name: str, content: bytes) -> Members:
    """Named as NeMo names an artifact, but after its content, so that a second run writes the same archive."""
    name = f"{xxhash.xxh3_128_hexdigest(content)}_{name}"
    return {name: storage.hold(name, content)}


def gather(
    storage: Storage, model: NemoModel, members: Members, find: Callable[[ArtifactField], File | None]
) -> tuple[NemoModel, Members, list[ArtifactField]]:
    """The config with every file that was found referred to as a member, the members, and what was not found."""
    fields, members, lost = model.fields, dict(members), []
    for reference in references(model):
        name = next(
            (name for name in (reference.value.removeprefix(REFERENCE), reference.base_name) if name in members), ""
        )
        if not name and (file := find(reference)):
            members |= (added := member(storage, reference.base_name, limits.INDEX.read(storage, file.whole)))
            (name,) = added
        if not name:
            lost.append(reference)
            continue
        changed = {reference.field: REFERENCE + name}
        fields = fields | ({reference.section: fields[reference.section] | changed} if reference.section else changed)
    return replace(model, fields=fields), members, [item for item in lost if _is_opened(model, item)]


def with_other_members(exported: Checkpoint, archive: Checkpoint) -> Checkpoint:
    """On the way to another format, the members that a job has chosen arrive, or are listed."""
    members = archive.side_files
    gone = tuple(
        item.name.removeprefix(CARRIED) for item in archive.dropped if item.rule in (Reason.EXCLUDED, Reason.WEIGHTS)
    )
    folders = tuple(name for name in gone if name.endswith("/"))
    files = {
        name: file for name, file in exported.side_files.items() if name not in gone and not name.startswith(folders)
    }
    left, tokenizer = [], _referred_to(archive)
    for path, file in members.items():
        name = path.removeprefix(CARRIED)
        if name in files or path in tokenizer:
            continue
        is_part = side_files.holds_weights(name) and not side_files.TRAINING_STATE.fullmatch(posixpath.basename(name))
        if path != name or is_part or belonging.is_document(name):
            files[name] = file
        else:
            left.append(Dropped(path, "member of the archive that only NeMo reads"))
    return replace(exported, side_files=files, dropped=(*exported.dropped, *left))


def require_kept(chosen: Checkpoint, archive: Checkpoint) -> None:
    if lost := sorted(_referred_to(archive) & archive.side_files.keys() - chosen.side_files.keys()):
        raise BadInputError(f"--exclude matches {lost[0]}, which NeMo's config refers to. Narrow the pattern.")


def _referred_to(archive: Checkpoint) -> set[str]:
    return {reference.value.removeprefix(REFERENCE) for reference in references(nemo_of(archive))}


def _is_opened(model: NemoModel, reference: ArtifactField) -> bool:
    """Configs often keep a stale path in a field that their kind of tokenizer does not use."""
    library = model.top.get(reference.section, {}).get("library") if reference.section else None
    unused = {"sentencepiece": ("vocab_file", "merge_file"), "megatron": ("model",), "huggingface": ("model",)}
    return reference.field not in ("tokenizer_model", *unused.get(str(library), ()))
