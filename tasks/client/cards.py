"""The progress cards on a run's page, one for each phase."""

from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import ObjectNotFound

from ...checks import MODEL_LEVELS
from ...errors import human_size
from ...pipeline.job import Phase

SHOWN_PHASES = ("write", "validate", *MODEL_LEVELS, "upload")


class Cards:
    def __init__(self, client: SyncPrefectClient, run: UUID, *, is_retry: bool) -> None:
        self._client, self._run, self._has_stale = client, run, is_retry
        self._drawn: dict[Phase, tuple[UUID, str]] = {}

    def draw(self, counts: dict[Phase, tuple[int, int]], *, only_new: bool) -> None:
        """`counts` are done and total. A total of 0 is not known yet."""
        if self._has_stale:
            self._remove_stale()
        for phase, (done, total) in counts.items():
            if phase in SHOWN_PHASES and not (only_new and phase in self._drawn):
                self._draw(phase, 100 * done // (total or 1), _text(phase, done, total))

    def _remove_stale(self) -> None:
        own = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self._run]}, "type": {"any_": ["progress"]}})
        for card in self._client.read_artifacts(artifact_filter=own):
            with suppress(ObjectNotFound):
                self._client.delete_artifact(card.id)
        self._has_stale = False

    def _draw(self, phase: Phase, percent: float, text: str) -> None:
        card, drawn = self._drawn.get(phase, (None, ""))
        if card is None:
            created = ArtifactCreate(
                type="progress", key=f"{phase}-progress", data=percent, description=text, flow_run_id=self._run
            )
            card = self._client.create_artifact(created).id
        elif text != drawn:
            self._client.update_artifact(card, ArtifactUpdate(data=percent, description=text))
        self._drawn[phase] = card, text


def _text(phase: Phase, done: int, total: int) -> str:
    if not total:
        return f"{phase}: still to do"
    sizes = "" if phase in MODEL_LEVELS else f", {human_size(done)} of {human_size(total)}"
    return f"{phase}: {100 * done // total}%{sizes}"
