"""The logits check: transformers computes the same from the output as from the source, layer by layer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import transformers

from ...errors import CheckFailedError, UnusableGpuError, some
from ...model import Checkpoint
from ...tensors import DType
from ..bytes.comparison import Comparer
from ..report import Check, Evidence, LayerError
from . import devices, image
from .forward import RunError, Runnable, Setting
from .trace import LOGITS, Trace, title_of
from .weights import Weights

# Both sides do the same arithmetic on the same values, so this leaves room only for sums in another order.
TOLERANCE = 1e-5


@dataclass(frozen=True)
class KeptLayers:
    """The source before it was cut, and the layers that the job was asked to keep."""

    whole: Checkpoint
    kept: Sequence[int]


class Reference:
    """What the source computes. `rounded` gives the dtype of each tensor that the job casts."""

    def __init__(self, source: Checkpoint, rounded: dict[str, DType], comparer: Comparer, setting: Setting) -> None:
        self.source, self.rounded, self.comparer, self.setting = source, rounded, comparer, setting
        self.model = Runnable(source, Weights(comparer, rounded), setting)
        self.tokens = self.model.tokens()

    @cached_property
    def trace(self) -> Trace:
        """After the cast."""
        trace = self.model.run(self.tokens)
        if name := trace.first_with_nan():
            raise RunError(f"The source itself computes NaN from {title_of(name)} on, which leaves nothing to compare.")
        return trace

    @cached_property
    def uncast_trace(self) -> Trace:
        return self._run(Weights(self.comparer)) if self.rounded else self.trace

    @cached_property
    def jittered_trace(self) -> Trace:
        """Shows how much this model magnifies the rounding of float32."""
        return self._run(Weights(self.comparer, self.rounded, jitter=True))

    def _run(self, weights: Weights) -> Trace:
        return Runnable(self.source, weights, self.setting).run(self.tokens)


def rehearse(source: Checkpoint, setting: Setting) -> Runnable:
    """Raise unless transformers can run the model. It does so on zeros, so that no weight is read."""
    if source.config.get("quantization_config") or any(tensor.dtype.is_fp8 for tensor in source.tensors.values()):
        raise RunError("It is quantised (see quantization_config), and only plain floats can be run. Give --dtype.")
    model = Runnable(source, Weights(None), setting)
    if model.missing:
        raise RunError(f"transformers finds {some(model.missing)} missing or misshapen, and would make them up.")
    model.run(model.tokens())
    return model


def on_best_device(source: Checkpoint, setting: Setting, *, may_leave_gpu: bool) -> Setting:
    """The GPU, if the model runs there. Only trying shows a driver that is too old, or a kernel that is missing."""
    if not devices.has_gpu():
        return setting
    try:
        rehearse(source, on_gpu := replace(setting, device=devices.GPU))
    except RunError as error:
        rehearse(source, setting)  # what fails on the CPU too is no fault of the GPU
        fault = f"torch {torch.__version__} cannot use the GPU: {error}"
        if not may_leave_gpu:
            raise UnusableGpuError(fault) from None
        return replace(setting, gpu_fault=fault)
    return on_gpu


def check(reference: Reference, output: Checkpoint, cut: KeptLayers | None) -> Evidence:
    expected, weights, device = reference.trace, Weights(reference.comparer), devices.title_of(reference.setting.device)
    try:
        model = Runnable(output, weights, reference.setting)
        require_strict_load(model.missing, model.spare, reference.model.spare, "transformers")
        actual = model.run(reference.tokens)
    except RunError as error:
        raise CheckFailedError(f"The source runs, but the output does not: {error}") from None
    if odd := [name for name in expected.files | actual.files if (name in expected.files) != (name in actual.files)]:
        raise CheckFailedError(f"Only one of the source and the output runs {title_of(odd[0])}.")
    errors = actual.errors(expected)
    require_agreement(errors, "The output diverges from the source")

    rounding = expected.errors(reference.uncast_trace) if reference.rounded else {}
    detail = (
        f"transformers {transformers.__version__} on {device} gives the source's hidden states in {len(errors) - 1} "
        f"layers and its logits, on {sum(map(len, reference.tokens))} tokens, with a relative error of "
        f"{max(errors.values()):.1g} ({TOLERANCE:g} is allowed)"
    )
    if rounding:
        detail += f" beyond the cast, which itself moves the logits by {rounding[LOGITS]:.1e}"
    evidence = Evidence(checks=[Check(name="logits", detail=detail)], device=device)
    evidence.layers = [
        LayerError(name=name, error=error, rounding=min(rounding[name], 1e9) if name in rounding else None)
        for name, error in errors.items()
    ]
    if fault := reference.setting.gpu_fault:
        evidence.warnings.append(f"{fault} So the models ran on the CPU.")
    if image.has_tower(model.module):
        _check_image(model, reference, evidence)
    if unused := [name for name in output.tensors if name not in weights.used]:
        evidence.not_checked.append(f"The forward pass did not use {some(unused)}, so only their bytes were checked.")
    if cut:
        try:
            evidence.checks.append(_check_cut(cut, model, actual, reference))
        except RunError as error:
            evidence.not_checked.append(f"The cut was not compared with the uncut source: {error}")
    return evidence


def _check_image(model: Runnable, reference: Reference, evidence: Evidence) -> None:
    try:
        inputs = reference.model.with_image(reference.tokens)
        expected = reference.model.run(inputs)
        if name := expected.first_with_nan():
            raise RunError(f"The source itself computes NaN from {title_of(name)} on.")
    except RunError as error:
        evidence.not_checked.append(f"No image was run. {error}")
        return
    try:
        errors = model.run(inputs).errors(expected)
    except RunError as error:
        raise CheckFailedError(f"The source runs on an image, but the output does not: {error}") from None
    require_agreement(errors, "On an image, the output diverges from the source")
    detail = (
        f"the tower and the language model agree on an image too, with a relative error of {max(errors.values()):.1g}"
    )
    evidence.checks.append(Check(name="image", detail=detail))


def effect_of_quantising(reference: Reference, decoded: Checkpoint) -> str:
    """Only measured: a right file of four bits can be as far off as a wrong one."""
    errors = (
        Runnable(decoded, Weights(reference.comparer), reference.setting).run(reference.tokens).errors(reference.trace)
    )
    return (
        "The logits were checked with the weights as they were before quantising. "
        f"That step itself moves them by {errors[LOGITS]:.1e}, which is not judged."
    )


def require_agreement(errors: dict[str, float], fault: str) -> None:
    if name := next((name for name, error in errors.items() if error > TOLERANCE), None):
        raise CheckFailedError(
            f"{fault}, first at {title_of(name)}: the relative error is {errors[name]:.1e}, "
            f"and {TOLERANCE:g} is allowed."
        )


def require_strict_load(missing: list[str], spare: list[str], spare_in_source: Iterable[str], framework: str) -> None:
    """A tensor that the framework passes over in the source too is no fault of the output."""
    if missing:
        raise CheckFailedError(f"{framework} finds these missing or misshapen in the output: {some(missing)}.")
    excused = set(map(_without_numbers, spare_in_source))
    if unexpected := [name for name in spare if _without_numbers(name) not in excused]:
        raise CheckFailedError(f"{framework} has no place for these tensors of the output: {some(unexpected)}.")


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def _check_cut(cut: KeptLayers, model: Runnable, actual: Trace, reference: Reference) -> Check:
    """Runs the source under its own config and skips the other layers, so that none of our cutting takes part."""
    whole = Runnable(cut.whole, Weights(reference.comparer), reference.setting)
    lengths = {name: len(layers) for name, layers in model.stacks.items()}
    shorter = {name: lengths.get(name, 0) for name, layers in whole.stacks.items() if lengths.get(name) != len(layers)}
    is_side_by_side = len({name.rpartition(".")[0] for name in shorter}) < len(shorter)
    is_irregular = is_side_by_side or len(set(shorter.values())) > 1
    if len(cut.kept) not in shorter.values() or (is_irregular and cut.kept[-1] >= len(cut.kept)):
        raise RunError("transformers does not keep one module for each layer of this model.")
    kept = {name: cut.kept if length == len(cut.kept) else range(length) for name, length in shorter.items()}
    if any(numbers[-1] >= len(whole.stacks[name]) for name, numbers in kept.items() if numbers):
        raise RunError("its stacks of layers differ in length.")
    require_strict_load([], model.spare, whole.spare, "transformers")
    errors = actual.errors(whole.run(reference.tokens, kept, like=actual))
    if not errors:
        raise RunError("no hidden states could be taken from its layers.")
    require_agreement(errors, "The cut is wrong: the kept layers compute something else than in the uncut source")
    return Check(name="cut", detail="the kept layers compute what they do in the uncut source, with the others skipped")
