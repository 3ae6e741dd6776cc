from pathlib import Path
from typing import get_args

import pytest
from pydantic import ValidationError

from ckptflow import Recipe
from ckptflow.formats import WRITERS
from ckptflow.pipeline.recipe import FormatName, parse_size
from ckptflow.transforms.select.layers import parse_selection


@pytest.mark.parametrize(
    ("text", "size"),
    [("5GB", 5 * 10**9), ("5gb", 5 * 10**9), ("1.5 GiB", 3 << 29), ("128M", 128 * 10**6), ("4096", 4096)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(("unit", "factor"), [("kB", 10**3), ("GB", 10**9), ("T", 10**12), ("Gi", 2**30), (" b", 1)])
def test_a_fraction_of_a_unit_is_exact(unit, factor):
    for count in range(100, 1100):
        assert parse_size(f"{count / 100}{unit}") == count * factor // 100


@pytest.mark.parametrize(
    ("selection", "layers"), [(3, [0, 1, 2]), ("3", [0, 1, 2]), ("3-3", [3]), ("0-2, 31", [0, 1, 2, 31])]
)
def test_layer_selections(selection, layers):
    assert [layer for run in parse_selection(selection) for layer in run] == layers


@pytest.mark.parametrize(
    "options",
    [
        *({"layers": bad} for bad in (0, -1, "", "2-1", "1,1", "3,1", "a", "1.5", "1 2", True)),
        *({"memory": bad} for bad in ("0", "-1MB", "lots", "1,5GB", "1 000MB", "5GB each", "5Gbit", "0.1", "1e3", "")),
        {"tp": 0},
        {"to": "onnx"},
        {"dtype": "int8"},
        {"validate": "all"},
        {"cache_dir": "/tmp"},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        Recipe(source="a", destination="b", **options)


def test_a_recipe_survives_json():
    recipe = Recipe(source=Path("a"), destination="b", layers="4", memory=1000, validate="none", to="megatron")
    assert (recipe.source, recipe.layers, recipe.memory, recipe.validate) == ("a", 4, "1000", "none")
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe


def test_every_format_can_be_chosen():
    assert set(get_args(FormatName)) == set(WRITERS)
