"""What was checked, what was not, and what was left out. It is stored in `ckptflow.json`."""

from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import BaseModel

from ..hazards import Hazard
from ..model import Dropped

Level = Literal["none", "bytes", "logits", "native"]

MODEL_LEVELS: tuple[Level, ...] = ("logits", "native")
NOT_CHECKED: dict[Level, list[str]] = {
    "none": ["The output was not read back."],
    "bytes": ["The output was read back by ckptflow's own reader, and not loaded in the framework that owns it."],
}


class Check(BaseModel):
    name: str
    detail: str


class LayerError(BaseModel):
    """How far the output of one layer, or the logits, lies from the source's, relative to its size.

    `error` and `native` are against the source after any cast. `rounding` is what that cast itself changes.
    """

    name: str
    error: float
    rounding: float | None = None
    native: float | None = None


class QuantisationErrors(BaseModel):
    """Of some values: the largest, their sum, and the largest as a share of its bound."""

    largest: float = 0.0
    total: float = 0.0
    closest: float = 0.0


class TaskCost(BaseModel):
    name: str
    seconds: float
    bytes: int


class Evidence(BaseModel):
    """What checks established. It is small, so that another machine can send it."""

    checks: list[Check] = []
    not_checked: list[str] = []
    warnings: list[str] = []
    hazards: list[Hazard] = []
    device: str | None = None
    layers: list[LayerError] = []


class Report(BaseModel):
    """`checks` holds only checks that ran and passed. `dropped` maps each rule to the tensors or files it left out.

    `allowed` names the hazards that the job met and its recipe accepted. Their causes are among the warnings.
    """

    level: Level
    checks: list[Check]
    not_checked: list[str]
    dropped: dict[str, list[str]]
    warnings: list[str]
    allowed: list[str] = []
    device: str | None = None
    layers: list[LayerError] = []
    tasks: list[TaskCost] = []

    @classmethod
    def of(cls, level: Level, checks: list[Check], dropped: Iterable[Dropped], warnings: Iterable[str]) -> "Report":
        by_rule: dict[str, list[str]] = {}
        for item in dropped:
            by_rule.setdefault(item.rule, []).append(item.name)
        limits = NOT_CHECKED.get(level, [])
        return cls(level=level, checks=checks, not_checked=[*limits], dropped=by_rule, warnings=[*warnings])

    def accept(self, hazards: Iterable[Hazard]) -> "Report":
        for name, cause in dict.fromkeys(hazards):
            self.allowed = sorted({*self.allowed, name})
            self.warnings.append(f"Allowed as {name}: {cause}")
        return self

    def add(self, evidence: Evidence) -> None:
        self.accept(evidence.hazards)
        self.checks += evidence.checks
        self.not_checked += evidence.not_checked
        self.warnings += evidence.warnings
        self.layers += evidence.layers
        self.device = evidence.device or self.device

    def covers(self, level: Level) -> bool:
        return get_args(Level).index(self.level) >= get_args(Level).index(level)
