"""Each rank file has the tensors that Core 0.21 holds on that rank, once it has loaded the model from torch_dist."""

import pytest

from ckptflow.families.common.registry import family, model_of
from ckptflow.formats.parallel_sizes import allowed_sizes
from support import current
from support.jobs import made, run
from support.models import read_json
from support.oracles import bridge_failures
from support.sampling import sampled

pytestmark = pytest.mark.conformance

# Each size is the largest that the model allows, up to this. At TP 4, most have fewer key/value heads than ranks.
LAYOUTS = {"staged": {"tp": 2, "pp": 2, "ep": 2, "etp": 1}, "wide": {"tp": 4, "pp": 1, "ep": 2, "etp": 2}}
CASES = sampled((name, layout) for name in current.CASES for layout in LAYOUTS)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    lines = {}
    for name, layout in CASES:
        hf, work = current.case(name) / "hf", tmp_path_factory.mktemp(name)
        allowed = allowed_sizes(model := model_of(read_json(hf / "config.json")))
        sizes = {axis: max(size for size in own if size <= LAYOUTS[layout][axis]) for axis, own in allowed.items()}
        options = sizes | {"vocab_multiple": 1, "validate": "none", "allow": "different-arithmetic"}
        run(hf, work / "ranks", to="megatron-ranks", **options)
        grouped = str(family(model.family).megatron.is_hybrid).lower()
        lines[name, layout] = [made(hf, work / "bridge", to="bridge", **options), "--hf", hf, work / "ranks"]
        lines[name, layout] += [f"--set=moe_grouped_gemm={grouped}", *(f"--{axis}={n}" for axis, n in sizes.items())]
    return bridge_failures(lines, "rank_files.py")


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_rank_files_hold_what_core_holds(failures, case):
    assert not failures[case], failures[case]
