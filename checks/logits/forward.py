"""Runs a checkpoint in transformers, in float32, without holding its weights."""

import inspect
import random
import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
import transformers

from ...containers import json_text
from ...errors import BadInputError, CkptflowError
from ...families.common.registry import for_transformers
from ...model import Checkpoint, Config
from ...storage import Storage
from ...tensors import DType
from ...transforms.in_transformers import empty_model, internals
from ...transforms.precision import state_dtype
from . import image, lockstep
from .devices import CPU, reproducibly
from .resuming import Resumption
from .trace import LOGITS, Trace
from .weights import Weights

SEQUENCES, LENGTH = 3, 32
AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")
TASKS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "")
SPECIAL_TOKEN = re.compile(r"token_(id|index)s?$")
LOADING = threading.RLock()  # transformers patches torch while it builds a model

Tokens = list[list[int]]


class RunError(BadInputError):
    """transformers cannot build or run a model. The caller knows whose fault that is."""


class _EnoughError(Exception):
    """Ends a pass that has given every state that is wanted."""


@dataclass(frozen=True)
class Setting:
    """Where models run. `storage` holds their own Python files, which run only under `remote_code`.

    `gpu_fault` says why they run on the CPU of a machine that has a GPU.
    """

    storage: Storage
    scratch: Path
    remote_code: bool
    device: str = CPU
    gpu_fault: str | None = None


def needs_remote_code(config: Config) -> bool:
    return (
        bool(config.get("auto_map")) and for_transformers(config).get("model_type") not in transformers.CONFIG_MAPPING
    )


class Runnable:
    """A checkpoint under Hugging Face's names, as transformers loads it. `missing` and `spare` are its findings."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, setting: Setting) -> None:
        self._setting, self.weights = setting, weights
        with LOADING, _quietly("build"):
            folder = _code_folder(checkpoint, setting)
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=setting.remote_code)
            self.auto_class = _own_auto_class(checkpoint.config) if setting.remote_code else None
            if self.auto_class:
                model_class = internals.class_in_own_code(checkpoint.config["auto_map"][self.auto_class], folder)
            else:
                model_class = _stock_class(self.config)
            # Kernels would be fetched from the Hub, and would read weights past torch.
            plain = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
            self.module, found = model_class.from_pretrained(
                None,
                config=self.config,
                state_dict={name: weights.defer(name, tensor) for name, tensor in checkpoint.tensors.items()},
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed
                **plain,
            )
            _move(self.module, setting.device)
            if getattr(text := self.module.config.get_text_config(), "use_cache", False):
                text.use_cache = False  # a layer that fills a cache would have to run again in a retry
            if image.has_tower(self.module):  # for SigLIP's 4096 patches, eager attention would take gigabytes
                with suppress(ValueError, AttributeError):
                    self.module.set_attn_implementation({"vision_config": "sdpa"})
        self.missing: list[str] = sorted([*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])])
        self.spare: list[str] = sorted(found["unexpected_keys"])
        self.stacks = dict(_stacks(self.module))
        self.inputs = ["input_ids", "decoder_input_ids"] if self.config.is_encoder_decoder else ["input_ids"]
        self.options = {"use_cache": False} if "use_cache" in inspect.signature(self.module.forward).parameters else {}

    def tokens(self) -> Tokens:
        """Always the same, and none that stands for padding or for an image."""
        if (takes := self.module.main_input_name) != "input_ids":
            raise RunError(f"{type(self.module).__name__} takes {takes}, and not tokens.")
        with _quietly("choose tokens for"):
            text = self.config.get_text_config()
            stated = {**text.to_dict(), **self.config.to_dict()}
            special = [value for name, value in stated.items() if SPECIAL_TOKEN.search(name)]
            size = getattr(text, "vocab_size", None) or len(self.module.get_input_embeddings().weight)
            ordinary = [token for token in range(size) if token not in special] or [0]
            limit = getattr(text, "max_position_embeddings", None) or 0
        length = min(LENGTH, max(1, limit - 2)) if limit > 0 else LENGTH  # RoBERTa counts positions from 2
        return [random.Random(seed).choices(ordinary, k=length) for seed in range(SEQUENCES)]

    def with_image(self, tokens: Tokens) -> image.Inputs:
        with _quietly("make an image for"), reproducibly(self._setting.device), torch.no_grad():
            return image.prompt(self.module, tokens[0], self._setting.device)

    def run(self, tokens: Tokens) -> Trace:
        with reproducibly(self._setting.device):
            return self.run_unseeded(tokens)

    def run_unseeded(
        self,
        tokens: Tokens | image.Inputs,
        resumption: Resumption | None = None,
        kept: Mapping[str, Sequence[int]] | None = None,
        like: Trace | None = None,
    ) -> Trace:
        """With `kept`, only those layers of each stack run, under new numbers, until each state of `like` is known."""
        trace = Trace(self._setting.scratch)
        wanted = like.files.keys() - {LOGITS} if like else None

        def record(name: str, _layer: Any, _inputs: Any, output: Any) -> None:
            if (state := _first_tensor(output)) is not None and state.is_floating_point():
                while name in trace.files:  # a layer that runs again
                    name += "'"
                trace[name] = (state.float() + 0).cpu().numpy()  # adding makes a deferred tensor real
            if wanted and wanted <= trace.files.keys():
                raise _EnoughError

        device = self._setting.device

        def step(name: str, layer: Any, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            assert resumption
            lockstep.reach(name, is_done=False)
            run = partial(forward, *args, **options)
            output = resumption.run_layer(name, run, (layer, args, options), self.weights, device)
            lockstep.reach(name, is_done=True)
            return output

        with ExitStack() as hooks, _quietly("run"), suppress(_EnoughError), torch.no_grad():
            inputs = (
                tokens if isinstance(tokens, dict) else dict.fromkeys(self.inputs, torch.tensor(tokens, device=device))
            )
            for stack, layers in self.stacks.items():
                numbers = (kept or {}).get(stack, range(len(layers)))
                for new, old in enumerate(numbers):
                    if (layer := layers[old]) is not None and layer not in (layers[other] for other in numbers[:new]):
                        hooks.enter_context(layer.register_forward_hook(partial(record, f"{stack}.{new}")))
                        if resumption:
                            hooks.callback(setattr, layer, "forward", layer.forward)
                            layer.forward = wraps(layer.forward)(partial(step, f"{stack}.{new}", layer, layer.forward))
                if len(numbers) < len(layers):
                    _skip_others(layers, numbers, hooks)
            output = self.module(**inputs, **self.options)
            record(LOGITS, None, None, getattr(output, "logits", output))
        if not like and LOGITS not in trace.files:
            raise RunError(f"{type(self.module).__name__} gives neither logits nor hidden states.")
        return trace


def run_together(
    passes: Mapping[str, Callable[[], Trace]], layers: Sequence[str], setting: Setting
) -> dict[str, Future[Trace]]:
    """Each pass needs a `Runnable` of its own."""
    with _quietly("run"), reproducibly(setting.device):
        return lockstep.Lockstep(layers, setting.device, setting.storage.stop).run(passes, RunError)


@contextmanager
def _quietly(action: str) -> Iterator[None]:
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CkptflowError:
        raise
    except Exception as error:  # model code raises whatever it likes
        cause = " ".join(str(error).split())
        raise RunError(f"transformers cannot {action} the model ({type(error).__name__}: {cause:.300}).") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _code_folder(checkpoint: Checkpoint, setting: Setting) -> Path:
    folder = Path(tempfile.mkdtemp(dir=setting.scratch))
    config = checkpoint.config if setting.remote_code else for_transformers(checkpoint.config)
    (folder / "config.json").write_bytes(json_text.render(state_dtype(config, DType.F32)))
    for name, file in checkpoint.side_files.items():
        if setting.remote_code and name.endswith(".py"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(setting.storage.read(file))
    return folder


def _own_auto_class(config: Config) -> str | None:
    offered = {name: target for name, target in (config.get("auto_map") or {}).items() if name.startswith("AutoModel")}
    stated = tuple(f".{name}" for name in config.get("architectures") or ())
    preferred = [name for name in (*AUTO_CLASSES, *offered) if name in offered]
    return next((name for name in preferred if offered[name].endswith(stated)), next(iter(preferred), None))


def _stock_class(config: Any) -> Any:
    for name in config.architectures or ():
        if getattr(stated := getattr(transformers, name, None), "config_class", None) is type(config):
            return stated
    if found := empty_model.auto_class(config.model_type, TASKS[1:] if config.is_encoder_decoder else TASKS):
        return found
    raise RunError(f"transformers has no model for the model_type {config.model_type}.")


def _move(model: torch.nn.Module, device: str) -> None:
    """`Module.to` would swap each parameter's data, and a deferred one has none."""
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: old.detach().to(device) for name, old in tensors.items() if old is not None})  # type: ignore[misc]


def _stacks(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.ModuleList]]:
    """The outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _stacks(child, f"{prefix}{name}.")


def _first_tensor(output: Any) -> torch.Tensor | None:
    if isinstance(output, Mapping | tuple | list):
        values = output.values() if isinstance(output, Mapping) else output
        return next((value for value in values if isinstance(value, torch.Tensor)), None)
    return output if isinstance(output, torch.Tensor) else None


def _skip_others(layers: torch.nn.ModuleList, kept: Sequence[int], hooks: ExitStack) -> None:
    """A skipped layer repeats the output of the one before it, which has the form that the model expects."""
    latest: list[Any] = []

    def remember(_layer: Any, _inputs: Any, output: Any) -> None:
        latest[:] = [output]

    def skip(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not latest:  # no layer has run: only running one shows the form
            state = args[0] if args else options["hidden_states"]
            untouched, output = state.clone(), forward(*args, **options)
            if isinstance(output, tuple) and any(getattr(other, "shape", None) == state.shape for other in output[1:]):
                raise RunError("its layers hand on several states, so the first cannot be skipped.")
            latest.append((untouched, *output[1:]) if isinstance(output, tuple) else untouched)
        return latest[0]

    for number, layer in enumerate(layers):
        if number in kept:
            hooks.enter_context(layer.register_forward_hook(remember))
        elif layer is not None and layer not in (layers[other] for other in kept):
            hooks.callback(setattr, layer, "forward", layer.forward)
            layer.forward = partial(skip, layer.forward)
