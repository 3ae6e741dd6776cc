"""What a run's cards and labels say while its job goes on."""

from types import SimpleNamespace

import pytest
from prefect import flow
from prefect.client.schemas.filters import ArtifactFilter

from ckptflow import Recipe
from ckptflow.cli.terminal import ProgressBars
from ckptflow.pipeline.job import Job, find_cache_dir
from ckptflow.pipeline.run import direct
from ckptflow.tasks.attempt import PHASES, Attempt
from ckptflow.tasks.client.runs import Notes
from ckptflow.tasks.gpu import GpuRoute


def test_a_parent_shows_its_helpers_progress_and_no_end_before_the_last_phase(client):
    def shown(attempt):
        for watcher in attempt.watchers:
            watcher()
        attempt._tell(is_last=True)
        own = ArtifactFilter(flow_run_id={"any_": [attempt.run.id]})
        cards = {card.key.removesuffix("-progress"): card.data for card in client.read_artifacts(artifact_filter=own)}
        return Notes.of(client.read_flow_run(attempt.run.id)).phase, [cards[phase] for phase in phases]

    @flow
    def parent():
        with Attempt(Job(Recipe(source="a", destination="b"), find_cache_dir())) as attempt:
            attempt.expect(*PHASES["native"])
            for phase, done in (("write", 40), ("validate", 10)):
                attempt.begin(phase, 100)
                attempt.advance(phase, done)
            seen.append(shown(attempt))
            attempt.advance("validate", 90)
            attempt.advance("write", 60)
            seen.append(shown(attempt))
            helper = SimpleNamespace(run=SimpleNamespace())
            with GpuRoute(SimpleNamespace(attempt=attempt), None)._showing_progress(helper):
                for phase, done, total in (("logits", 1, 4), ("logits", 3, 4), ("native", 0, 0)):
                    helper.run.labels = {"ckptflow.phase": phase, "ckptflow.done": done, "ckptflow.total": total}
                    seen.append(shown(attempt))
        seen.append(shown(attempt))

    seen, phases = [], ("write", "validate", "logits", "native")
    parent()
    assert [cards for _, cards in seen] == [
        [40, 10, 0, 0],
        [100, 100, 0, 0],
        [100, 100, 25, 0],
        [100, 100, 75, 0],
        [100, 100, 100, 0],
        [100, 100, 100, 100],
    ]
    assert [phase for phase, _ in seen[:-1]] == ["write", "logits", "logits", "logits", "native"]


@pytest.mark.parametrize("options", [{"validate": "logits", "layers": 2, "dtype": "fp16"}, {"to": "megatron", "tp": 2}])
def test_every_bar_ends_at_its_total(llama, tmp_path, options):
    with ProgressBars() as progress:
        direct.run(Job(Recipe(source=llama, destination=tmp_path / "out", **options), find_cache_dir(), progress))
    ends = {bar.description: bar.completed / bar.total for bar in progress._bars.tasks}
    assert ends == dict.fromkeys({*ends, "write", *PHASES[options.get("validate", "bytes")]}, 1)
