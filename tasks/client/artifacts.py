"""What a run leaves on the server: its report for the UI, and its result for whoever waits for it."""

import json
import re
import zlib
from base64 import b64decode, b64encode
from typing import Any, TypeVar
from uuid import UUID

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import ArtifactSort
from pydantic import BaseModel

from ...checks.logits import plot
from ...errors import BadInputError, printable
from ...pipeline.report.report_pages import as_markdown, markdown_text
from ...pipeline.run.result import Result
from ..support import in_users_words, run_log

Model = TypeVar("Model", bound=BaseModel)

LARGEST_ARTIFACT = 1_000_000  # a request to Prefect Cloud may have 5 MiB
MOST_DROPPED = 1000
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def publish_report(result: Result) -> None:
    if result.dry_run:
        _publish(as_markdown(result, in_users_words), "ckptflow-plan", "What the job would make. Nothing was written.")
        return
    _publish(as_markdown(result, in_users_words), "ckptflow-report", "What was made and checked, and how to load it")
    if result.report.layers:  # under an image artifact, the UI would print the picture's whole address
        picture = b64encode(plot.as_svg(result.report.layers).encode()).decode()
        figure = f"![Error per layer](data:image/svg+xml;base64,{picture})\n\n{plot.caption(result.report.layers)}"
        _publish(figure, "ckptflow-error-per-layer", "Error per layer")


def publish_links(runs: list[FlowRun], key: str, description: str) -> None:
    """The links are relative, since a worker may know the server by another name than a browser does."""
    _publish(
        "\n".join(f"- [{markdown_text(run.name)}](../../runs/flow-run/{run.id})" for run in runs), key, description
    )


def _publish(markdown: str, key: str, description: str) -> None:
    """Call it within a flow run. The work is done by then, so a failure here is only logged."""
    try:
        create_markdown_artifact(markdown, key=key, description=description)
    except Exception as error:
        run_log().warning("The artifact %s could not be stored: %s", key, error)


def store_result(client: SyncPrefectClient, run: UUID, result: BaseModel) -> None:
    """As JSON on the server. Prefect's own results are pickles on the disk of the worker that made them.

    A large one is compressed and cut into parts, and the last artifact lists those.
    """

    def store(data: Any) -> str:
        return str(client.create_artifact(ArtifactCreate(type="result", data=data, flow_run_id=run)).id)

    data = _inert(result.model_dump(mode="json"))
    if len(text := json.dumps(data)) > LARGEST_ARTIFACT:
        packed = b64encode(zlib.compress(text.encode())).decode()
        parts = [store({"part": packed[at : at + LARGEST_ARTIFACT]}) for at in range(0, len(packed), LARGEST_ARTIFACT)]
        data = {"format_version": 2, "parts": parts}
    store(data)


def for_state(result: Result) -> Result:
    """A state comes with every listing of runs, so a huge model's lists of dropped tensors are cut short."""
    data: dict[str, Any] = _inert(result.model_dump(mode="json"))
    for names in data["report"]["dropped"].values():
        if rest := names[MOST_DROPPED:]:
            names[MOST_DROPPED:] = [f"and {len(rest)} more"]
    return Result.model_validate(data)


def _inert(value: Any) -> Any:
    if isinstance(value, dict):
        return {_inert(key): _inert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_inert(item) for item in value]
    return CONTROL.sub(lambda found: printable(found[0]), value) if isinstance(value, str) else value


def read_result(client: SyncPrefectClient, run: FlowRun, model: type[Model]) -> Model:
    wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [run.id]}, "type": {"any_": ["result"]}})
    found = client.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC)
    stored: dict[str, Any] = {str(artifact.id): artifact.data for artifact in found}
    data = next((data for data in stored.values() if "part" not in data), None)
    if data is None or not all(part in stored for part in data.get("parts", ())):
        raise BadInputError(f"The run {run.name} is marked as completed, but it left no result.")
    if "parts" in data:
        data = json.loads(zlib.decompress(b64decode("".join(stored[part]["part"] for part in data["parts"]))))
    return model.model_validate(data)
