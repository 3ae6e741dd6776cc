"""What every family declares, held against transformers and against the design."""

import re
from collections import Counter
from pathlib import Path

import pytest
import transformers

from ckptflow.families.common.hugging_face import HUGGING_FACE
from ckptflow.families.common.registry import all_families, model_of, portable_model
from ckptflow.formats.megatron.names import IN_MEMORY, TORCH_DIST
from ckptflow.model.blocks.base import Part

ROOT = Path(__file__).parents[2]
IN_TRANSFORMERS = [each.model_type for each in all_families() if not (each.needs_code or each.runs_as)]


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_a_config_that_states_nothing_is_read_as_transformers_fills_it_in(model_type):
    filled = transformers.AutoConfig.for_model(model_type).to_dict()
    assert model_of({"model_type": model_type}).facts.differences(portable_model(filled).facts) == {}


@pytest.mark.parametrize("model_type", [each.model_type for each in all_families()])
def test_every_naming_stores_every_part_once(model_type):
    model = model_of(
        {
            "model_type": model_type,
            "num_hidden_layers": 6,
            "n_routed_experts": 8,
            "num_experts": 8,
            "num_local_experts": 8,
        }
    )
    held = []
    for naming in (HUGGING_FACE, TORCH_DIST, IN_MEMORY):
        bounds = list(naming.bind(model))
        assert len({bound.name for bound in bounds}) == len(bounds)
        held.append(Counter(role for bound in bounds for roles in bound.roles() for role in roles))
    assert held[0] == held[1] == held[2]
    assert set(held[0].values()) == {1}


def test_a_part_cannot_be_declared_without_its_partition():
    with pytest.raises(TypeError, match="partition"):
        Part("in_proj", (8, 8))


def test_no_format_and_no_step_asks_for_a_family_by_name():
    names = "|".join(each.model_type for each in all_families() if each.model_type not in ("llama", "mistral"))
    files = [file for folder in ("formats", "pipeline") for file in (ROOT / folder).rglob("*.py")]
    files.remove(ROOT / "formats" / "training" / "torchtitan.py")  # it lists the models that torchtitan has
    assert [file.name for file in files if re.search(rf'"({names})"', file.read_text())] == []
