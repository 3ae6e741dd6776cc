"""What was checked, what was not, and what was left out. It is stored in `ckptflow.json`."""

from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import BaseModel

from ..models import Dropped

Level = Literal["none", "bytes"]

NOT_CHECKED: dict[Level, list[str]] = {
    "none": ["The output was not read back."],
    "bytes": ["The output was read back by ckptflow's own reader, and not loaded in the framework that owns it."],
}


class Check(BaseModel):
    name: str
    detail: str


class Report(BaseModel):
    """`checks` holds only checks that ran and passed. `dropped` maps each rule to the tensors or files it left out."""

    level: Level
    checks: list[Check]
    not_checked: list[str]
    dropped: dict[str, list[str]]
    warnings: list[str]

    @classmethod
    def of(cls, level: Level, checks: list[Check], dropped: Iterable[Dropped], warnings: Iterable[str]) -> "Report":
        by_rule: dict[str, list[str]] = {}
        for item in dropped:
            by_rule.setdefault(item.rule, []).append(item.name)
        return cls(level=level, checks=checks, not_checked=[*NOT_CHECKED[level]], dropped=by_rule, warnings=[*warnings])

    def covers(self, level: Level) -> bool:
        return get_args(Level).index(self.level) >= get_args(Level).index(level)
