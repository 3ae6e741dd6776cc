"""What Meta's code calls each tensor, and how it cuts each over ranks."""

from dataclasses import replace

from ...model.partition import COLUMNS, COPY, ROWS, Partition
from ...model.rules import ROTARY_PAIRS, modules
from .. import plain_llama

TITLE = "Meta's format"
TOKENIZER = "tokenizer.model"
EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
FOR_LLAMA_2 = "meta_llama_2"  # a setting: the source was for Llama 2's code, and not for Llama 3's

PARTITIONS = dict.fromkeys(("wq", "wk", "wv", "w1", "w3", "output", "tok_embeddings"), ROWS)
PARTITIONS |= dict.fromkeys(("wo", "w2"), COLUMNS) | dict.fromkeys(("attention_norm", "ffn_norm", "norm"), COPY)


RULES = [
    *modules("embedding", tokens="tok_embeddings"),
    *(
        replace(rule, steps=(ROTARY_PAIRS,)) if rule.parts[0] in ("query", "key") else rule
        for rule in plain_llama.layer_rules("")
    ),
    *modules("head", norm="norm", tokens="output"),
]
NAMING = plain_llama.naming(TITLE, RULES)


def partition_of(name: str, by_columns: bool) -> Partition:
    """A tensor that is not Meta's is left as rank 0 has it, to be refused by name."""
    module = name.removesuffix(".weight").rpartition(".")[2]
    return COLUMNS if name == EMBEDDING and by_columns else PARTITIONS.get(module, COPY)
