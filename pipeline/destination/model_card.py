"""The model card of an output on the Hub: what it was made from and how, under the source's licence."""

import re
from dataclasses import replace
from typing import Any

import yaml

from ...containers import json_text, limits
from ...errors import BadInputError
from ...formats.base import Files
from ...formats.files.side_files import CONFIG
from ...storage import File
from ...storage.files import HUB_SCHEME
from ...tensors import whole_file
from ...transforms.precision import main_dtype
from ...transforms.select.layers import stated_layer_count
from ..job import Job
from ..plan.planning import Blueprint
from ..plan.units import make_plan
from .privacy import PATH, Privacy, hashed

CARD = "README.md"
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
LICENCE_FILE = re.compile(r".*(licen[sc]e|notice|copying|use_policy)[^/]*", re.IGNORECASE)
# Evaluation results are left out, since a cut or cast model has not earned them.
CARRIED_FIELDS = ("license", "license_name", "license_link", "language", "datasets")
PLACE_FIELDS = ("base_model", "datasets")  # trainers write their own paths there, and into the text
LONGEST_CARD = 1 << 20


class _CardLoader(yaml.SafeLoader):
    """The fields that are carried hold names. YAML 1.1 would take `no`, for Norwegian, as false, and `1.10` as 1.1."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return self.DEFAULT_SCALAR_TAG if tag.endswith((":bool", ":int", ":float", ":timestamp")) else tag


def with_model_card(job: Job, blueprint: Blueprint, repository: str, privacy: Privacy) -> tuple[Blueprint, bytes]:
    """The blueprint with the card and the licence files at its top level, and the card itself."""
    draft, output = blueprint.draft, blueprint.plan.output
    side_files = draft.converted.side_files
    card = _render(job, blueprint, repository, side_files.get(CARD), privacy)
    planned = {name for name, _ in output.files()}
    licences = [name for name in side_files if "/" not in name and LICENCE_FILE.fullmatch(name)]
    added: list[Files] = [{name: [whole_file(side_files[name])]} for name in licences if name not in planned]
    groups = [rest for group in output.groups if (rest := {name: group[name] for name in group if name != CARD})]
    if CONFIG in planned:  # the side files are at the top level, so the card will read back as one of them
        expected = replace(draft.expected, side_files=draft.expected.side_files | {CARD: job.storage.hold(CARD, card)})
        draft = replace(draft, expected=expected)
    plan = make_plan(replace(output, groups=[*groups, *added, {CARD: [card]}]), job.unit_size)
    return replace(blueprint, draft=draft, plan=plan), card


def _render(job: Job, blueprint: Blueprint, repository: str, original: File | None, privacy: Privacy) -> bytes:
    content = job.storage.read(original, 0, min(original.size, LONGEST_CARD)) if original else b""
    fields, text = _split(json_text.decode(content))
    paths = [value for name in PLACE_FIELDS for value in _listed(fields.get(name)) if PATH.fullmatch(str(value))]
    header = {name: fields[name] for name in CARRIED_FIELDS if name in fields}
    if any(value in paths for value in _listed(header.get("datasets"))):
        header["datasets"] = [value for value in _listed(header["datasets"]) if value not in paths]
    folder = blueprint.draft.source.folder
    if not privacy.is_private(folder.location):
        base = folder.location.removeprefix(HUB_SCHEME).partition("@")[0]
        header |= {"base_model": base} if base != repository else {}
        origin = f"`{base}` at commit `{folder.revision}`"
    else:
        origin = f"the private checkpoint `{hashed(folder.location)}`"
    header |= {"library_name": "transformers"} if blueprint.draft.target.for_transformers else {}
    front_matter = yaml.safe_dump(header | {"tags": ["ckptflow"]}, allow_unicode=True, sort_keys=False)
    lines = [
        f"---\n{front_matter}---\n",
        f"# {repository.partition('/')[2]}\n",
        f"ckptflow made this checkpoint from {origin}, whose licence applies to it.\n",
        *(f"- {fact}" for fact in _facts(job, blueprint, privacy)),
        "\n`ckptflow.json` has the whole recipe, the hashes of the files, and what was checked.",
    ]
    if text.strip():
        text = privacy.hider(paths)(text)
        lines += ["\n## The source's model card\n", "What follows describes the source.\n", text.strip()]
    return ("\n".join(lines) + "\n").encode()


def _facts(job: Job, blueprint: Blueprint, privacy: Privacy) -> list[str]:
    """Only what the files depend on, so that another --memory or --validate gives the same card."""
    draft, layout, recipe = blueprint.draft, blueprint.layout, job.recipe
    facts = [f"Format: `{draft.target.name}`, from `{draft.source.format.name}`"]
    if draft.target.has_ranks:
        etp = f", ETP {layout.etp}" if layout.etp not in (None, layout.tp) else ""
        facts.append(f"Parallel layout: TP {layout.tp}, PP {layout.pp}, EP {layout.ep}{etp}")
    before, after = (main_dtype(side.tensors.values()) for side in (draft.source.checkpoint, draft.converted))
    how = "cast" if before.is_plain_float else "dequantised"
    facts.append(f"Dtype: {after}" + (f", {how} from {before}" if before != after else ""))
    if draft.quantiser:
        facts.append(f"**Quantised** from that with `--quantize {draft.quantiser.name}`")
    if adapter := draft.adapter:
        name = _named(adapter.location, adapter.revision, privacy)
        facts.append(f"**Merged with** the LoRA adapter {name}, whose licence applies too")
    if recipe.layers is not None:
        count = stated_layer_count(draft.source.checkpoint.config)
        facts.append(f"**Cut down** with `--layers {recipe.layers}`" + (f", from {count} layers" if count else ""))
    if recipe.experts is not None:
        facts.append(f"**Cut down** with `--experts {recipe.experts}`")
    if recipe.set:
        facts.append(
            f"**The config was changed** with `--set`: {', '.join(own.partition('=')[0] for own in recipe.set)}"
        )
    if recipe.fill != "real":
        facts.append(f"**The weights are test values** (`--fill {recipe.fill}`), and not the source's")
    return facts


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _named(location: str, revision: str | None, privacy: Privacy) -> str:
    if privacy.is_private(location):
        return f"`{hashed(location)}`"
    return f"`{location.removeprefix(HUB_SCHEME).replace(f'@{revision}', '')}` at commit `{revision}`"


def _split(card: str) -> tuple[dict[str, Any], str]:
    """Front matter that cannot be read stays in the text, so that a licence in it is not lost."""
    if not (match := FRONT_MATTER.match(card)):
        return {}, card
    try:
        limits.require_bounded([yaml.compose(match[1], yaml.SafeLoader)], len(match[1]), CARD)
        fields = yaml.load(match[1], _CardLoader)
    except (BadInputError, yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}, card
    return (fields, card[match.end() :]) if isinstance(fields, dict) else ({}, card)
