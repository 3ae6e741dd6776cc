"""Holds a Hugging Face checkpoint's tensors against its config. transformers would ignore or invent the difference."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ...errors import BadInputError, some
from ...families.common.hugging_face import HUGGING_FACE, require_shapes, settled
from ...families.common.registry import family_of, follows_family, model_of
from ...model import EMBEDDING, HEAD, Config, Model, prediction
from ...model.checkpoint import DERIVED_RULE, Checkpoint
from ...model.structure import PREDICTOR
from ...model.tensor_names import DERIVED_BUFFER, first_index
from ...model.wrappers import still_wrapped, without_prefixes
from ...tensors import Tensor
from ...tensors.expressions import Shape
from ...transforms.encodings.quantisation import without_stale_statements
from ...transforms.precision import is_packed
from ...transforms.select.layers import stated_layer_count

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
        model = model_of(config)
        checkpoint = without_frequencies(_without_holder(checkpoint, model))
        whole, model = settled(checkpoint, model)
        tensors, bounds = whole.tensors, list(HUGGING_FACE.bind(model, whole.tensors))
        expected = {bound.name: bound.shape for bound in bounds if bound.name in tensors or not bound.is_unused}
        if len(tensors) == len(expected) and all(expected.get(name) == own.shape for name, own in tensors.items()):
            return checkpoint
        if fault := _miscount(config, tensors) or _misshapen(tensors, expected):
            return replace(checkpoint, obstacle=fault)
        absent = [name for name in expected if name not in tensors and name != HUGGING_FACE.name_of(HEAD, model)]
        if absent and not family_of(config).is_strict:
            cause = f"The checkpoint lacks {some(absent)}, which its config calls for and transformers would make up."
            return checkpoint.risk("config-mismatch", f"{cause} Check that the config belongs to these weights.")
        require_shapes(tensors, expected)
    except BadInputError as error:
        if family_of(config).is_strict:
            return replace(checkpoint, obstacle=str(error))
        return checkpoint.warn(f"{error} {ONLY_HERE}")
    if spare := _spare(tensors.keys() - expected.keys(), len(model.text.layers)):
        return checkpoint.warn(f"The model that the config describes does not use {some(spare)}. {ONLY_HERE}")
    return checkpoint


def _without_holder(checkpoint: Checkpoint, model: Model) -> Checkpoint:
    """A trainer's module, as Lightning's, holds the model under an attribute of any name."""
    embedding = HUGGING_FACE.name_of(EMBEDDING, model)
    if embedding in checkpoint.tensors or len(model.components.keys() - {PREDICTOR}) > 1:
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
        if layer >= count and prediction.TENSOR.match(rest):
            predicting.add(layer)
    if len(stacks) != 1:
        return None
    ((prefix, layers),) = stacks.items()
    most = count + prediction.stated_count(config)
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
        return bool(prediction.MODULE.search(name) or ((found := first_index(name)) and found[1] >= count))

    return sorted(name for name in names if not (DERIVED_BUFFER.search(name) or predicts(name)))
