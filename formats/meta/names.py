"""What Meta's code calls each tensor, and how it cuts each over ranks."""

from ...model import Architecture, Naming, Rule
from ...model.rotary import PairedRule
from .. import plain_llama
from ..parallel_sizes import COLUMNS, COPY, ROWS, Partition

TITLE = "Meta's format"
TOKENIZER = "tokenizer.model"
EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
FOR_LLAMA_2 = "meta_llama_2"  # a setting: the source was for Llama 2's code, and not for Llama 3's

PARTITIONS = dict.fromkeys(("wq", "wk", "wv", "w1", "w3", "output", "tok_embeddings"), ROWS)
PARTITIONS |= dict.fromkeys(("wo", "w2"), COLUMNS) | dict.fromkeys(("attention_norm", "ffn_norm", "norm"), COPY)


def _rules(architecture: Architecture) -> list[Rule]:
    plain_llama.refuse_misfits(architecture, plain_llama.misfits(architecture, plain_llama.NAMEABLE), TITLE)
    rules = [Rule(EMBEDDING, ("embedding",)), Rule("norm.weight", ("final_norm",)), Rule(HEAD, ("head",))]
    for rule in plain_llama.layer_rules(""):
        is_rotated = rule.modules[0] in ("query", "key")
        rules.append(PairedRule(rule.name, rule.modules, head_dim=architecture.head_dim) if is_rotated else rule)
    return rules


NAMING = Naming("Meta", _rules)


def partition_of(name: str, by_columns: bool) -> Partition:
    """A tensor that is not Meta's is left as rank 0 has it, to be refused by name."""
    module = name.removesuffix(".weight").rpartition(".")[2]
    return COLUMNS if name == EMBEDDING and by_columns else PARTITIONS.get(module, COPY)
