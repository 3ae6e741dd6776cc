"""Loads a Hugging Face folder in transformers and runs it. See runner.py for what it is asked and what it answers.

It may run in another environment, so it imports nothing from ckptflow.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers


def model_class(request: dict[str, Any]) -> Any:
    if not hasattr(transformers, request["class"]):
        sys.exit(f"transformers {transformers.__version__} has no {request['class']}")
    return getattr(transformers, request["class"])


def save(file: str, _module: Any, _inputs: Any, output: Any) -> None:
    values = output.values() if isinstance(output, dict) else output if isinstance(output, (tuple, list)) else [output]
    state = next((value for value in values if isinstance(value, torch.Tensor)), None)
    if state is not None and not Path(file).exists():
        np.save(file, state.float().cpu().numpy())


@torch.no_grad()
def run(request: dict[str, Any], device: str) -> dict[str, Any]:
    model, found = model_class(request).from_pretrained(
        request["checkpoint"],
        attn_implementation="eager",
        trust_remote_code=request["remote_code"],
        output_loading_info=True,
        **{"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": torch.float32},
    )
    if hasattr(model, "set_experts_implementation"):  # the others need a GPU, or sizes that are aligned
        model.set_experts_implementation("eager")
    for weight in model.state_dict().values():
        if weight.is_floating_point() and weight.dim() and not weight.sum().isfinite():
            weight.nan_to_num_(0.0, 0.0, 0.0)
    modules = dict(model.to(device, torch.float32).eval().named_modules())
    for number, name in enumerate(request["layers"]):
        if name in modules:
            modules[name].register_forward_hook(partial(save, f"{number}.npy"))
    ids = torch.tensor(request["tokens"], device=device)
    torch.manual_seed(0)
    output = model(**dict.fromkeys(request["inputs"], ids), **request["options"])
    save("logits.npy", None, None, getattr(output, "logits", output))
    return {"missing": sorted(found["missing_keys"]), "spare": sorted(found["unexpected_keys"])}


def free_on_gpus() -> list[int]:
    """None counts if this torch cannot compute on them, as with an old driver."""
    try:
        ones = [torch.ones(2, 2, device=f"cuda:{number}") for number in range(torch.cuda.device_count())]
        return [torch.cuda.mem_get_info(one.device)[0] for one in ones if (one @ one).all()]
    except (RuntimeError, AssertionError):
        return []


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    model_class(request)
    answer: dict[str, Any] = {"framework": f"transformers {transformers.__version__}"}
    if "checkpoint" not in request:
        answer["gpus"] = free_on_gpus()
    else:
        try:
            answer.update(run(request, request["device"]))
        except (MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            answer["fault"] = f"{type(error).__name__}: {error}"
    Path("answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
