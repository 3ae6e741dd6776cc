"""Plans the file, and reads its tensors back."""

from dataclasses import replace
from typing import Any

from gguf import GGML_QUANT_VERSION, Keys, LlamaFileType

from ...containers import gguf_file
from ...errors import BadInputError, some
from ...families.common.hugging_face import by_role, without_predictors
from ...families.common.llama_cpp import CONFIRMED
from ...families.common.registry import model_of
from ...model import Checkpoint, Dropped, prediction
from ...storage import Folder, Storage
from ...tensors import DType, Tensor, computed
from ...tensors.operations.stacked import entries
from ...transforms.encodings import Quantiser
from ...transforms.encodings.ggml import QUANTISERS, is_matrix
from ...transforms.precision import main_dtype
from ..base import Output, Reader, SourceOptions, TargetOptions
from ..load_line import for_shell
from . import NAMING, names, rotary, settings, tokenizer

FILE = "model.gguf"
NO_PLACE = "side file that GGUF has no place for"
DTYPES = (DType.F32, DType.F16, DType.BF16)


def adopt(checkpoint: Checkpoint[Any], storage: Storage, _source: Reader) -> Checkpoint:
    if (stated := checkpoint.config.get("model_type")) not in CONFIRMED:
        raise BadInputError(f"The model_type is {stated!r}, and GGUF is written only for {', '.join(CONFIRMED)}.")
    if checkpoint.vocab_is_padded:
        raise BadInputError(
            "The source does not state its vocab_size, so its padding rows cannot be told from real ones. "
            "Give the model's config.json with --config."
        )
    roles = without_predictors(by_role(tokenizer.with_fast_tokenizer(checkpoint, storage)))
    if odd := {str(tensor.dtype) for tensor in roles.tensors.values() if tensor.dtype not in DTYPES}:
        raise BadInputError(f"The source has {some(sorted(odd))} weights, and GGUF takes 16 or 32 bits. Give --dtype.")
    model = roles.known_model
    named = names.named(settings.held(roles, names.declared(model)))
    left = (Dropped(name, NO_PLACE) for name in named.side_files if not tokenizer.is_inside(name))
    tensors = rotary.describe(model.facts, named.config).tensors | named.tensors
    config = prediction.counted(named.config, 0)  # it may count some that the source lacks
    return replace(named, naming=NAMING, config=config, tensors=tensors, dropped=(*named.dropped, *left))


def plan(checkpoint: Checkpoint, options: TargetOptions) -> Output:
    assert options.storage
    model, quantiser = model_of(checkpoint.config), options.quantiser
    own, matrices = names.declared(model), (own for name, own in checkpoint.tensors.items() if is_matrix(name, own))
    kind = quantiser.name.upper() if quantiser else main_dtype(matrices).name
    vocabulary = tokenizer.describe(checkpoint, options.storage, model.facts.vocab_size, own)
    keys = {
        Keys.General.TYPE: "model",
        Keys.General.FILE_TYPE: LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"].value,
        Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION,
        **settings.keys(model.facts, own),
        **rotary.describe(model.facts, checkpoint.config).keys,
        **vocabulary.keys,
    }
    table = {name: _entry(name, tensor, quantiser) for name, tensor in checkpoint.tensors.items()}
    segments = gguf_file.layout(own.architecture, keys, table)
    return Output([{FILE: segments}], f"llama-cli -m {for_shell(f'/{FILE}')}", tuple(vocabulary.warnings))


def _entry(name: str, tensor: Tensor, quantiser: Quantiser | None) -> gguf_file.Entry:
    matrices = entries(tensor) if len(tensor.shape) == 3 else [tensor]
    if not (quantiser and quantiser.covers(name, tensor)):
        return gguf_file.Entry(tensor.dtype.name, tensor.shape, matrices)
    return gguf_file.Entry(
        quantiser.name.upper(), tensor.shape, [quantiser.encode(name, own)[name] for own in matrices]
    )


def read(folder: Folder, _options: SourceOptions) -> Checkpoint:
    """Only the tensors of an output. Quantised ones are decoded."""
    name = next((name for name in folder.listing.files if name.endswith(".gguf")), FILE)
    encodings, tensors = {each.name.upper(): each for each in QUANTISERS}, {}
    for own, (kind, tensor) in gguf_file.read(folder.storage, folder.require(name, "the job wrote it")).items():
        decoded = encodings[kind].decode(own, {own: tensor}, folder.storage) if kind in encodings else None
        tensors[own] = computed(decoded.operation, DType.F32, decoded.shape) if decoded else tensor
    return Checkpoint(NAMING, tensors, {})
