"""What ckptflow keeps on a Prefect server: the names of its objects, and what it notes on a run."""

from collections.abc import Iterator
from typing import Any, Literal, Self
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, WorkerStatus
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from pydantic import BaseModel

from ... import errors
from ...errors import BadInputError, CkptflowError, StoppedError, TransientError, printable
from ...hazards import HazardError
from ...pipeline.recipe import trimmed

Kind = Literal["cpu", "gpu"]

POOLS: dict[Kind, str] = {"cpu": "ckptflow-cpu", "gpu": "ckptflow-gpu"}
TAG = "ckptflow"
CONVERT = "convert/default"
WRITE_SHARE = "write-share/default"
CHECK_SHARE = "check-share/default"
GPU_PREFLIGHT = "gpu-preflight/default"
GPU_VALIDATE = "gpu-validate/default"
LOG_BATCH_SECONDS = 20  # each unit logs a line, and each batch is a request
PAGE = 200  # the most that Prefect allows
LONGEST_LABEL = 1500
MOST_WARNINGS = 10
LABEL_PREFIX = "ckptflow."
WORKER_LABEL = "prefect.worker.name"


class NoWorkerError(CkptflowError):
    """No worker came within the set time. Unlike a `TransientError` it is not retried, since that was the wait."""

    exit_code = TransientError.exit_code


class Notes(BaseModel):
    """Kept in a run's labels, so that they outlive its process and come with every listing of runs."""

    format_version: int = 1
    asked: str = ""
    pinned: str = ""  # what the source `asked` was when the first attempt opened it
    asked_lora: str = ""
    pinned_lora: str = ""
    host: str = ""
    pid: int = 0
    directory: str = ""
    heartbeat: float = 0  # the seconds after which `beats` grows
    beats: int = 0
    phase: str = ""
    done: int = 0
    total: int = 0
    downloaded: int = 0
    message: str = ""
    error: str = ""
    cause: str = ""
    warnings: str = ""  # one a line

    @classmethod
    def of(cls, run: FlowRun) -> "Notes":
        own = {name: value for name, value in run.labels.items() if name.startswith(LABEL_PREFIX)}
        return cls.model_validate({name.removeprefix(LABEL_PREFIX): value for name, value in own.items()})

    def beat(self) -> Self:
        self.beats += 1
        return self

    def store(self, client: SyncPrefectClient, run: UUID) -> None:
        client.update_flow_run_labels(run, {LABEL_PREFIX + name: value for name, value in self})

    def failed_with(self, error: BaseException) -> None:
        known = [kind.__name__ for kind in type(error).__mro__ if kind.__name__ in _error_kinds()]
        self.error = known[0] if known else CkptflowError.__name__
        self.cause = shorten(printable(str(error) if known else f"{type(error).__name__}: {error}"))


def as_label(warnings: list[str]) -> str:
    """Each is cut to its share of the label."""
    if len(warnings) > MOST_WARNINGS:
        warnings = [*warnings[: MOST_WARNINGS - 1], f"And {len(warnings) - MOST_WARNINGS + 1} more."]
    return "\n".join(shorten(printable(text), LONGEST_LABEL // len(warnings) - 1) for text in warnings)


def shorten(text: str, longest: int = LONGEST_LABEL) -> str:
    """To fit a label. The end stays, since it says what to do."""
    half = longest // 2
    return text if len(text) <= longest else f"{text[: half - 5]} ... {text[-half:]}"


def _error_kinds() -> dict[str, type[CkptflowError]]:
    kinds = [NoWorkerError, HazardError, *(value for value in vars(errors).values() if isinstance(value, type))]
    return {kind.__name__: kind for kind in kinds if issubclass(kind, CkptflowError)}


def recipe_fields(run: FlowRun) -> dict[str, Any]:
    """As they were given, which may be no valid recipe."""
    recipe = run.parameters.get("recipe")
    return {name: trimmed(value) for name, value in recipe.items()} if isinstance(recipe, dict) else {}


def failure_of(run: FlowRun) -> CkptflowError | None:
    """The error that ended a run, as far as another process can rebuild it."""
    if not run.state or not run.state.is_final() or run.state.is_completed():
        return None
    if run.state.is_cancelled():
        return StoppedError(f"The run {run.name} was cancelled.")
    if run.state.is_crashed():
        return TransientError(run.state.message or "Its process ended.")
    notes = Notes.of(run)
    return _error_kinds().get(notes.error, BadInputError)(notes.cause or run.state.message or "It failed.")


def find_runs(client: SyncPrefectClient, flow: str | None = None, **criteria: Any) -> Iterator[FlowRun]:
    """Newest first. `criteria` are fields of a `FlowRunFilter`."""
    of_flow = FlowFilter.model_validate({"name": {"any_": [flow]}}) if flow else None
    wanted, offset = FlowRunFilter.model_validate(criteria), 0
    while True:
        page = client.read_flow_runs(
            flow_filter=of_flow,
            flow_run_filter=wanted,
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            limit=PAGE,
            offset=offset,
        )
        yield from page
        if len(page) < PAGE:
            return
        offset += PAGE


def in_state(*types: str) -> dict[str, Any]:
    return {"type": {"any_": list(types)}}


def deployment(client: SyncPrefectClient, name: str) -> DeploymentResponse:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        raise BadInputError(f"The Prefect server has no deployment {name}. Run ckptflow deploy.") from None


def has_worker(client: SyncPrefectClient, kind: Kind) -> bool:
    if client.read_work_pool(POOLS[kind]).is_paused:
        return False
    return any(worker.status == WorkerStatus.ONLINE for worker in client.read_workers_for_work_pool(POOLS[kind]))
