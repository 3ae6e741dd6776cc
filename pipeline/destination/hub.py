"""A branch of a Hub repository as the destination. It changes in one commit."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial

from ...errors import BadInputError, TransientError
from ...formats.side_files import RECORD, TOKENIZER, WEIGHTS
from ...storage import File, Range
from ...storage.folder import HUB_SCHEME
from ...storage.hub_upload import Addition, BranchMovedError, Repository, sha256_of
from ...storage.spelling import hub_name, parse_hub_name
from ...storage.threads import map_in_threads
from ..job import Job
from ..model_card import CARD, LICENCE_FILE, with_model_card
from ..plan import Plan
from ..planning import Blueprint
from ..record import Record, RecordedFile
from ..staging import Staging
from .base import Content, Destination

SENDERS = 4
GIT_FILES = (".gitattributes", ".gitignore")
COMMIT = re.compile(r"[0-9a-f]{40}")
# Left from another model, these would be loaded with the new weights.
READ_BY_LOADERS = re.compile(
    r".*config\.(json|yaml)|(special_tokens_map|added_tokens|params|modules|metadata|io)\.json|chat_template\..*"
    r"|.*\.(jinja|model|spm)|merges\.txt|latest_checkpointed_iteration\.txt|\.metadata"
)


def canonical(location: str) -> str:
    repository, branch = parse_hub_name(location.removeprefix(HUB_SCHEME))
    if branch and COMMIT.fullmatch(branch):
        raise BadInputError(f"The destination {location} names a commit. Name a branch.")
    name = repository if branch in (None, "main") else f"{repository}@{branch}"
    return HUB_SCHEME + name


class HubDestination(Destination):
    def __init__(self, job: Job, location: str, home: Staging) -> None:
        super().__init__(job, location, home)
        self._repository = Repository(job.storage, *parse_hub_name(location.removeprefix(HUB_SCHEME)))
        self._head: str | None = None
        self._card = b""
        self._plan: Plan | None = None
        self._title = ""
        self._attempted: Record | None = None

    def adapt(self, blueprint: Blueprint) -> Blueprint:
        draft, recipe = blueprint.draft, self._job.recipe
        self._require_other_than("source", recipe.source, draft.source.folder.location)
        if draft.adapter and recipe.lora:
            self._require_other_than("adapter", recipe.lora, draft.adapter.location)
        blueprint, self._card = with_model_card(self._job, blueprint, self._repository.name)
        self._plan, self._title = blueprint.plan, f"Add a {blueprint.draft.target.name} checkpoint made by ckptflow"
        return blueprint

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
        folder = self._job.storage.outputs.open(f"{HUB_SCHEME}{self._repository.name}@{head}")
        return Record.read(folder), {name: file for name, file in folder.walk().items() if name not in GIT_FILES}

    def _stamp(self, file: File) -> str:
        return file.identity

    def require_access(self) -> None:
        self._repository.require_write_access()

    def prepare(self, staging: Staging, reused: Collection[str]) -> None:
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
                self._repository.commit([], {}, self.content, self._head, "Start the branch empty")
                self.look()

    def _doomed(self, wanted: Collection[str]) -> set[str]:
        """Pictures, papers and the like stay."""
        ours = self.record.files if self.record else {}
        return {
            name for name in super()._doomed(wanted) if name in ours or _belongs_to_a_model(name.rpartition("/")[2])
        }

    def is_intact(self, name: str, recorded: RecordedFile, advance: Callable[[int], None]) -> bool:
        if name == CARD and self._plan and self.holds(self._plan):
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
        files, advance = job.storage.join(staged).walk(), partial(job.advance, "upload")
        sent = map_in_threads(lambda name: self._repository.send(name, files[name], advance), names, SENDERS, job.stop)
        record = self._stamped(record, {addition.path_in_repo: f"sha256:{sha256_of(addition)}" for addition in sent})
        if not self._has_landed(record):
            self._catch_up(record.files.keys() - staged.keys())
            self._commit(record, sent, self._doomed(record.files), self._title)
        self.is_published = True

    def write_record(self, record: Record) -> None:
        self._commit(self._stamped(record, {}), [], (), "Update the report of ckptflow")

    def _has_landed(self, record: Record) -> bool:
        """Whether a commit went through whose answer was lost."""
        if not self.is_publishing:
            return False
        found, content = self._read()
        return found is not None and found == self._attempted != self.record and content.keys() >= record.files.keys()

    def _catch_up(self, kept: Collection[str]) -> None:
        """Sending takes long, and the commit must name the present head."""
        if not self._job.recipe.overwrite:
            self.require_unchanged()
            return
        before = self._stamps(self.content)
        self.look()
        now = self._stamps(self.content)
        if any(now.get(name) != before[name] for name in kept):
            raise BadInputError(f"Something else wrote to {self} during the job. Run the job again.")

    def _commit(self, record: Record, sent: list[Addition], deleted: Collection[str], title: str) -> None:
        assert self._head
        self.home.confirm_lock()
        self.is_publishing, self._attempted = True, record
        try:
            self._repository.commit(sent, {RECORD: record.render()}, deleted, self._head, title)
        except BadInputError as error:
            if self._read()[0] == record != self.record:
                return
            raise (TransientError(str(error)) if isinstance(error, BranchMovedError) else error) from None


def _belongs_to_a_model(name: str) -> bool:
    return bool(
        WEIGHTS.search(name) or TOKENIZER.match(name) or LICENCE_FILE.fullmatch(name) or READ_BY_LOADERS.fullmatch(name)
    )
