"""The way between a checkpoint's stored names and its roles, and Hugging Face's naming of every family."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from ...errors import BadInputError, some
from ...model import EMBEDDING, HEAD, ROLES, Checkpoint, Config, Copy, Dropped, Model, Naming, Role, prediction
from ...model.checkpoint import DERIVED_RULE, TIED_RULE
from ...model.naming import Bound, Repeat, Stored
from ...model.structure import PREDICTOR, TEXT
from ...model.tensor_names import DERIVED_BUFFER, first_index
from ...tensors import Tensor
from ...tensors.expressions import Shape
from .decoder import in_layers
from .registry import family, known_model, model_of, portable_model, tied_as

UNUSED_RULE = "weight that the model does not use"


def _with_base_prefix(tensors: Stored, model: Model) -> Stored:
    """A saved base model lacks it."""
    prefixes = [
        rule.name.partition(".")[0] + "." for rule in family(model.family).names[TEXT] if rule.block == "embedding"
    ]
    if family(model.family).text or any(name.startswith(tuple(prefixes)) for name in tensors):
        return tensors
    head = HUGGING_FACE.name_of(HEAD, model)
    return {name if name == head else prefixes[0] + name: tensor for name, tensor in tensors.items()}


HUGGING_FACE = Naming(
    "Hugging Face",
    lambda model, place: family(model.family).names.get(place.component, ()),
    repeats=lambda model: family(model.family).repeats(model),
    respell=_with_base_prefix,
)
# For a family that `loads_as_llama`.
AS_LOADED = Naming(
    "transformers",
    lambda model, place: (in_layers() | {PREDICTOR: family(model.family).names.get(PREDICTOR, ())})[place.component],
)


def settled(checkpoint: Checkpoint, model: Model) -> tuple[Checkpoint, Model]:
    """With each tensor once, and the model as far as only the tensors show it: its prediction layers and its towers."""
    naming = checkpoint.naming
    checkpoint = replace(checkpoint, tensors=dict(naming.respell(checkpoint.tensors, model)))
    if naming is HUGGING_FACE and family(model.family).text:
        checkpoint = family(model.family).settle(checkpoint, model)
        config = tied_as(checkpoint.config, naming.name_of(HEAD, model) not in checkpoint.tensors)
        checkpoint, model = replace(checkpoint, config=config), model_of(config)
    checkpoint, model = _with_stored_predictors(checkpoint, model)
    tied = [Repeat(naming.name_of(HEAD, model), EMBEDDING, TIED_RULE)] if model.facts.tie_word_embeddings else []
    for name, role, why, is_written in (*naming.repeats(model), *tied):
        own = naming.name_of(role, model)
        if (tensor := checkpoint.tensors.get(name)) and is_written and tensor is checkpoint.tensors.get(own):
            checkpoint = replace(checkpoint.without([name], why), dropped=checkpoint.dropped)  # no file had it
        elif tensor and own in checkpoint.tensors:
            where = f"{name}, which tie_word_embeddings ties to it" if why == TIED_RULE else f"its copy {name}"
            copy = Copy(own, where, checkpoint.tensors[own], tensor, may_differ=why == prediction.COPY_RULE)
            copies = (*checkpoint.copies, copy)
            checkpoint = replace(checkpoint, copies=copies).without([name], why)
        elif tensor and why == TIED_RULE:
            checkpoint = replace(
                checkpoint, tensors={own if key == name else key: t for key, t in checkpoint.tensors.items()}
            )
    return checkpoint, naming.filled(model, checkpoint.tensors)


def _with_stored_predictors(checkpoint: Checkpoint, model: Model) -> tuple[Checkpoint, Model]:
    """A config may count prediction layers that were not saved, and a family may have no place for those that were."""
    config, tensors = checkpoint.config, checkpoint.tensors
    stored = prediction.tensors_among(tensors, len(model.text.layers), config)
    bounds = [(bound.name, bound.place.layer or 0) for bound in checkpoint.naming.bind(model, tensors, PREDICTOR)]
    count = min((layer for name, layer in bounds if name not in tensors), default=len(model.predictors))
    kept = {(first_index(name) or ())[:2] for name, layer in bounds if layer < count}
    spare = [name for name in stored if (first_index(name) or ())[:2] not in kept]
    if lacking := [name for name, layer in bounds if spare and layer == count and name not in tensors]:
        checkpoint = checkpoint.warn(f"A prediction layer lacks {some(lacking)}, so the rest of it is dropped.")
    if spare or 0 < count < len(model.predictors):
        checkpoint = replace(checkpoint, config=prediction.counted(config, count)).without(spare, prediction.RULE)
    return checkpoint, model.predicting(count)


def without_predictors(checkpoint: Checkpoint[Role]) -> Checkpoint[Role]:
    if not (model := checkpoint.known_model).predictors:
        return checkpoint
    dropped = (Dropped(bound.name, prediction.RULE) for bound in HUGGING_FACE.bind(model, only=PREDICTOR))
    return replace(
        checkpoint,
        model=model.predicting(0),
        config=prediction.counted(checkpoint.config, 0),
        tensors={role: tensor for role, tensor in checkpoint.tensors.items() if role.component != PREDICTOR},
        copies=tuple(copy for copy in checkpoint.copies if not copy.may_differ),
        dropped=(*checkpoint.dropped, *dropped),
    )


def with_repeats_renewed(before: Checkpoint, after: Checkpoint) -> Checkpoint:
    """Where a transform changed a tensor, its written copies follow."""
    if not (model := known_model(after.config)):
        return after
    written = (repeat for repeat in HUGGING_FACE.repeats(model) if repeat.is_written and repeat.name in after.tensors)
    owners = {repeat.name: HUGGING_FACE.name_of(repeat.role, model) for repeat in written}
    renewed = {
        name: tensor
        for name, own in owners.items()
        if (tensor := after.tensors.get(own)) and tensor is not before.tensors.get(own)
    }
    return replace(after, tensors=after.tensors | renewed) if renewed else after


def by_role(checkpoint: Checkpoint[Any]) -> Checkpoint[Role]:
    """Exactly the model's tensors, in its order. Whatever else is there needs a rule to be dropped."""
    if checkpoint.naming is ROLES:
        return checkpoint
    checkpoint, model = settled(checkpoint, portable_model(checkpoint.config))
    stored, naming = checkpoint.tensors, checkpoint.naming
    bounds = {bound.name: bound for bound in naming.bind(model, stored) if bound.name in stored or not bound.is_unused}
    spare = [name for name in stored if name not in bounds]
    if unmapped := [name for name in spare if not DERIVED_BUFFER.search(name)]:
        raise BadInputError(
            f"The {model.family} model that the config describes has no place for {some(unmapped)}. "
            "Dropping weights could change the model; check that the config belongs to them."
        )
    require_shapes(stored, {name: bound.shape for name, bound in bounds.items()})
    dropped = [Dropped(name, DERIVED_RULE) for name in spare]
    dropped += [Dropped(name, UNUSED_RULE) for name, bound in bounds.items() if bound.is_unused]
    tables = {naming.name_of(role, model): role for role in (EMBEDDING, HEAD)}
    layers = {name: bound.place.layer for name, bound in bounds.items() if bound.place.component == TEXT}
    return replace(
        cast("Checkpoint[Role]", checkpoint),
        naming=ROLES,
        model=model,
        tensors={role: tensor for name, bound in bounds.items() for role, tensor in bound.separate(stored[name])},
        copies=tuple(replace(copy, layer=layers.get(copy.name)) for copy in checkpoint.copies),
        padding=tuple(replace(item, name=tables[item.name]) for item in checkpoint.padding if item.name in tables),
        dropped=(*checkpoint.dropped, *dropped),
    )


def by_name(checkpoint: Checkpoint[Any], naming: Naming = HUGGING_FACE) -> Checkpoint:
    """The same model, as this naming stores it."""
    if checkpoint.naming is naming:
        return checkpoint
    model = (roles := by_role(checkpoint)).known_model
    tensors = {bound.name: tensor for bound, tensor in fused(roles, naming)}
    tensors |= {repeat.name: roles.tensors[repeat.role] for repeat in naming.repeats(model) if repeat.is_written}
    return _named(roles, naming, tensors)


def fused(checkpoint: Checkpoint[Role], naming: Naming) -> Iterator[tuple[Bound, Tensor]]:
    bounds = filter(naming.stores, naming.bind(checkpoint.known_model))
    return ((bound, bound.fuse(checkpoint.tensors)) for bound in bounds)


def labelled(checkpoint: Checkpoint[Any]) -> Checkpoint:
    """With each role on its own, under the name by which users know it."""
    if checkpoint.naming is not ROLES:
        return checkpoint
    tensors = {}
    for bound in HUGGING_FACE.bind(checkpoint.known_model):
        for role in (role for roles in bound.roles() for role in roles if role in checkpoint.tensors):
            within = [role.part] * (len(bound.parts) > 1) + [f"expert {role.expert}"] * bound.rule.stacked
            tensors[f"{bound.name} ({', '.join(within)})" if within else bound.name] = checkpoint.tensors[role]
    return _named(checkpoint, HUGGING_FACE, tensors)


def _named(checkpoint: Checkpoint[Any], naming: Naming, tensors: dict[str, Tensor]) -> Checkpoint:
    padding = tuple(
        replace(item, name=naming.name_of(item.name, checkpoint.known_model)) for item in checkpoint.padding
    )
    return replace(checkpoint, naming=naming, model=None, tensors=tensors, padding=padding)


def respelled(stored: Stored, naming: Naming, model: Model, wanted: Naming = HUGGING_FACE) -> dict[str, Tensor]:
    """Under the usual names of `wanted`, as far as the tensors fit the model. The others keep their own."""
    usual, left, roles = list(wanted.bind(model)), dict(stored), dict[Role, Tensor]()
    staying = {bound.name for bound in usual} if naming is wanted else ()
    for bound in naming.bind(model, stored):
        if bound.name not in staying and bound.name in left and left[bound.name].shape == bound.shape:
            roles.update(bound.separate(left.pop(bound.name)))
    whole = (bound for bound in usual if all(role in roles for own in bound.roles() for role in own)) if roles else ()
    return {bound.name: bound.fuse(roles) for bound in whole} | left


def with_config(checkpoint: Checkpoint[Any], config: Config) -> Checkpoint[Any]:
    """For a config whose language model differs, as in its vocabulary."""
    model = checkpoint.model and replace(
        checkpoint.model, components={**checkpoint.model.components, TEXT: model_of(config).text}
    )
    return replace(checkpoint, config=config, model=model)


def require_shapes(tensors: Stored, expected: Mapping[str, Shape]) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise BadInputError(f"The checkpoint lacks {some(missing)}, which its config calls for.")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise BadInputError(
                f"{name} has the shape {list(tensors[name].shape)}, but the config calls for {list(shape)}. "
                "Check that the config belongs to these weights."
            )
