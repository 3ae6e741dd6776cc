from prefect import flow
from prefect.events import DeploymentEventTrigger

import ckptflow


@flow(log_prints=True)
def evaluate(checkpoint: str) -> None:
    print(ckptflow.inspect(checkpoint).parameters, "parameters")  # your evaluation goes here


if __name__ == "__main__":
    completed = DeploymentEventTrigger(
        expect={"ckptflow.job.completed"}, parameters={"checkpoint": "{{ event.payload.destination }}"}
    )
    evaluate.serve(name="after-conversion", triggers=[completed])
