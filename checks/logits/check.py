"""The logits check: transformers computes the same from the output as from the source, layer by layer."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import transformers

from ...errors import CheckFailedError, UnusableGpuError, some
from ...model import Checkpoint
from ...tensors import DType
from ..bytes.comparison import Comparer
from ..report import Check, Evidence, LayerError
from . import devices, image
from .forward import RunError, Runnable, Setting, Tokens, run_together
from .resuming import Resumption, Shelf
from .trace import LOGITS, Trace, title_of
from .weights import Downloads, Weights

# Both sides do the same arithmetic on the same values, so this leaves room only for sums in another order.
TOLERANCE = 1e-5


@dataclass(frozen=True)
class KeptLayers:
    """The source before it was cut, and the layers that the job was asked to keep."""

    whole: Checkpoint
    kept: Sequence[int]


class Reference:
    """What the source computes. `rounded` gives the dtype of each tensor that the job casts.

    `check` sets the traces: `trace` is after the cast.
    """

    trace: Trace
    uncast_trace: Trace

    def __init__(self, source: Checkpoint, rounded: dict[str, DType], comparer: Comparer, setting: Setting) -> None:
        self.source, self.rounded, self.setting = source, rounded, setting
        self.downloads = Downloads(comparer)
        self.model = self.build(source, rounded)
        self.tokens = self.model.tokens()

    def build(self, checkpoint: Checkpoint, rounded: dict[str, DType] | None = None) -> Runnable:
        return Runnable(checkpoint, Weights(self.downloads, rounded or {}), self.setting)

    @cached_property
    def blank(self) -> Runnable:
        """It shows shapes and layers, and reads nothing."""
        return Runnable(self.source, Weights(None), self.setting)

    @cached_property
    def blank_trace(self) -> Trace:
        return self.blank.run(self.tokens)

    @cached_property
    def jittered_trace(self) -> Trace:
        """Shows how much this model magnifies the rounding of float32."""
        return Runnable(self.source, Weights(self.downloads, self.rounded, jitter=True), self.setting).run(self.tokens)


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


def check(
    reference: Reference, output: Checkpoint, cut: KeptLayers | None, decoded: Checkpoint | None, shelf: Shelf
) -> Evidence:
    """A quantised output is `decoded`, and `output` is then what it was made from."""
    device = devices.title_of(reference.setting.device)
    with _blaming_the_output("The source runs, but the output does not"):
        model = reference.build(output)
    require_strict_load(model.missing, model.spare, reference.model.spare, "transformers")
    traces, used = _run_passes(reference, model, output, cut, decoded, shelf)
    expected = reference.trace = traces["source"].result()
    if name := expected.first_with_nan():
        raise RunError(f"The source itself computes NaN from {title_of(name)} on, which leaves nothing to compare.")
    with _blaming_the_output("The source runs, but the output does not"):
        actual = traces["output"].result()
    if odd := [name for name in expected.files | actual.files if (name in expected.files) != (name in actual.files)]:
        raise CheckFailedError(f"Only one of the source and the output runs {title_of(odd[0])}.")
    errors = actual.errors(expected)
    require_agreement(errors, "The output diverges from the source")

    reference.uncast_trace = traces["uncast"].result() if reference.rounded else expected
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
    if "image" in traces:
        _check_image(traces, evidence)
    if unused := [name for name in output.tensors if name not in used]:
        evidence.not_checked.append(f"The forward pass did not use {some(unused)}, so only their bytes were checked.")
    if cut:
        try:
            evidence.checks.append(_check_cut(traces["uncut"].result(), actual))
        except RunError as error:
            evidence.not_checked.append(f"The cut was not compared with the uncut source: {error}")
    if decoded:  # only measured: a right file of four bits can be as far off as a wrong one
        evidence.not_checked.append(
            "The logits were checked with the weights as they were before quantising. That step itself moves them "
            f"by {traces['decoded'].result().errors(expected)[LOGITS]:.1e}, which is not judged."
        )
    return evidence


def _run_passes(
    reference: Reference,
    model: Runnable,
    output: Checkpoint,
    cut: KeptLayers | None,
    decoded: Checkpoint | None,
    shelf: Shelf,
) -> tuple[dict[str, Future[Trace]], set[str]]:
    """All at once, so that each weight is downloaded once. Also gives the output's tensors that were used."""
    source, tokens = reference.source, reference.tokens
    passes: dict[str, Callable[[], Trace]] = {}
    unfit: dict[str, Future[Trace]] = {}
    of_output = [model]

    def add(title: str, runnable: Runnable, inputs: Tokens | image.Inputs = tokens, **options: Any) -> None:
        passes[title] = partial(runnable.run_unseeded, inputs, Resumption(shelf, title), **options)

    @contextmanager
    def optional(title: str) -> Iterator[None]:
        try:
            yield
        except (RunError, CheckFailedError) as error:  # raised when its turn comes to be judged
            unfit.setdefault(title, Future()).set_exception(error)

    add("source", reference.model)
    add("output", model)
    if reference.rounded:
        add("uncast", reference.build(source))
    if decoded:
        add("decoded", reference.build(decoded))
    if cut:
        with optional("uncut"):
            whole = reference.build(cut.whole)
            add("uncut", whole, kept=_kept_modules(cut, whole, model), like=reference.blank_trace)
    layers = [f"{name}.{number}" for name, stack in model.stacks.items() for number in range(len(stack))]
    if image.has_tower(model.module):
        with optional("image"):
            layers, inputs = [*reference.blank_trace.files], reference.blank.with_image(tokens)
            of_output.append(reference.build(output))
            add("image", reference.build(source, reference.rounded), inputs)
            add("output's image", of_output[-1], inputs)
    traces = run_together(passes, layers, reference.setting) | unfit
    return traces, {name for own in of_output for name in own.weights.used}


@contextmanager
def _blaming_the_output(fault: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise CheckFailedError(f"{fault}: {error}") from None


def _check_image(traces: dict[str, Future[Trace]], evidence: Evidence) -> None:
    try:
        expected = traces["image"].result()
        if name := expected.first_with_nan():
            raise RunError(f"The source itself computes NaN from {title_of(name)} on.")
    except RunError as error:
        evidence.not_checked.append(f"No image was run. {error}")
        return
    with _blaming_the_output("The source runs on an image, but the output does not"):
        errors = traces["output's image"].result().errors(expected)
    require_agreement(errors, "On an image, the output diverges from the source")
    detail = (
        f"the tower and the language model agree on an image too, with a relative error of {max(errors.values()):.1g}"
    )
    evidence.checks.append(Check(name="image", detail=detail))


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


def _kept_modules(cut: KeptLayers, whole: Runnable, model: Runnable) -> dict[str, Sequence[int]]:
    """The source runs under its own config and skips the other layers, so that none of our cutting takes part."""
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
    return kept


def _check_cut(uncut: Trace, actual: Trace) -> Check:
    if not (errors := actual.errors(uncut)):
        raise RunError("no hidden states could be taken from its layers.")
    require_agreement(errors, "The cut is wrong: the kept layers compute something else than in the uncut source")
    return Check(name="cut", detail="the kept layers compute what they do in the uncut source, with the others skipped")
