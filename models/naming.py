"""A naming says what a format calls each role, and which roles it fuses. One rule serves both directions."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..errors import BadInputError, some
from ..tensors import Tensor, concatenate, interleave
from ..tensors.expressions import Shape
from .architecture import Architecture, Role
from .checkpoint import Checkpoint, Copy, Dropped
from .families import family_of, portable_architecture

DERIVED_BUFFER = re.compile(r"(^|\.)(rotary_emb\.inv_freq|position_ids)$")


@dataclass(frozen=True)
class Rule:
    """`name` holds the rows of `modules`. Each is cut into `groups` blocks, and the blocks take turns.

    In `name`, `{layer}` stands for the layer's number and `{parameter}` for `weight` or `bias`.
    """

    name: str
    modules: tuple[str, ...]
    groups: int = 1

    def fuse(self, parts: list[Tensor]) -> Tensor:
        return interleave(parts, 0, self.groups)

    def separate(self, fused: Tensor, rows: list[int]) -> list[Tensor]:
        groups = fused.split(0, self.groups)
        parts, start = [], 0
        for count in rows:
            stop = start + count // self.groups
            parts.append(concatenate([group.slice(0, start, stop) for group in groups]))
            start = stop
        return parts


@dataclass(frozen=True)
class Naming:
    title: str
    rules: Callable[[Architecture], list[Rule]]

    def bind(self, architecture: Architecture) -> Iterator[tuple[str, Rule, dict[Role, Shape]]]:
        """Each tensor of the model: its name, its rule, and the roles in it."""
        shapes = architecture.shapes()
        by_module = {module: rule for rule in self.rules(architecture) for module in rule.modules}
        for role in shapes:
            rule = by_module[role.module]
            if role.module == rule.modules[0]:
                roles = [role._replace(module=module) for module in rule.modules]
                name = rule.name.format(layer=role.layer, parameter=role.parameter)
                yield name, rule, {member: shapes[member] for member in roles}

    def shapes(self, architecture: Architecture) -> dict[str, Shape]:
        return {
            name: (sum(shape[0] for shape in roles.values()), *next(iter(roles.values()))[1:])
            for name, _, roles in self.bind(architecture)
        }

    def name_of(self, module: str, architecture: Architecture) -> str:
        """The weight of a module that lies outside the layers."""
        return next(rule.name for rule in self.rules(architecture) if module in rule.modules).format(parameter="weight")


def _hugging_face_rules(architecture: Architecture) -> list[Rule]:
    modules = family_of({"model_type": architecture.model_type}).modules
    return [Rule(f"{name}.{{parameter}}", (module,)) for module, name in modules.items()]


HUGGING_FACE = Naming("Hugging Face", _hugging_face_rules)


def canonical(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """Keep exactly the architecture's tensors, in its order. Whatever else is there needs a rule to be dropped."""
    checkpoint = resolve_tied_head(checkpoint, architecture)
    expected = checkpoint.naming.shapes(architecture)
    spare = [name for name in checkpoint.tensors if name not in expected]
    if unmapped := [name for name in spare if not DERIVED_BUFFER.search(name)]:
        raise BadInputError(
            f"The {architecture.model_type} model that the config describes has no place for {some(unmapped)}. "
            "Dropping weights could change the model; check that the config belongs to them."
        )
    require_shapes(checkpoint.tensors, expected)
    dropped = tuple(Dropped(name, "buffer that is derived from the config") for name in spare)
    tensors = {name: checkpoint.tensors[name] for name in expected}
    return replace(checkpoint, tensors=tensors, dropped=checkpoint.dropped + dropped)


def resolve_tied_head(checkpoint: Checkpoint, architecture: Architecture) -> Checkpoint:
    """A tied model may store its embedding, its head, or both. Leave only the embedding."""
    embedding, head = (checkpoint.naming.name_of(module, architecture) for module in ("embedding", "head"))
    if not architecture.tie_word_embeddings or head not in checkpoint.tensors:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    stored_head = tensors.pop(head)
    if embedding not in tensors:
        return replace(checkpoint, tensors={embedding: stored_head, **tensors})
    copy = Copy(embedding, f"{head}, which tie_word_embeddings ties to it", tensors[embedding], stored_head)
    dropped = (*checkpoint.dropped, Dropped(head, "copy of the tied embedding"))
    return replace(checkpoint, tensors=tensors, copies=(*checkpoint.copies, copy), dropped=dropped)


def require_shapes(tensors: Mapping[str, Tensor], expected: Mapping[str, Shape]) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise BadInputError(f"The checkpoint lacks {some(missing)}, which its config calls for.")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise BadInputError(
                f"{name} has the shape {list(tensors[name].shape)}, but the config calls for {list(shape)}. "
                "Check that the config belongs to these weights."
            )


def rename(checkpoint: Checkpoint, target: Naming) -> Checkpoint:
    """The same model under another naming."""
    if checkpoint.naming == target:
        return checkpoint
    architecture = portable_architecture(checkpoint.config)
    checkpoint = canonical(checkpoint, architecture)
    by_role: dict[Role, Tensor] = {}
    for name, rule, roles in checkpoint.naming.bind(architecture):
        parts = rule.separate(checkpoint.tensors[name], [shape[0] for shape in roles.values()])
        by_role.update(zip(roles, parts, strict=True))

    tensors = {}
    for name, rule, roles in target.bind(architecture):
        parts = [by_role[role] for role in roles]
        if len(dtypes := {part.dtype for part in parts}) > 1:
            raise BadInputError(f"{name} would join {some(sorted(map(str, dtypes)))} weights. Choose one with --dtype.")
        tensors[name] = rule.fuse(parts)
    return replace(checkpoint, naming=target, tensors=tensors)
