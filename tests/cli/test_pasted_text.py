"""A character that cannot be seen is named with its line, and text that means to have one is read as it is."""

import pytest
from pydantic import ValidationError

from ckptflow import BadInputError, Recipe
from ckptflow.containers import json_text, yaml_text
from ckptflow.pipeline.recipe.job_files import read_recipes
from ckptflow.storage import Storage
from ckptflow.storage.opening import open_location

UNSEEN = {
    "\xa0": "no-break space",
    "\u202f": "narrow no-break space",
    "\u3000": "ideographic space",
    "\u200b": "zero width space",
    "\xad": "soft hyphen",
    "\x1b": "control character",
}
JOBS = "defaults:\n  {}\n  layers: 2\njobs:\n  - destination: out\n"
LINES = ["source:?model", "?source: model", "source: model?", "source?: model", "source: ?model", "source: a?# b"]


def read_jobs(content, tmp_path):
    (path := tmp_path / "jobs.yaml").write_bytes(content)
    return read_recipes(path)


@pytest.mark.parametrize("character", UNSEEN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_in_yaml(tmp_path, character, encoding):
    for line in [*LINES, "?\n  source: model"]:
        content = JOBS.format(line.replace("?", character)).replace("\n", "\r\n").encode(encoding)
        with pytest.raises(BadInputError, match=f"line 2, has an? {UNSEEN[character]}"):
            read_jobs(content, tmp_path)
        with pytest.raises(BadInputError, match=f"line 2, has an? {UNSEEN[character]}"):
            yaml_text.parse_mapping(content, "hparams.yaml")


@pytest.mark.parametrize("character", [character for character in UNSEEN if character != "\x1b"])
@pytest.mark.parametrize("line", ['?"a": "b"', '"a":?"b"', '"a?": "b"', '"a": "?b"', '"a": 1?'])
def test_in_a_config(character, line):
    with pytest.raises(BadInputError, match=f"line 2, has an? {UNSEEN[character]}"):
        json_text.parse_config(f"{{\n{line.replace('?', character)}\n}}".encode(), "config.json")


def test_curly_quotes(tmp_path):
    with pytest.raises(BadInputError, match="line 2, has a left double quotation mark"):
        read_jobs(JOBS.format("source: \u201cmodel\u201d").encode(), tmp_path)
    with pytest.raises(BadInputError, match="line 1, has a left double quotation mark"):
        json_text.parse_config("{\u201ca\u201d: 1}".encode(), "config.json")


def test_prose_comments_and_names_keep_theirs(tmp_path):
    prose = ["Bonjour\xa0!", "\u0645\u06cc\u200c\u062e", "\xa0", "10\u202fAM", "it\u2019s", "ok \u2764\ufe0f"]
    listed = ", ".join(f'"{text}"' for text in prose)
    assert json_text.parse_config(f'{{"a": [{listed}]}}'.encode(), "config.json") == {"a": prose}
    assert yaml_text.parse_mapping(yaml_text.render({"a": prose}), "hparams.yaml") == {"a": prose}
    (recipe,) = read_jobs(JOBS.format("source: my\xa0model  # note:\xa0x\u200b").encode(), tmp_path)
    assert recipe.source == "my\xa0model"


@pytest.mark.parametrize(
    "options",
    [{"destination": "out\xa0"}, {"destination": "out\xa0--direct"}, {"to": "h\u200bf"}, {"exclude": ["\u200b*.md"]}],
)
def test_in_an_option(options):
    with pytest.raises(ValidationError, match=r"it has a .* space \(U\+"):
        Recipe(**{"source": "model", "destination": "out"} | options)


@pytest.mark.parametrize("location", ["/no\xa0model", "org/no\xa0model", "hf://org/no\xa0model"])
def test_in_a_location_that_is_not_found(tmp_path, location):
    with pytest.raises(BadInputError, match="no-break space"):
        open_location(Storage(tmp_path), location)
