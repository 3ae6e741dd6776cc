"""Plans a `consolidated.NN.pth` per rank, and the `params.json` beside them."""

from ...containers import json_text
from ...containers.torch import torch_layout
from ...errors import BadInputError, some
from ...families.common.hugging_face import by_name
from ...model import Checkpoint, Facts, Layout, Role
from ...tensors import whole_file
from .. import plain_llama
from ..base import Files, Output, TargetOptions
from ..files import side_files
from ..files.carried import CARRIED
from ..files.side_files import PARAMS
from ..load_line import for_python
from . import params_json
from .names import EMBEDDING, FOR_LLAMA_2, HEAD, NAMING, TITLE, TOKENIZER, partition_of


def plan(checkpoint: Checkpoint[Role], options: TargetOptions) -> Output:
    facts, ranks = checkpoint.known_model.facts, options.layout.tp
    plain_llama.writable(checkpoint, TITLE, (), scaling_fits=facts.rope_scaling == params_json.SCALED_ROPE)
    is_old = checkpoint.settings.get(FOR_LLAMA_2, facts.vocab_size in params_json.SENTENCEPIECE_VOCABULARIES)
    for_llama_2 = is_old and not facts.rope_scaling
    _check_layout(facts, options.layout)

    tensors = by_name(checkpoint, NAMING).tensors
    tensors.setdefault(HEAD, tensors[EMBEDDING])
    shards: Files = {}
    for rank in range(ranks):
        own = {name: partition_of(name, for_llama_2).shard(tensor, rank, ranks) for name, tensor in tensors.items()}
        shards[f"consolidated.{rank:02d}.pth"] = torch_layout.layout(own)
    params = params_json.write(facts, for_llama_2=for_llama_2)
    beside: Files = {PARAMS: [json_text.render(params)]}
    warnings = []
    if tokenizer := checkpoint.side_files.get(TOKENIZER):
        beside[TOKENIZER] = [whole_file(tokenizer)]
    else:
        warnings.append(f"The source has no {TOKENIZER}, so the output has none. Meta's code needs one to read text.")
    code = "Llama 3" if not for_llama_2 else "Code Llama" if "rope_theta" in params else "Llama 2"
    how_to_load = f"Meta's {code} code with ckpt_dir={for_python()}, under torchrun --nproc_per_node {ranks}"
    return Output([shards, beside, *side_files.plan(checkpoint, f"{CARRIED}/")], how_to_load, tuple(warnings))


def _check_layout(facts: Facts, layout: Layout) -> None:
    sizes = {name: facts[name] for name in ("num_key_value_heads", "intermediate_size", "vocab_size")}
    if uneven := [f"{name} = {size}" for name, size in sizes.items() if size % layout.tp]:
        counts = range(1, facts.num_key_value_heads + 1)
        allowed = ", ".join(str(count) for count in counts if not any(size % count for size in sizes.values()))
        raise BadInputError(
            f"TP {layout.tp} does not divide {some(uneven)}. As meta, this model allows --tp {allowed}."
        )
