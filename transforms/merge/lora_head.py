"""An adapter's own head: the merged model gets the class and the number of labels that were trained."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ...errors import BadInputError, some
from ...model import Config
from ...model.checkpoint import Checkpoint, Dropped
from ...tensors import Tensor, Zeros
from ..precision import main_dtype
from .adapter import Adapter

if TYPE_CHECKING:
    from ..in_transformers.loaded_names import Loaded

TASKS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
WITH_LABELS = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice)$")
HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs)\..*")
LABEL_FIELDS = ("id2label", "label2id", "num_labels", "problem_type")
GENERATION = "generation_config.json"
RULE = "part of the head that the adapter's replaces"


def with_trained_head(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """The base as the class that was trained. Tensors that only the adapter has are zeros, until it is merged."""
    saved = {item.name: item.tensor for item in adapter.saved}
    head = {name: tensor for name, tensor in saved.items() if HEAD.fullmatch(name)}
    stated = _stated_task(adapter)
    fits = all(name in base.tensors and base.tensors[name].shape == own.shape for name, own in head.items())
    if fits and (not stated or _class_of(base.config).endswith(stated)):
        return _with_labels(base, adapter) if head else base
    if not head:
        raise BadInputError(
            f"The adapter was trained for {stated}, but holds no score or classifier, and the source has none either. "
            "Save it again with its head in modules_to_save, or correct its task_type."
        )
    fitting = list(_fitting(base.config, [stated] if stated else [*TASKS.values()], head))
    if len(fitting) != 1:
        why = "fits several classes" if fitting else "has no place in the source, nor in a class"
        raise BadInputError(
            f"The adapter's {some(head)} {why} that transformers has for {base.config.get('model_type')}. "
            "Check its task_type, or merge it with peft."
        )
    return _with_labels(_as_class(base, *fitting[0], saved), adapter)


def _stated_task(adapter: Adapter) -> str | None:
    """peft names the class only if it was given no task."""
    named = WITH_LABELS.search(str(adapter.config.auto_mapping.get("base_model_class")))
    return TASKS.get(adapter.config.task_type) or (named[1] if named else None)


def _class_of(config: Config) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def _fitting(config: Config, tasks: list[str], head: dict[str, Tensor]) -> Iterator[tuple[Config, "Loaded"]]:
    from ..in_transformers import empty_model, loaded_names  # they import torch and transformers

    count = min((tensor.shape[0] for tensor in head.values() if tensor.shape), default=1)
    plain = {name: value for name, value in config.items() if name not in LABEL_FIELDS}
    labels = {str(number): f"LABEL_{number}" for number in range(count)}
    plain |= {"id2label": labels, "label2id": {label: int(number) for number, label in labels.items()}}
    for name in filter(None, (empty_model.class_for_task(config, task) for task in tasks)):
        loaded = loaded_names.load(candidate := plain | {"architectures": [name]})
        own = {name: shape for name, shape in loaded.shapes.items() if HEAD.fullmatch(name)} if loaded else {}
        if loaded and own == {name: tensor.shape for name, tensor in head.items()}:
            yield candidate, loaded


def _as_class(base: Checkpoint, config: Config, loaded: "Loaded", saved: dict[str, Tensor]) -> Checkpoint:
    """A bare body gets its prefix: transformers 4 would otherwise load no head beside it."""
    places = {name: loaded.name_of(name) for name in base.tensors if not HEAD.fullmatch(name)}
    tensors = {
        place if place == f"{loaded.prefix}.{name}" else name: base.tensors[name]
        for name, place in places.items()
        if place
    }
    absent = [name for name in loaded.shapes.keys() - places.values() if name not in loaded.tied]
    if untrained := sorted(name for name in absent if name not in saved):
        raise BadInputError(
            f"{_class_of(config)} needs {some(untrained)}, which neither the source nor the adapter holds. "
            "Give the model that training started from, or save the adapter again with them in modules_to_save."
        )
    dtype = main_dtype(base.tensors.values())
    tensors |= {name: Zeros(dtype, loaded.shapes[name]) for name in sorted(absent)}
    gone = [name for name in base.tensors if not places.get(name) and name not in tensors]
    gone += [GENERATION] * (GENERATION in base.side_files)
    return replace(
        base,
        tensors=tensors,
        config=config,
        side_files={name: file for name, file in base.side_files.items() if name != GENERATION},
        copies=tuple(copy for copy in base.copies if copy.name not in gone),
        padding=(),
        dropped=(*base.dropped, *(Dropped(name, RULE) for name in gone)),
    ).warn(f"The adapter has a head of its own, so the output is a {_class_of(config)}.")


def _with_labels(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Their names are known only from a config beside the adapter."""
    trained, own = adapter.trained_config or {}, checkpoint.config.get("id2label") or range(2)
    labels = trained.get("id2label")
    if len(labels if isinstance(labels, dict) else range(2)) != len(own):
        return checkpoint
    return replace(
        checkpoint, config=checkpoint.config | {name: trained[name] for name in LABEL_FIELDS if trained.get(name)}
    )
