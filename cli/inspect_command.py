"""`ckptflow inspect`."""

from pathlib import Path

from ..errors import CheckFailedError, human_size, some
from ..pipeline.inspecting import api
from ..pipeline.inspecting.inspection import Inspection, Provenance, Resumption, Verification
from ..pipeline.report.presentation import Rows
from ..pipeline.report.wording import human_count
from .recipe_options import as_flags
from .source_flags import NO_FLAGS, SourceFlags
from .terminal import ProgressBars, print_json, print_rows


def inspect(
    source: str,
    /,
    *,
    flags: SourceFlags = NO_FLAGS,
    tensors: bool = False,
    verify: bool = False,
    json: bool = False,
    cache_dir: Path | None = None,
) -> int:
    """Describe a checkpoint, reading only its headers.

    Parameters
    ----------
    source
        A local folder, s3://bucket/prefix, hf://org/name@revision, or org/name on the Hub.
    tensors
        List every tensor.
    verify
        Hash the files again, and exit with 1 unless they are those that ckptflow.json records.
    json
        Print the description as one JSON object.
    cache_dir
        Where downloads are kept. Default: $CKPTFLOW_CACHE_DIR, or else ~/.cache/ckptflow.
    """
    with ProgressBars() as progress:
        found = api.inspect(
            source, tensors=tensors, verify=verify, cache_dir=cache_dir, progress=progress, **vars(flags)
        )
    if json:
        print_json(found)
    else:
        print_rows(found.source, _rows(found))
    return CheckFailedError.exit_code if found.verification and not found.verification.passed() else 0


def _rows(found: Inspection) -> Rows:
    dtypes = ", ".join(f"{name} {human_count(count)}" for name, count in found.dtypes.items())
    experts = (f", EP {found.ep}" if found.ep > 1 else "") + (f", ETP {found.etp}" if found.etp else "")
    rows = [
        ("Format", found.format),
        *([("Adapter", f"{found.adapter}, merged")] if found.adapter else []),
        ("Family", found.family or "not stated"),
        ("Layers", str(found.layers or "not stated")),
        ("Parameters", f"{found.parameters:,} in {found.tensor_count} tensors ({dtypes})"),
        ("Layout", f"TP {found.tp}, PP {found.pp}{experts}"),
    ]
    for name, sizes in (found.allowed or {}).items():
        may_be_uneven = name == "pp" and sizes != [1] and found.format not in ("nemo", "lightning")
        uneven = ", and others with --first-stage-layers or --last-stage-layers" if may_be_uneven else ""
        if name != "ep" or sizes != [1]:
            rows.append(("Allows", f"{name.upper()} {', '.join(map(str, sizes))}{uneven}"))
    rows.append(("Weights", f"{human_size(found.bytes)} in {some(found.files)}"))
    rows.append(("Side files", some(found.side_files, limit=12) or "none"))
    rows += _resuming(found.resume) if found.resume or found.format.startswith("megatron") else []
    rows += _history(found.provenance) if found.provenance else []
    rows += [("Obstacle", found.obstacle)] if found.obstacle else []
    rows += [("Tensor", f"{name}  {tensor.dtype} {tensor.shape}") for name, tensor in (found.tensors or {}).items()]
    if verification := found.verification:
        total = len(verification.intact + verification.changed + verification.missing)
        rows.append(("Verified", f"{len(verification.intact)} of {total} files match ckptflow.json"))
        rows += _faults(verification) + ([("Unlisted", some(verification.unlisted))] if verification.unlisted else [])
    return rows


def _resuming(run: Resumption | None) -> Rows:
    if not run:
        return [("Resumes", "no: it holds no optimizer state")]
    at = f", at iteration {run.iteration:,} after {run.consumed_samples:,} samples" if run.iteration is not None else ""
    moved = f"no. {run.obstacle}" if run.obstacle else "at any layout that the model allows"
    as_it_is = [("Resumes", f"as it is: at {run.layouts}")] if run.layouts else []
    return [("Optimizer", run.form + at), *as_it_is, ("Resumes", f"through convert --optimizer: {moved}")]


def _history(made: Provenance) -> Rows:
    return [
        ("Made from", f"{made.source.location} ({made.source.format})"),
        ("Made by", f"ckptflow {made.ckptflow_version} {as_flags(made.recipe)}".strip()),
        ("Validated", made.level),
        *(("Warning", text) for text in made.warnings),
    ]


def _faults(verification: Verification) -> Rows:
    faults = {"Changed": verification.changed, "Missing": verification.missing}
    return [(label, some(names, limit=12)) for label, names in faults.items() if names]
