"""The form's fields: what they take, what they are called, and what a run is named."""

import re

import pytest
from prefect.utilities.names import generate_slug
from prefect.utilities.schema_tools import validate

from ckptflow import Recipe
from ckptflow.deployments import form
from ckptflow.flows.convert import convert
from ckptflow.flows.watch import watch_releases
from ckptflow.pipeline.recipe.form_words import blamed, in_form_words
from ckptflow.pipeline.recipe.locations import FIELDS, run_name
from ckptflow.tasks.client.names import is_made_up
from ckptflow.watch.definition import make_watch

TEXTS = {name: f"/{name}" for name in FIELDS} | {
    "layers": "0-2",
    "memory": "1GB",
    "max_shard_size": "2GB",
    "model_type": "llama",
    "checkpoint_name": "last",
}


def refusals(**fields):
    recipe = {"source": "/a", "destination": "/b"} | fields
    return [error.message for error in validate({"recipe": recipe}, form.schema(convert))]


def test_no_field_shows_a_pattern():
    assert not any("pattern" in field for field in form.schema(convert)["definitions"]["Recipe"]["properties"].values())
    for name in TEXTS.keys() & form.SHAPES.keys():
        assert refusals(**{name: "first 2"}) == [f"{form.SHAPES[name].expected!r} was expected"]
    assert refusals(destination="/one\n/two")
    watch = {"name": "w", "sources": [], "recipes": [], "max_size": "lots"}
    (error,) = validate({"watch": watch}, form.schema(watch_releases))
    assert "A size such as" in error.message


@pytest.mark.parametrize(
    ("location", "is_readable", "is_whole"),
    [
        ("https://huggingface.co/org/name/tree/dev", True, True),
        ("org/name/sub@dev", True, False),
        ("https://example.com/org/name", False, False),
        ("./name", False, False),
    ],
)
def test_the_form_takes_the_locations_that_a_worker_does(location, is_readable, is_whole):
    assert [not refusals(**{name: location}) for name in ("source", "destination")] == [is_readable, is_whole]


def test_spaces_and_line_breaks_around_any_text_are_trimmed(tmp_path):
    padded = {name: f" {text}\t\r\n" for name, text in TEXTS.items()} | {"exclude": ["*.bak\n"]}
    assert (refusals(**padded), Recipe(**padded)) == ([], Recipe(**TEXTS, exclude="*.bak"))
    blank = dict.fromkeys(TEXTS, "\n") | {"source": "/a", "destination": "/b"}
    assert (refusals(**blank), Recipe(**blank)) == ([], Recipe(source="/a", destination="/b"))
    watch = make_watch("w", [" /runs\n"], [{"destination": " /out/{revision}\n"}])
    assert (watch.sources, watch.recipes) == (["/runs"], [{"destination": "/out/{revision}"}])
    (meant := tmp_path / "model ").mkdir()
    assert Recipe(source=str(meant), destination="/b").source == str(meant)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("Pass --overwrite to replace it.", "Switch on Overwrite to replace it."),
        ("Leave out --old-rotary-layout.", "Switch off Old rotary layout."),
        (
            "It allows --tp 1, 2, or --pp 3 --last-stage-layers 1.",
            "It allows TP 1, 2, or PP 3 and Last stage layers 1.",
        ),
        (
            "--layers cannot cut it, but --include would.",
            "The field Layers cannot cut it, but the field Include would.",
        ),
        ("--set a is kept. Add --set b=1.", "The config change a is kept. Add the config change b=1."),
        ("It is cut. --tokenizer /a/b has no file.", "It is cut. Tokenizer /a/b has no file."),
        ("Else use --to bridge, or give --dtype.", "Else set Format to bridge, or set Data type."),
        ("Give it with --config or --base.", "Give it with the field Config or the field Base."),
        ("Leave it with --exclude 'a b*'.", "Leave it with Exclude set to 'a b*'."),
        ("So pass --allow non-finite --allow no-tokenizer.", "So set Allow to non-finite and no-tokenizer."),
        (
            "Give --trust-remote-code --tokenizer-type at /a/--tp.",
            "Give --trust-remote-code --tokenizer-type at /a/--tp.",
        ),
    ],
)
def test_advice_names_fields(flags, words):
    assert in_form_words(flags) == words


def test_every_option_has_a_title_and_a_location_its_field():
    flags = " ".join(f"--{name.replace('_', '-')}" for name in Recipe.model_fields)
    assert re.findall(r"--\S+", in_form_words(flags)) == []
    assert blamed("/m/out is no folder.", {"source": "/m", "destination": "/m/out"}).startswith("Destination: ")


@pytest.mark.parametrize(
    ("source", "destination", "release", "name"),
    [
        ("/runs/a/step-2", "/out/b/step-2", None, "a/step-2 to b/step-2"),
        ("/runs/a/step-2", "/out/a/step-2", None, "a/step-2 to out/a/step-2"),
        ("hf://org/name@dev", "s3://bucket/name", None, "org/name to bucket/name"),
        ("/runs/a/step-2", "/out/a/step-2/tp2", "a step-2", "a step-2 to tp2"),
    ],
)
def test_a_runs_name_tells_its_two_ends_apart(source, destination, release, name):
    assert run_name(Recipe(source=source, destination=destination), release) == name


@pytest.mark.parametrize(
    ("message", "is_from_the_form"),
    [(None, False), ("Run from the Prefect UI", False), ("Flow run scheduled", False), ("", True), ("Again", True)],
)
def test_only_a_name_that_prefect_made_up_is_replaced(message, is_from_the_form):
    def verdicts(*names):
        return {is_made_up(name, lambda: message) for name in names}

    assert verdicts("Tasty-Zebra") == {True}
    assert verdicts("tiny-llama", *(generate_slug(2) for _ in range(200))) == {not is_from_the_form}
    assert verdicts("nightly-run", "Llama-Test", "my run", "small-llama-2", "big-model") == {False}
