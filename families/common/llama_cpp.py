"""What a family says of itself to llama.cpp, and what llama.cpp calls the ways to split text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...model import Facts, Rule
from ...model.rules import ROTARY_PAIRS

# Those that llama.cpp has run. A family that is derived from one inherits its `Gguf`, which need not fit.
CONFIRMED = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma3_text", "phi3", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "gpt_oss"),
)


@dataclass(frozen=True)
class Gguf:
    """Only what differs from the plainest decoder."""

    architecture: str
    rules: Sequence[Rule] = ()  # they come first; their names are members of `gguf.MODEL_TENSOR`
    holds: str = ""  # a pattern for the further facts that llama.cpp's code for it computes
    rope_kinds: tuple[str, ...] = ("linear", "yarn")
    obstacles: Callable[[Facts], Mapping[str, object]] = lambda _facts: {}  # what it cannot follow, where that is true
    stripping_name: str = ""  # the model name for which llama.cpp drops the spaces after added tokens


def full_heads(facts: Facts) -> dict[str, bool]:
    is_other = facts.head_dim * facts.num_attention_heads != facts.hidden_size
    return {f"{facts.quote('head_dim')}, which is not hidden_size over the heads": is_other}


PAIRED_ROTARY = [
    Rule("attention", "ATTN_Q", ("query",), steps=(ROTARY_PAIRS,)),
    Rule("attention", "ATTN_K", ("key",), steps=(ROTARY_PAIRS,)),
]
EXPERTS = "num_experts(_per_tok)?|moe_intermediate_size|moe_layers"

PIECES, BYTES = "llama", "gpt2"  # the two kinds of vocabulary

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
BYTE_LEVEL = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> tuple[str]:
    return (rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(suffix: str, digits: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_BY_SCRIPT = (
    DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES,
)
# The patterns that split a text, one after the other, and whether a word in the vocabulary is taken without merging.
SPLITTERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((BYTE_LEVEL,), False),
    "smollm": ((DIGIT, BYTE_LEVEL), False),
    "qwen2": (_words(DIGIT), False),
    "llama-bpe": (_words(DIGITS), True),
    "dbrx": (_words(DIGITS), False),
    "deepseek-v3": (_BY_SCRIPT, False),
    "tekken": (_by_case("", DIGIT), True),
    "gpt-4o": (_by_case(f"{_SUFFIX}?", DIGITS), False),
}
