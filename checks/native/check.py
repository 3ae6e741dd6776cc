"""The native check: the framework that owns the format loads the output, and computes the source's logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import BadInputError, CheckFailedError
from ..logits.check import Reference, require_strict_load
from ..logits.forward import RunError, Runnable
from ..logits.trace import LOGITS, Trace, title_of
from ..report import Check
from .runner import TRANSFORMERS, Answer, Framework, Runner

# The frameworks sum in different orders. A model that magnifies the rounding of float32 is allowed more.
TOLERANCE = 1e-4
TIMES_NOISE = 10
WIDEST_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Load:
    """A checkpoint for a framework to load. `request` holds what the script needs to know of the model."""

    framework: Framework
    request: dict[str, Any]
    parameters: int
    ranks: int = 1
    limits: tuple[str, ...] = ()  # what the check then leaves open


def hugging_face_request(model: Runnable) -> dict[str, Any]:
    request = {"class": model.auto_class or type(model.module).__name__, "remote_code": bool(model.auto_class)}
    return request | {"inputs": model.inputs, "options": model.options}


def check_output(reference: Reference, load: Load, folder: str, runner: Runner) -> tuple[Check, dict[str, float]]:
    """Also gives the error of each layer that could be compared."""
    answer, trace, device = _run(reference, load, folder, runner)
    if answer.fault:
        raise CheckFailedError(f"{answer.framework} cannot load and run the output. {_one_line(answer.fault)}")
    require_strict_load(answer.missing, answer.spare, reference.model.spare, answer.framework)
    fault = f"In {answer.framework} the output computes something else than the source"
    errors, allowed = _compare(trace, reference.trace, reference, load, fault)
    detail = f"{answer.framework} on {device} loads the output strictly and gives the source's logits, {allowed}"
    return Check(name="native", detail=detail), errors


def check_source(reference: Reference, load: Load, folder: str, runner: Runner, kept: Sequence[int] | None) -> Check:
    """For a source that transformers can run only through our mapping."""
    answer, trace, device = _run(reference, load, folder, runner, kept=kept and [*kept])
    if problem := answer.fault or answer.missing or answer.spare:
        raise RunError(f"{answer.framework} does not load it cleanly: {_one_line(str(problem))}")
    fault = f"In {answer.framework} the source computes something else than what ckptflow read from it"
    _, allowed = _compare(trace, reference.uncast_trace, reference, load, fault)
    return Check(name="source", detail=f"{answer.framework} on {device} gets these logits from the source, {allowed}")


def _run(reference: Reference, load: Load, folder: str, runner: Runner, **more: Any) -> tuple[Answer, Trace, str]:
    device = runner.choose_device(load.request, load.parameters, load.ranks)
    layers = [name for name in reference.trace.files if name != LOGITS]
    request = {"checkpoint": folder, "device": device, "tokens": reference.tokens, "layers": layers, **more}
    answer, trace = runner.ask(load.request | request)
    if not answer.fault and LOGITS not in trace.files:
        raise BadInputError(f"--validate native got no logits from {answer.framework}.")
    return answer, trace, device.upper()


def _compare(
    trace: Trace, expected: Trace, reference: Reference, load: Load, fault: str
) -> tuple[dict[str, float], str]:
    """The logits decide, and the layers show where a difference begins."""
    # Where two experts all but tie for a token, rounding picks one, and the rest of that sequence changes with it.
    forgiving = any("expert" in name or "moe" in name for name, _ in reference.model.module.named_modules())
    errors = trace.errors(expected, forgiving=forgiving)
    tolerance = TOLERANCE
    if errors[LOGITS] > tolerance:
        noise = reference.jittered_trace.errors(reference.trace, forgiving=forgiving)[LOGITS]
        tolerance = max(tolerance, TIMES_NOISE * noise)
    if errors[LOGITS] > tolerance:
        name = next(name for name, error in errors.items() if error > tolerance)
        hint = "" if load.framework == TRANSFORMERS else ", so look at how that part's tensors and settings are mapped"
        raise CheckFailedError(
            f"{fault}, first at {title_of(name)}: the relative error is {errors[name]:.1e}, "
            f"and {tolerance:.1g} is allowed. The bytes are as planned{hint}."
        )
    if tolerance > WIDEST_TOLERANCE:
        raise RunError("Rounding in float32 alone changes its logits so much that no two frameworks can be compared.")
    allowed = f"with a relative error of {errors[LOGITS]:.1g} ({tolerance:.1g} is allowed)"
    return {name: error for name, error in errors.items() if error < float("inf")}, allowed


def _one_line(text: str) -> str:
    return " ".join(text.split())[:500]
