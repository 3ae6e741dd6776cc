"""`ckptflow up`, `deploy` and `worker`."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, validators

from ...errors import BadInputError
from ..options import DEFAULT_MACHINE, Machine
from ..terminal import print_rows

if TYPE_CHECKING:
    from ...deployments.register import Changes

NOT_NEGATIVE = Parameter(validator=validators.Number(gte=0))
SECRET = re.compile(r"([A-Za-z_]\w*)=(?:secret/)?([a-z0-9-]+)", re.ASCII)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Service:
    """Settings that are kept on the server. One that is left out stays as it was.

    Parameters
    ----------
    cpu_limit
        The most runs at once in the whole CPU pool. 0, as at first, is no limit but that of its workers.
    gpu_limit
        The same for the GPU pool.
    gpu_wait
        Seconds that a job waits while no GPU worker is online. At first: 600.
    without_gpu
        What the job does after that wait. At first: fail.
    share_wait
        Seconds that a job waits for a busy pool to take a share or a preflight. At first: 120.
    crash_retries
        How often a job whose process was killed is retried. At first: 3.
    notify
        A notification block that hears of each job's end, such as slack-webhook/alerts; or none.
    secret
        VARIABLE=BLOCK gives every run a Secret block as an environment variable; VARIABLE=none ends that.
    """

    cpu_limit: Annotated[int | None, NOT_NEGATIVE] = None
    gpu_limit: Annotated[int | None, NOT_NEGATIVE] = None
    gpu_wait: Annotated[int | None, NOT_NEGATIVE] = None
    without_gpu: Literal["fail", "cpu"] | None = None
    share_wait: Annotated[int | None, NOT_NEGATIVE] = None
    crash_retries: Annotated[int | None, NOT_NEGATIVE] = None
    notify: str = ""
    secret: Annotated[list[str], Parameter(negative=())] = field(default_factory=list)

    def changes(self) -> "Changes":
        matches = [match for text in self.secret if (match := SECRET.fullmatch(text))]
        if len(matches) < len(self.secret):  # not echoed: it may be the secret itself
            raise BadInputError("--secret takes a variable and the name of a Secret block, as in HF_TOKEN=hf-token.")
        from ...deployments.register import Changes

        limits: dict[Any, int | None] = {"cpu": self.cpu_limit, "gpu": self.gpu_limit}
        policy = {name: getattr(self, name) for name in ("gpu_wait", "without_gpu", "share_wait", "crash_retries")}
        return Changes(
            limits={kind: limit for kind, limit in limits.items() if limit is not None},
            policy={name: value for name, value in policy.items() if value is not None},
            secrets={match[1]: match[2] for match in matches},
            notify=self.notify or None,
        )


UNCHANGED = Service()


def up(
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 4200,
    service: Service = UNCHANGED,
    machine: Machine = DEFAULT_MACHINE,
) -> None:
    """Start a Prefect server, a CPU worker and a GPU worker on this machine, until Ctrl-C.

    Parameters
    ----------
    host
        Where to listen. Beyond loopback, put a TLS proxy before it.
    port
        The port of the UI and the API. 0 takes a free one.
    """
    changes = service.changes()
    from ...deployments import stack

    machine.export()
    stack.run(host, port, changes, _say)


def deploy(*, service: Service = UNCHANGED) -> None:
    """Register the work pools and deployments on the Prefect server that PREFECT_API_URL names."""
    changes = service.changes()
    from ...deployments.register import register
    from ...tasks.client.connection import connect
    from ...tasks.client.policy import Policy
    from ...tasks.client.runs import CONVERT

    with connect() as client:
        pools, policy = register(client, changes), Policy.load()
    rows = [("Pool", f"{pool.name}: {pool.type}, limit {pool.concurrency_limit or 'none'}") for pool in pools]
    rows.append(("No GPU", f"wait {policy.gpu_wait:g} s, then {policy.without_gpu}"))
    rows.append(("Crashes", f"retried {policy.crash_retries} times"))
    rows += [("Secret", f"{name} from the block {block}") for name, block in policy.secrets.items()]
    print_rows(f"Deployed {CONVERT} to {client.api_url.netloc.decode()}.", rows)


def worker(
    pool: Literal["cpu", "gpu"],
    /,
    *,
    name: str | None = None,
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    machine: Machine = DEFAULT_MACHINE,
) -> None:
    """Join this machine to a work pool, until Ctrl-C.

    Parameters
    ----------
    pool
        cpu converts. gpu runs --validate logits and native, one job per GPU.
    name
        The worker's name in the UI. Default: the host, the pool and the process id.
    limit
        The most runs at once on a CPU worker. Default: 2.
    """
    from ...deployments.worker import work

    machine.export()
    work(pool, name, limit, _say)


def _say(message: str) -> None:
    print(message, flush=True)
