import sys

from prefect import flow

import ckptflow


@flow
def evaluate(checkpoint: str) -> int:
    return ckptflow.inspect(checkpoint).parameters  # your evaluation goes here


@flow
def convert_and_evaluate(source: str, destination: str) -> int:
    recipe = ckptflow.Recipe(source=source, destination=destination, dtype="bf16")
    result = ckptflow.convert(recipe, submit=True)  # without submit, it runs in this process
    return evaluate(result.destination)


if __name__ == "__main__":
    print(convert_and_evaluate(*sys.argv[1:]))
