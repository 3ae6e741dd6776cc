"""A branch of a Hub repository as the destination. It changes in one commit."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial

from ...errors import BadInputError, TransientError
from ...formats.files.side_files import RECORD
from ...storage import File, Folder, Range
from ...storage.files import HUB_SCHEME
from ...storage.opening import open_location
from ...storage.spelling import COMMIT, hub_name, parse_hub_name
from ...storage.threads import map_in_threads
from ...storage.uploads.hub_upload import Addition, BranchMovedError, Repository, sha256_of
from ..job import Job
from ..manifest import parts_match
from ..plan.planning import Blueprint
from ..plan.units import Plan
from ..record import Record, RecordedFile
from ..staging import Staging
from .base import Content, Destination
from .model_card import CARD, with_model_card
from .privacy import Privacy

SENDERS = 4
GIT_FILES = (".gitattributes", ".gitignore")
TITLE_END = "ckptflow"


def canonical(location: str) -> str:
    repository, branch = parse_hub_name(location.removeprefix(HUB_SCHEME))
    if branch and re.fullmatch(COMMIT, branch):
        raise BadInputError(f"The destination {location} names a commit. Name a branch.")
    name = repository if branch in (None, "main") else f"{repository}@{branch}"
    return HUB_SCHEME + name


class HubDestination(Destination):
    _privacy: Privacy

    def __init__(self, job: Job, location: str, home: Staging) -> None:
        super().__init__(job, location, home)
        self._repository = Repository(job.storage, *parse_hub_name(location.removeprefix(HUB_SCHEME)))
        self._head: str | None = None
        self._card = b""
        self._title = ""
        self._attempted: Record | None = None

    def adapt(self, blueprint: Blueprint) -> Blueprint:
        draft, recipe = blueprint.draft, self._job.recipe
        own = draft.source.adapter
        self._require_other_than(
            "source", (own and (recipe.base or own.base)) or recipe.source, draft.source.folder.location
        )
        if draft.adapter:
            self._require_other_than("adapter", recipe.lora or recipe.source, draft.adapter.location)
        self._privacy = Privacy(self._job, draft, cache(self._may_be_named))
        blueprint, self._card = with_model_card(self._job, blueprint, self._repository.name, self._privacy)
        self._title = f"Add a {blueprint.draft.target.name} checkpoint made by {TITLE_END}"
        return super().adapt(blueprint)

    def _may_be_named(self, repository: str) -> bool:
        is_itself = repository.lower() == self._repository.name.lower()
        return is_itself or Repository(self._job.storage, repository, None).is_public()

    def _require_other_than(self, what: str, asked: str, pinned: str) -> None:
        if pinned.lower().startswith(f"{HUB_SCHEME}{self._repository.name}@".lower()):
            revision = (hub_name(asked) or "").partition("@")[2] or "main"  # a path may follow it
            is_branch = f"{revision}/".removeprefix("refs/heads/").startswith(f"{self._repository.branch or 'main'}/")
            if is_branch or revision.partition("/")[0] == self._repository.head():
                raise BadInputError(f"The destination {self} is the {what}, which is never written to. Name a branch.")

    def _read(self) -> tuple[Record | None, Content]:
        if not (head := self._repository.head()):
            return None, {}
        self._head = head
        folder = open_location(self._job.storage.outputs, f"{HUB_SCHEME}{self._repository.name}@{head}")
        return Record.read(folder), {name: file for name, file in folder.walk().items() if name not in GIT_FILES}

    def recorded_at(self) -> float | None:
        return self._repository.last_committed(TITLE_END)

    def _stamp(self, file: File) -> str:
        return file.identity

    def require_access(self) -> None:
        self._repository.require_write_access()

    def require_fitting(self, sizes: Mapping[str, int]) -> None:
        self._repository.require_fitting(sizes)

    def prepare(self, staging: Staging, sizes: Mapping[str, int]) -> None:
        """Only creating the repository shows that the token may."""
        self._repository.require_valid_card(self._card)
        wanted = self._job.recipe.public
        if (is_public := self._repository.create(public=wanted)) not in (None, wanted):
            self.notes = [f"{self._repository.name} exists and is {'public' if is_public else 'private'}; it stays so."]
            self._job.progress.say(self.notes[0])
        if not self._head:
            if self._repository.branch:
                self._repository.create_branch()
            self.look()
            if self._repository.branch and self._head and self.content:  # as after a squash
                self._repository.commit([], self.content, self._head, "Start the branch empty")
                self.look()

    def candidates(self, plan: Plan) -> dict[str, RecordedFile]:
        """An edited card stands for the planned one."""
        found, card, file = super().candidates(plan), self.recorded(plan).get(CARD), self.content.get(CARD)
        if self.is_own and card and file and CARD not in found:
            outputs = self._job.storage.outputs
            if not (card.has_size_of(file) and parts_match(outputs, file, card.parts, lambda _: None)):
                found[CARD] = card.model_copy(update={"fingerprint": plan.files[CARD].fingerprint})
        return found

    def is_intact(self, name: str, recorded: RecordedFile, advance: Callable[[int], None]) -> bool:
        if name == CARD and self.is_own:
            return True  # cards are there to be edited
        file = self.content[name]
        if file and file.identity.startswith("sha256:") and (recorded.stamp or "").startswith("sha256:"):
            advance(file.size)
            return file.identity == recorded.stamp
        return super().is_intact(name, recorded, advance)

    def range_of(self, name: str) -> Range:
        return self._job.storage.outputs.hold(CARD, self._card).whole if name == CARD else super().range_of(name)

    def publish(self, record: Record, staging: Staging, staged: Mapping[str, list[Range]]) -> None:
        if self.is_published:
            return
        job, names = self._job, sorted(staged)
        job.progress.begin("upload", sum(record.files[name].size for name in names))
        files, advance = Folder(job.storage, job.storage.join(staged)).walk(), partial(job.advance, "upload")
        send = partial(self._repository.send, memory=job.memory, advance=advance)
        sent = map_in_threads(lambda name: send(name, files[name]), names, SENDERS, job.stop)
        stamps = {addition.path_in_repo: f"sha256:{sha256_of(addition)}" for addition in sent}
        record = self._privacy.published(self._stamped(record, stamps))
        if not self._has_landed(record):
            self.is_publishing = False  # a commit that has not landed has changed nothing
            self._catch_up(record.files.keys() - staged.keys())  # also since the commit must name the present head
            self.note_changes(staged)
            self._commit(record, sent, self.doomed(), self._title)
        self.is_published = True

    def write_record(self, record: Record) -> None:
        self._commit(self._privacy.published(self._stamped(record, {})), [], (), f"Update the report of {TITLE_END}")

    def _has_landed(self, record: Record) -> bool:
        """Whether a commit went through whose answer was lost."""
        if not self._attempted:
            return False
        found, content = self._read()
        return found is not None and found == self._attempted != self.record and content.keys() >= record.files.keys()

    def _commit(self, record: Record, sent: list[Addition], deleted: Collection[str], title: str) -> None:
        assert self._head
        file = self._job.storage.hold(RECORD, record.render())
        sent = [*sent, self._repository.send(RECORD, file, self._job.memory, lambda _size: None)]
        self.home.confirm_lock()
        self.is_publishing, self._attempted = True, record
        try:
            self._repository.commit(sent, deleted, self._head, title)
        except BadInputError as error:
            if self._read()[0] == record != self.record:
                return
            raise (TransientError(str(error)) if isinstance(error, BranchMovedError) else error) from None
