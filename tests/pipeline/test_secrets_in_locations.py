"""A location that holds a secret is refused at every entry, before Prefect sees it, and is not echoed."""

import pytest
from prefect.utilities.schema_tools.validation import ValidationError, validate

import ckptflow
from ckptflow import BadInputError, Recipe
from ckptflow.cli.app import run
from ckptflow.deployments import form
from ckptflow.flows.convert import convert
from ckptflow.flows.helpers import write_share
from ckptflow.flows.watch import watch_releases
from ckptflow.pipeline.recipe.locations import FIELDS

MARK = "Hidden"
PLAIN = {"source": "/a", "destination": "/b"}
WATCH = {"name": "w", "sources": ["/a"], "recipes": [{"destination": "/b/{revision}"}]}
every_secret = pytest.mark.parametrize(
    "location",
    [
        "hf://Hidden@org/name",
        "s3://key:Hidden/x+y@bucket/model",
        "s3://bucket/model?X-Amz-Expires=60&X-Amz-Signature=Hidden",
        "https://bucket.s3.example/model?AWSAccessKeyId=a&Signature=Hidden",
        "https://account.blob.example/model?sv=2024&sig=Hidden",
        "https://Hidden@huggingface.co/org/name",
        f"hf://org/name@hf_Hidden{'x' * 28}",
    ],
)


@every_secret
@pytest.mark.parametrize(
    "line",
    [
        "convert {} b --submit",
        "convert a b --lora={} --json",
        "convert {} b --direct",
        "inspect {}",
        "diff {} b",
        "run jobs.yaml --submit",
        "run list.yaml",
        "watch add w {} --destination /b/{{revision}}",
        "watch add w /a --destination /b/{{revision}} --staging {}",
        "watch add w /a --overwrite --destination {}",
        "compat model_truncator --input {} --output b",
    ],
)
def test_commands(line, location, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.yaml").write_text(f"- {{source: '{location}', destination: b}}")
    (tmp_path / "list.yaml").write_text(f"- {{source: a, destination: ['{location}']}}")
    assert run(line.format(location).split()) == 2
    printed = "".join(capsys.readouterr())
    assert ("cannot hold user:password@" in printed, MARK in printed) == (True, False)


@every_secret
def test_python_and_the_flows(location):
    unchecked = Recipe(**PLAIN).model_copy(update={"source": location})
    for enter in (
        lambda: Recipe(source=location),
        lambda: ckptflow.convert(unchecked, submit=True),
        lambda: convert(unchecked),
        lambda: convert(recipe=PLAIN | {"config": location}),
        lambda: convert.with_options(retries=1)(PLAIN | {"source": location}),
        lambda: watch_releases(WATCH | {"sources": [location]}),
        lambda: watch_releases(WATCH | {"recipes": [{"destination": location}]}),
    ):
        with pytest.raises(BadInputError, match=f"^(?!.*{MARK})A location cannot hold"):
            enter()


@every_secret
def test_the_schemas_of_the_deployments(location):
    for flow, parameters in (
        *((convert, {"recipe": PLAIN | {name: location}}) for name in FIELDS),
        (write_share, {"recipe": PLAIN | {"source": location}}),
        (watch_releases, {"watch": WATCH | {"sources": [location]}}),
        (watch_releases, {"watch": WATCH | {"recipes": [{"lora": location}]}}),
    ):
        with pytest.raises(ValidationError, match=f"^(?!.*{MARK}).*without a password"):
            validate(parameters, form.schema(flow), raise_on_error=True, ignore_required=flow is write_share)


@pytest.mark.parametrize(
    "location",
    [
        "hf://org/name@refs/pr/7",
        "s3://bucket/me@work/12:30/run?lr=3",
        "/runs/me@work/12:30/what?",
        "https://huggingface.co/org/name/resolve/main/a.nemo?download=true",
    ],
)
def test_other_locations_may_have_the_same_signs(location):
    recipe = Recipe(source=location, destination="/b")
    for fields in (PLAIN | {"source": location}, recipe.model_dump(mode="json", exclude_none=True)):
        assert validate({"recipe": fields}, form.schema(convert)) == []
