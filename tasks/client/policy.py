"""How deployed jobs wait and give up. It is one Prefect variable, which `deploy` writes and the UI can edit."""

from typing import Literal

from prefect.variables import Variable
from pydantic import BaseModel, Field, ValidationError

from ...errors import BadInputError

VARIABLE = "ckptflow_policy"


class Policy(BaseModel):
    """Waits are in seconds. `secrets` maps an environment variable to the name of a Secret block."""

    format_version: Literal[1] = 1
    gpu_wait: float = Field(default=600, ge=0)
    without_gpu: Literal["fail", "cpu"] = "fail"
    share_wait: float = Field(default=120, ge=0)
    crash_retries: int = Field(default=3, ge=0)
    secrets: dict[str, str] = {}

    @classmethod
    def load(cls) -> "Policy":
        try:
            return cls.model_validate(Variable.get(VARIABLE, default={}))
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"])) or "its value"
            raise BadInputError(
                f"Correct or delete the Prefect variable {VARIABLE}: {field}: {fault['msg']}."
            ) from None

    def store(self) -> None:
        Variable.set(VARIABLE, self.model_dump(), overwrite=True)
