"""A watch's marks, in Prefect variables. Those hold 5,000 characters and have no compare-and-swap.

So no page is ever changed. A writer adds new pages and then deletes those that it has copied into them, and the marks
are the union of all pages: ticks that overlap can store a mark twice, but never lose one.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal
from uuid import uuid4

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import VariableCreate
from prefect.exceptions import ObjectNotFound
from pydantic import BaseModel, ValidationError

from ...errors import BadInputError
from .runs import PAGE

MARKS_PER_PAGE = 50  # of at most 85 characters


class Page(BaseModel):
    format_version: Literal[1] = 1
    marks: list[str]


class Ledger:
    def __init__(self, client: SyncPrefectClient, watch: str) -> None:
        self._client, self._watch = client, watch
        self._prefix = f"ckptflow_watch_{watch.replace('-', '_')}_"
        self._tag = f"ckptflow-watch-{watch}"

    def read(self) -> set[str]:
        return {mark for page in self._pages().values() for mark in page.marks}

    def add(self, marks: set[str]) -> None:
        pages = self._pages()
        if not (new := marks.difference(*(page.marks for page in pages.values()))):
            return
        partial = {name: page for name, page in pages.items() if len(page.marks) < MARKS_PER_PAGE}
        # `made` needs its `for`. `begun` goes last: it says that the whole back catalogue has been noted.
        merged = sorted(
            new.union(*(page.marks for page in partial.values())),
            key=lambda mark: (mark.startswith("begun"), not mark.startswith("for")),
        )
        for start in range(0, len(merged), MARKS_PER_PAGE):
            value = Page(marks=merged[start : start + MARKS_PER_PAGE]).model_dump()
            self._client.create_variable(VariableCreate(name=self._prefix + uuid4().hex, value=value, tags=[self._tag]))
        self._delete(list(partial))

    def clear(self) -> None:
        self._delete([name for name, _ in self._variables()])

    def _delete(self, names: list[str]) -> None:
        for name in names:
            with suppress(ObjectNotFound):
                self._client.delete_variable_by_name(name)

    def _pages(self) -> dict[str, Page]:
        try:
            return {name: Page.model_validate(value) for name, value in self._variables()}
        except ValidationError:
            raise BadInputError(
                f"A Prefect variable tagged {self._tag} was edited, or written by a newer release. "
                f"Remove the watch {self._watch} and add it again."
            ) from None

    def _variables(self) -> Iterator[tuple[str, object]]:
        """The client's own `read_variables` can neither filter nor page."""
        offset = 0
        while True:
            query = {
                "variables": {"tags": {"all_": [self._tag]}},
                "sort": "CREATED_DESC",
                "limit": PAGE,
                "offset": offset,
            }
            found = self._client.request("POST", "/variables/filter", json=query).json()
            yield from ((variable["name"], variable["value"]) for variable in found)
            if len(found) < PAGE:
                return
            offset += PAGE // 2  # the halves overlap, since another tick may delete a page meanwhile
