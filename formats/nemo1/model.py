"""What NeMo's config says about a model, and what a `Checkpoint` must keep to become a `.nemo` again."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ...errors import BadInputError
from ...families.common.registry import MODEL_TYPES, family_named
from ...model import Checkpoint, Config, Layout, Naming
from ...model.typed import typed
from ...storage import File
from ...tensors import DType
from ..files import carried

MODELS = "nemo.collections.nlp.models."
TARGETS = {
    "gpt": f"{MODELS}language_modeling.megatron_gpt_model.MegatronGPTModel",
    "bert": f"{MODELS}language_modeling.megatron_bert_model.MegatronBertModel",
    "retro": f"{MODELS}language_modeling.megatron_retrieval_model.MegatronRetrievalModel",
    "t5": f"{MODELS}language_modeling.megatron_t5_model.MegatronT5Model",
    "bart": f"{MODELS}language_modeling.megatron_bart_model.MegatronBARTModel",
    "nmt": f"{MODELS}machine_translation.megatron_nmt_model.MegatronNMTModel",
}
TWO_STACKS = ("t5", "bart", "nmt")
SIDES = ("encoder", "decoder")
TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
SPLIT_RANK, DIVISOR = "pipeline_model_parallel_split_rank", "make_vocab_size_divisible_by"
CONFIG, WEIGHTS = "model_config.yaml", "model_weights.ckpt"
CARRIED = f"{carried.CARRIED}/"  # as the start of a member's name

Choices = dict[str, tuple[Any, ...]]


NEMO_NAMES = Naming("NeMo 1")  # they follow from the type of model


@dataclass(frozen=True)
class Section:
    """Typed access to the config, or to its part for the encoder or the decoder. null counts as absent."""

    fields: Config
    prefix: str = ""

    def get(self, name: str, default: Any) -> Any:
        return typed(self.fields, name, type(default), default, f"The NeMo config's {self.prefix}")

    def size(self, name: str) -> int:
        if not (value := self.get(name, 0)):
            raise BadInputError(f"The NeMo config lacks {self.prefix}{name}. Give a whole hparams.yaml with --config.")
        return int(value)

    def require(self, wanted: Choices, other: str) -> None:
        """Each field must have one of its values. The first of the tuple is NeMo's default, and need not be allowed."""
        for name, (default, *allowed) in wanted.items():
            if (value := self.get(name, default)) not in allowed:
                raise BadInputError(f"The NeMo config has {self.prefix}{name} = {value!r}, which {other} cannot have.")

    @property
    def head_size(self) -> int:
        return int(self.get("kv_channels", 0) or self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def activation(self) -> str:
        return str(self.get("activation", "gelu"))


@dataclass(frozen=True)
class Vocabulary:
    """`tokens` is NeMo's count of the tokenizer, if that is known. `rows` are the source's, padding included.

    `multiple` is what NeMo rounded its count up to, to arrive at those rows.
    """

    tokens: int | None = None
    rows: int = 0
    multiple: int | None = None
    least: int = 0  # the rows that are in use by another count, such as the decoder tokenizer's


@dataclass(frozen=True)
class NemoModel:
    """`ties` are tensors that are stored again under a second name, by that name.

    `portable_files` are the side files for any other format. `unfit` says why only NeMo can hold the model, and
    `refusal` why NeMo cannot.
    """

    kind: str
    fields: Config
    vocabulary: Vocabulary = Vocabulary()
    extra_state: dict[str, Any] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    portable_files: dict[str, File] = field(default_factory=dict)
    unfit: str | None = None
    mismatches: tuple[str, ...] = ()  # why NeMo would give other ids than --tokenizer does
    refusal: str | None = None
    dtype: DType | None = None  # of the weights that `fields` were written for

    @property
    def top(self) -> Section:
        return Section(self.fields)

    @property
    def is_mcore(self) -> bool:
        return self.kind == "gpt" and bool(self.top.get("mcore_gpt", False))

    @property
    def is_from_release_2(self) -> bool:
        """NeMo kept these models in its releases 2.x, and made those on Megatron-Core heed more fields."""
        return str(self.fields.get("nemo_version")).startswith("2.")

    @property
    def has_two_stacks(self) -> bool:
        return self.kind in TWO_STACKS

    @property
    def has_sides(self) -> bool:
        """Old configs of two stacks have one set of fields for both."""
        return self.has_two_stacks and all(isinstance(self.fields.get(side), dict) for side in SIDES)

    @property
    def has_tied_head(self) -> bool:
        if self.has_two_stacks:
            return bool(self.top.get("share_decoder_tokens_head_embeddings", True))
        return self.kind != "gpt" or bool(self.top.get("share_embeddings_and_output_weights", True))

    def section(self, side: str = "") -> Section:
        return Section(self.fields[side], f"{side}.") if side and self.has_sides else self.top

    def is_legacy(self, side: str = "") -> bool:
        """Whether fused attention rows are all queries, all keys, all values, and not head by head."""
        return not self.is_mcore and self.kind != "retro" and bool(self.section(side).get("megatron_legacy", False))

    def with_fields(self, side: str, **changed: Any) -> Config:
        return self.fields | ({side: self.fields[side] | changed} if side and self.has_sides else changed)

    @property
    def layout(self) -> Layout:
        tp, pp = (self.top.get(name, 1) or 1 for name in (TP, PP))
        split = self.top.get(SPLIT_RANK, 0) if self.has_two_stacks and pp > 1 else 0
        return Layout(tp, pp, vocab_multiple=self.top.get(DIVISOR, 128) or 1, pp_split_rank=split or None)


def nemo_of(checkpoint: Checkpoint) -> NemoModel:
    model: NemoModel = checkpoint.settings[NEMO_NAMES.title]
    return model


def settings_of(model: NemoModel) -> dict[str, Any]:
    return {NEMO_NAMES.title: model}


def rank_folder(layout: Layout, rank: int, stage: int) -> str:
    if layout.pp > 1:
        return f"tp_rank_{rank:02d}_pp_rank_{stage:03d}/"
    return f"mp_rank_{rank:02d}/" if layout.tp > 1 else ""


def named_kind(name: str) -> tuple[str, str | None]:
    """The type that --model-type names, and the family if it names one."""
    spelled = name.strip().lower().replace("_", "-").removeprefix("megatron-")
    if spelled in TARGETS:
        return spelled, None
    try:
        return "gpt", family_named(name).model_type
    except BadInputError:
        raise BadInputError(
            f"--model-type {name} is none of NeMo's types ({', '.join(TARGETS)}) "
            f"and no family ({', '.join(MODEL_TYPES)})."
        ) from None


def settle_kind(fields: Config, names: Collection[str], model_type: str | None, where: str) -> str:
    stated = next((kind for kind, target in TARGETS.items() if fields.get("target") == target), None)
    fitting = [stated] if stated else _kinds_by_tensors(names)
    if model_type:
        if (kind := named_kind(model_type)[0]) not in fitting:
            raise BadInputError(f"--model-type is {model_type}, but {where} holds a {' or '.join(fitting)} model.")
        return kind
    if len(fitting) == 1:
        return fitting[0]
    data, target = Section(fields).get("data", {}), str(fields.get("target"))
    signs = {
        "nmt": "encoder_tokenizer" in fields,
        "bart": data.get("dataset_type") == "bart" or "BART" in target,
        "t5": data.get("dataset_type") in ("t5", "t5_prefix_lm", "ul2") or "T5" in target,
    }
    if found := next((kind for kind, sign in signs.items() if sign), None):
        return found
    raise BadInputError(f"{where} does not say whether it is t5, bart or nmt. Give one of them with --model-type.")


def _kinds_by_tensors(names: Collection[str]) -> list[str]:
    starts = {"enc_dec_model.": [*TWO_STACKS], "model.pre_decoder.": ["retro"], "model.lm_head.": ["bert"]}
    return next((kinds for start, kinds in starts.items() if any(name.startswith(start) for name in names)), ["gpt"])
