"""Holds a Hugging Face checkpoint's tensors against its config. transformers would ignore or invent the difference."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ...errors import BadInputError, some
from ...model.architecture import Config
from ...model.checkpoint import DERIVED_RULE, Checkpoint
from ...model.config_parts import language_parts
from ...model.families import family_of, follows_family, read_architecture
from ...model.naming import DERIVED_BUFFER, HUGGING_FACE, require_shapes, resolve_tied_head
from ...model.tensor_names import PREDICTION_MODULE, first_index
from ...model.wrappers import still_wrapped, without_prefixes
from ...tensors import Tensor
from ...tensors.expressions import Shape
from ...transforms.encodings.quantisation import without_stale_statements
from ...transforms.precision import is_packed
from ...transforms.select.layers import stated_layer_count
from ...transforms.select.layers.stacks import PREDICTION_COUNTS, PREDICTION_TENSOR

# Releases of other families often have tensors of their own, and are held to the family's only when they are renamed.
STRICT_FAMILIES = ("llama",)
# Where the count of these lists is known to be the config's.
STACKS = (
    *("model.layers.", "layers.", "transformer.h.", "h.", "gpt_neox.layers.", "transformer.encoder.layers."),
    *("model.language_model.layers.", "language_model.model.layers."),
)
FREQUENCIES = "rotary_emb.inv_freq"
ONLY_HERE = "The tensors can stay as they are in hf or hf-bin, but fit no other format."


def checked(checkpoint: Checkpoint) -> Checkpoint:
    """With an obstacle or a hazard where the two contradict each other, and a warning where it is just unusual."""
    if fault := still_wrapped(checkpoint.tensors, checkpoint.config):
        return replace(checkpoint, obstacle=fault)
    checkpoint = without_stale_statements(checkpoint)
    config = checkpoint.config
    try:
        if not follows_family(config) or is_packed(checkpoint):
            fault = _miscount(config, checkpoint.tensors)
            return checkpoint.risk("config-mismatch", fault) if fault else checkpoint
        architecture = read_architecture(config)
        checkpoint = _without_holder(checkpoint, HUGGING_FACE.name_of("embedding", architecture))
        checkpoint = without_frequencies(checkpoint)
        tensors, expected = resolve_tied_head(checkpoint, architecture).tensors, HUGGING_FACE.shapes(architecture)
        if len(tensors) == len(expected) and all(expected.get(name) == own.shape for name, own in tensors.items()):
            return checkpoint
        if fault := _miscount(config, tensors) or _misshapen(tensors, expected):
            return replace(checkpoint, obstacle=fault)
        absent = [
            name for name in expected if name not in tensors and name != HUGGING_FACE.name_of("head", architecture)
        ]
        if absent and config.get("model_type") not in STRICT_FAMILIES:
            cause = f"The checkpoint lacks {some(absent)}, which its config calls for and transformers would make up."
            return checkpoint.risk("config-mismatch", f"{cause} Check that the config belongs to these weights.")
        require_shapes(tensors, expected)
    except BadInputError as error:
        if config.get("model_type") in STRICT_FAMILIES:
            return replace(checkpoint, obstacle=str(error))
        return checkpoint.warn(f"{error} {ONLY_HERE}")
    if spare := _spare(tensors.keys() - expected.keys(), architecture.num_hidden_layers):
        return checkpoint.warn(f"The model that the config describes does not use {some(spare)}. {ONLY_HERE}")
    return checkpoint


def _without_holder(checkpoint: Checkpoint, embedding: str) -> Checkpoint:
    """A trainer's module, as Lightning's, holds the model under an attribute of any name."""
    if embedding in checkpoint.tensors:
        return checkpoint
    holders = tuple(name.removesuffix(embedding) for name in checkpoint.tensors if name.endswith(f".{embedding}"))
    return replace(checkpoint, tensors=without_prefixes(checkpoint.tensors, holders[:1]))


def without_frequencies(checkpoint: Checkpoint) -> Checkpoint:
    """Old releases of transformers saved them. It works them out from the config, and never reads them."""
    config = checkpoint.config
    if not follows_family(config) or family_of(config).needs_code or config.get("auto_map") or is_packed(checkpoint):
        return checkpoint
    buffers = [name for name in checkpoint.tensors if name.endswith(FREQUENCIES)]
    return checkpoint.without(buffers, DERIVED_RULE) if buffers else checkpoint


def _miscount(config: Config, names: Iterable[str]) -> str | None:
    if not (count := stated_layer_count(config)):
        return None
    stacks: dict[str, set[int]] = defaultdict(set)
    predicting = set()
    for prefix, layer, rest in filter(None, (first_index(name) for name in names if name.startswith(STACKS))):
        stacks[prefix].add(layer)
        if layer >= count and PREDICTION_TENSOR.match(rest):
            predicting.add(layer)
    if len(stacks) != 1:
        return None
    ((prefix, layers),) = stacks.items()
    stated = (part.fields.get(name) for part in language_parts(config) for name in PREDICTION_COUNTS)
    most = count + max((extra for extra in stated if type(extra) is int), default=0)
    found = f"The config counts {count} layers, but the tensors under {prefix} have {len(layers - predicting)}"
    if max(layers - predicting, default=0) >= most:
        return f"{found}. Correct the config. To keep only the first {count}, then give --layers {count}."
    if (absent := next((layer for layer in range(count) if layer not in layers), None)) is not None:
        return f"{found}: the checkpoint lacks {prefix}{absent}. Check that the config belongs to these weights."
    return None


def _misshapen(tensors: dict[str, Tensor], expected: dict[str, Shape]) -> str | None:
    """transformers refuses these too. A tensor of integers may be packed in a way that the config does not state."""
    floats = {name: shape for name, shape in expected.items() if name in tensors and tensors[name].dtype.is_plain_float}
    try:
        require_shapes(tensors, floats)
    except BadInputError as error:
        return str(error)
    return None


def _spare(names: Iterable[str], count: int) -> list[str]:
    def predicts(name: str) -> bool:
        return bool(PREDICTION_MODULE.search(name) or ((found := first_index(name)) and found[1] >= count))

    return sorted(name for name in names if not (DERIVED_BUFFER.search(name) or predicts(name)))
