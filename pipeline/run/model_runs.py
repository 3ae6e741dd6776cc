"""The levels that run models, `logits` and `native`. Importing this imports torch and transformers."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...checks import Evidence
from ...checks.bytes import structure
from ...checks.bytes.comparison import Comparer
from ...checks.logits import check as logits
from ...checks.logits import devices
from ...checks.logits.forward import RunError, Setting, needs_remote_code
from ...checks.logits.torch_arithmetic import by_torch
from ...checks.native import check as native
from ...checks.native.megatron_loads import megatron_load
from ...checks.native.runner import TRANSFORMERS, Runner
from ...errors import BadInputError, CheckFailedError, human_size
from ...families.common.hugging_face import by_name
from ...families.common.registry import known_model
from ...formats import WRITERS, Reader, Writer, base, portable
from ...model import Checkpoint
from ...storage import Folder, Range
from ...storage.files import S3_SCHEME
from ...storage.local.disk import disk_errors
from ...transforms.select.layers import parse_selection, stated_layer_count
from ..job import Job
from ..plan import arithmetic
from ..plan.planning import Blueprint
from ..plan.transforms import Draft, cast, transformed
from ..scratch import scratch_folder
from .layer_shelf import LayerShelf
from .workload import Workload

COPIED_AT_ONCE = 16 << 20


def admit(job: Job, blueprint: Blueprint, *, here: bool) -> None:
    draft, is_native = blueprint.draft, job.recipe.validate == "native"
    if is_native and draft.target.framework not in (base.TRANSFORMERS, base.MEGATRON_CORE):
        raise BadInputError(
            f"--validate native cannot run the framework that owns the format {draft.target.name}. "
            "Use --validate logits."
        )
    with _refusing(job), _setting(job) as setting:
        source = _source_as_cut(job, draft)
        _for_transformers(draft.converted)
        if not _is_hugging_face(draft.target) and (known := known_model(source.config)) and known.facts.normalized_head:
            raise RunError("Its head is normalised on the way out, so the output's weights are not the source's.")
        load = _megatron_load(blueprint) if is_native and not _is_hugging_face(draft.target) else None
        if not here and source.config.get("auto_map"):
            return  # only the machine that runs the model knows whether its code is trusted
        _require_trust(job, source)
        if here:
            setting = logits.on_best_device(source, setting, may_leave_gpu=not job.is_helper)
        model = logits.rehearse(source, setting)
        if here and is_native:
            load = load or native.Load(TRANSFORMERS, native.hugging_face_request(model), _parameters(blueprint))
            _runner(job, load, setting).choose_device(load.request, load.parameters, load.ranks)
            staging = job.recipe.staging or job.recipe.destination
            if staging.startswith(S3_SCHEME) or (job.recipe.stream and "://" in staging):
                _require_room(blueprint, setting.scratch)


def run(job: Job, work: Workload) -> Evidence:
    draft = work.blueprint.draft
    with _refusing(job), _setting(job) as setting:
        source = _source_as_cut(job, draft)
        _require_trust(job, source)
        setting = logits.on_best_device(source, setting, may_leave_gpu=not job.is_helper)
        rounded = {name: tensor.dtype for name, tensor in cast(job, draft, source).tensors.items()}
        rounded = {name: dtype for name, dtype in rounded.items() if dtype != source.tensors[name].dtype}
        kept = _kept_layers(job, draft)
        is_comparable = kept and not (job.recipe.experts or job.recipe.set) and job.recipe.fill == "real"
        cut = logits.KeptLayers(cast(job, draft, _whole_source(job, draft)), kept) if kept and is_comparable else None
        passes = 2 + bool(rounded) + bool(cut) + bool(draft.quantiser) + 2 * ("vision_config" in source.config)
        folder = work.output_folder(job.storage)
        stored = _for_transformers(
            structure.read_back(folder, draft.target, draft.expected, decodes=bool(draft.quantiser))
        )
        output, decoded = (_for_transformers(draft.unquantised), stored) if draft.unquantised else (stored, None)
        comparer = Comparer(job.storage.read_into, job.memory, partial(job.advance, "logits"), job.storage.fetch)
        shelf = LayerShelf(job, work, [source, *([cut.whole] if cut else [])], devices.title_of(setting.device))

        def compare() -> tuple[logits.Reference, Evidence]:
            job.progress.begin("logits", passes * sum(tensor.nbytes for tensor in source.tensors.values()))
            reference = logits.Reference(source, rounded, comparer, setting)
            return reference, logits.check(reference, output, cut, decoded, shelf)

        try:
            reference, evidence = compare()
        except (CheckFailedError, RunError):
            if not shelf.was_read:
                raise
            shelf.is_readable = False  # another processor may have rounded otherwise, so only a whole run refuses
            reference, evidence = compare()
        evidence.not_checked += _limits(job, draft, is_cut_unchecked=bool(kept and not cut))
        job.progress.finish("logits")  # rows of the embedding, and experts, that no token chose were not read
        if job.recipe.validate == "native":
            _check_output_natively(job, work.blueprint, folder, reference, evidence)
            if not _is_hugging_face(draft.source.format) and job.recipe.fill == "real":
                _check_source_natively(job, draft, reference, evidence)
    return evidence


def _check_output_natively(
    job: Job, blueprint: Blueprint, folder: Folder, reference: logits.Reference, evidence: Evidence
) -> None:
    if _is_hugging_face(blueprint.draft.target):
        load = native.Load(TRANSFORMERS, native.hugging_face_request(reference.model), _parameters(blueprint))
    else:
        load = _megatron_load(blueprint)
        evidence.not_checked += load.limits
    job.progress.say(f"Loading the output in {load.framework.title}.")
    path = folder.location if folder.is_local else _local_copy(job, blueprint, folder, reference.setting.scratch)
    check, errors = native.check_output(reference, load, path, _runner(job, load, reference.setting))
    evidence.checks.append(check)
    for layer in evidence.layers:
        layer.native = errors.get(layer.name)


def _check_source_natively(job: Job, draft: Draft, reference: logits.Reference, evidence: Evidence) -> None:
    source = draft.source
    try:
        if source.format.framework != base.MEGATRON_CORE:
            raise RunError("The framework that owns it is not run.")
        if not job.trust.remote_code:
            raise RunError("Megatron-Core would run the source's pickles, which takes --trust-remote-code.")
        if draft.adapter or job.recipe.set:
            raise RunError(f"Megatron-Core would run it without {'the adapter' if draft.adapter else '--set'}.")
        if job.recipe.experts or not source.folder.is_local:
            raise RunError("Megatron-Core is given only a local source, with all its experts.")
        load = megatron_load(source.checkpoint, source.checkpoint.layout, source.format, is_ours=False)
        runner, kept = _runner(job, load, reference.setting), _kept_layers(job, draft)
        evidence.checks.append(native.check_source(reference, load, source.folder.location, runner, kept))
    except BadInputError as error:
        evidence.not_checked.append(f"{_through_our_mapping('source', source.format)} {error}")


def _limits(job: Job, draft: Draft, *, is_cut_unchecked: bool) -> list[str]:
    limits = []
    if job.recipe.validate == "logits":
        sides = {"output": draft.target.reader} | ({"source": draft.source.format} if job.recipe.fill == "real" else {})
        limits += [_through_our_mapping(side, kind) for side, kind in sides.items() if not _is_hugging_face(kind)]
        if _is_hugging_face(draft.target):
            limits.append("transformers was handed the output's tensors by ckptflow's reader, and opened no file.")
    if draft.adapter:
        limits.append("torch merged the adapter again, but peft was not run: the places and scales are ckptflow's.")
    if job.recipe.fill != "real":
        blind = " Constant weights cannot show a wrong order of rows." if job.recipe.fill == "constant" else ""
        limits.append(f"The output was compared with the weights of --fill, and not with the source's.{blind}")
    elif is_cut_unchecked or job.recipe.experts:
        limits.append("The source was cut by the same code as the output, so the cut itself is not confirmed.")
    return limits


def _through_our_mapping(side: str, kind: Reader | Writer) -> str:
    return f"The {side} was read through ckptflow's own mapping, so this does not confirm its {kind.name} layout."


@contextmanager
def _refusing(job: Job) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise BadInputError(
            f"--validate {job.recipe.validate} cannot run for this model. {error} Use --validate bytes."
        ) from None


@contextmanager
def _setting(job: Job) -> Iterator[Setting]:
    cache_dir = job.storage.cache_dir
    with disk_errors("use", cache_dir), scratch_folder(cache_dir, create=not job.recipe.dry_run) as scratch:
        yield Setting(job.storage, scratch, job.trust.remote_code)


def _require_trust(job: Job, source: Checkpoint) -> None:
    if needs_remote_code(source.config) and not job.trust.remote_code:
        raise BadInputError(
            f"--validate {job.recipe.validate} would run this model's own Python files (see auto_map in its config). "
            "If you trust them, give --trust-remote-code on the machine that validates. Else use --validate bytes."
        )


def _is_hugging_face(kind: Reader | Writer) -> bool:
    """A training run is of that framework too, but not in its files."""
    return kind.framework == base.TRANSFORMERS and (isinstance(kind, Writer) or kind.name in WRITERS)


def _for_transformers(checkpoint: Checkpoint) -> Checkpoint:
    try:
        return by_name(portable(checkpoint))
    except BadInputError as error:
        raise RunError(f"It has no equivalent in transformers. {error}") from None


def _source_as_cut(job: Job, draft: Draft) -> Checkpoint:
    """Cut and filled as the job asks, but neither cast nor converted."""
    if draft.adapter:
        return _cut(job, draft, _whole_source(job, draft))
    return _dequantised(job, draft, _for_transformers(_cut(job, draft, draft.source.checkpoint)))


def _cut(job: Job, draft: Draft, checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    return transformed(job, replace(draft, expected=checkpoint), "truncate").expected


def _whole_source(job: Job, draft: Draft) -> Checkpoint:
    """torch, and not our own arithmetic, dequantises it and merges the adapter."""
    if draft.adapter:
        return arithmetic.merged(job, draft.source, draft.target, draft.adapter, by_torch)
    return _dequantised(job, draft, _for_transformers(draft.source.checkpoint))


def _dequantised(job: Job, draft: Draft, checkpoint: Checkpoint) -> Checkpoint:
    return (
        arithmetic.dequantised(job, draft.target, checkpoint, by_torch)
        if job.recipe.dtype or draft.quantiser
        else checkpoint
    )


def _kept_layers(job: Job, draft: Draft) -> list[int] | None:
    """None if every layer is kept."""
    if job.recipe.layers is None:
        return None
    kept = [layer for run in parse_selection(job.recipe.layers) for layer in run]
    return None if len(kept) == stated_layer_count(draft.source.checkpoint.config) else kept


def _parameters(blueprint: Blueprint) -> int:
    return sum(tensor.count for tensor in blueprint.draft.converted.tensors.values())


def _megatron_load(blueprint: Blueprint) -> native.Load:
    return megatron_load(blueprint.draft.converted, blueprint.layout, blueprint.draft.target.reader, is_ours=True)


def _runner(job: Job, load: native.Load, setting: Setting) -> Runner:
    python = job.trust.native_python or sys.executable
    return Runner(load.framework, python, setting.scratch, partial(job.advance, "logits", 0))


def _require_room(blueprint: Blueprint, scratch: Path) -> None:
    needed, free = sum(file.size for file in blueprint.plan.files.values()), shutil.disk_usage(scratch).free
    if needed > free:
        raise BadInputError(
            f"--validate native needs a local copy of the output, of {human_size(needed)}, and {human_size(free)} "
            f"is free at {scratch.parent}. Choose another --cache-dir, or use --validate logits."
        )


def _local_copy(job: Job, blueprint: Blueprint, folder: Folder, scratch: Path) -> str:
    _require_room(blueprint, scratch)
    for name in blueprint.plan.files:
        file, path = folder.require(name, "the job wrote it"), scratch / "output" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        job.storage.fetch([Range(file, 0, file.size)])
        with path.open("wb") as stream:
            for offset in range(0, file.size, COPIED_AT_ONCE):
                stream.write(job.storage.read(file, offset, min(COPIED_AT_ONCE, file.size - offset)))
                job.advance("logits", 0)
    return str(scratch / "output")
