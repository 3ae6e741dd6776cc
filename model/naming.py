"""A naming gives the rules for each block of a model. By them, stored tensors become roles, and the reverse."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import BadInputError, some
from ..tensors import Tensor, Zeros
from ..tensors.expressions import Shape
from .blocks.base import Part
from .blocks.loose import Opaque
from .partition import COPY, Partition
from .rules import Rule
from .structure import HEAD, VISION, Model, Place, Role

Stored = Mapping[str, Tensor]


class Bound(NamedTuple):
    """One stored tensor. It holds `parts` of the block at `place`, for one `expert` or, if stacked, for all."""

    name: str
    rule: Rule
    place: Place
    parts: tuple[Part, ...]
    expert: int | None = None

    @property
    def shape(self) -> Shape:
        return self.rule.shape([part.shape for part in self.parts], self.parts[0].experts)

    @property
    def is_unused(self) -> bool:
        return all(part.unused for part in self.parts)

    @property
    def partition(self) -> Partition:
        """Parts that take turns are cut as one. Of others, a rank has its share of each."""
        own = self.parts[0].partition
        if own == COPY or self.rule.by or len(self.parts) == 1:
            return own
        return Partition(own.axis, tuple(part.shape[0] for part in self.parts))

    def roles(self) -> list[list[Role]]:
        component, layer, _, block = self.place
        experts = range(self.parts[0].experts) if self.rule.stacked else [self.expert]
        return [[Role(component, layer, block.slot, p.name, p.parameter, at) for p in self.parts] for at in experts]

    def separate(self, tensor: Tensor) -> Iterator[tuple[Role, Tensor]]:
        members = self.rule.separate(tensor, [part.shape for part in self.parts], self.place.block)
        for roles, tensors in zip(self.roles(), members, strict=True):
            yield from (
                (role, own) for role, own, part in zip(roles, tensors, self.parts, strict=True) if not part.unused
            )

    def fuse(self, tensors: Mapping[Role, Tensor]) -> Tensor:
        def member(roles: list[Role]) -> Iterator[Tensor]:
            for role, part in zip(roles, self.parts, strict=True):
                if part.unused and not part.like:
                    yield Zeros(tensors[roles[0]].dtype, part.shape)
                else:
                    yield tensors[role._replace(part=part.like or "") if part.unused else role]

        members = [[*member(roles)] for roles in self.roles()]
        if len(dtypes := {part.dtype for parts in members for part in parts}) > 1:
            listed = some(sorted(map(str, dtypes)))
            raise BadInputError(f"{self.name} would join {listed} weights. Choose one with --dtype.")
        return self.rule.fuse(members, self.place.block)


class Repeat(NamedTuple):
    """A second name under which a role may be stored. `why` is the rule by which it is dropped."""

    name: str
    role: Role
    why: str
    is_written: bool = False


@dataclass(frozen=True, eq=False)
class Naming:
    """Of several rules for a part, the first is written and any is read. A block without rules is refused.

    A naming with no `rules` at all stands for names that only their own format understands.
    """

    title: str
    rules: Callable[[Model, Place], Sequence[Rule]] | None = None
    has_room_for_unused: bool = False
    repeats: Callable[[Model], Iterable[Repeat]] = lambda _model: ()
    respell: Callable[[Stored, Model], Stored] = lambda tensors, _model: tensors

    def bind(self, model: Model, stored: Stored | None = None, only: str | None = None) -> Iterator[Bound]:
        """Each tensor of the model, in the order of the forward pass, under the name that `stored` has it by.

        `only` names one component.
        """
        for place in (place for place in model.places() if only in (None, place.component)):
            by_expert: list[Bound] = []
            for bound in self._bind_block(model, place, stored or {}):
                if bound.parts[0].experts and not bound.rule.stacked:
                    by_expert.append(bound)
                else:
                    yield from _for_each_expert(by_expert)
                    by_expert = []
                    yield bound
            yield from _for_each_expert(by_expert)

    def shapes(self, model: Model) -> dict[str, Shape]:
        return {bound.name: bound.shape for bound in self.bind(model) if self.stores(bound)}

    def stores(self, bound: Bound) -> bool:
        return self.has_room_for_unused or not bound.is_unused

    def name_of(self, role: Role, model: Model) -> str:
        """For the embedding, or for the head whether or not it is tied."""
        block = next(block for block in (*model.text.inputs, *model.text.outputs) if block.slot == role.block)
        rules = self._rules(model, Place(role.component, None, -(role == HEAD), block))
        return next(rule.name for rule in rules if role.part in rule.parts).format(parameter=role.parameter)

    def opaque_prefixes(self, model: Model) -> tuple[str, ...]:
        places = (place for place in model.places() if isinstance(place.block, Opaque))
        return tuple(rule.name.format(parameter="") for place in places for rule in self._rules(model, place))

    def filled(self, model: Model, stored: Stored) -> Model:
        """With all that is stored under their prefixes as the parts of its opaque blocks."""
        for place in [place for place in model.places() if isinstance(place.block, Opaque)]:
            prefixes = [(rule.parts[0], rule.name.format(parameter="")) for rule in self._rules(model, place)]
            prefixes.sort(key=lambda pair: -len(pair[1]))  # the longest that a name has counts
            found = [
                (module, name, prefix) for module, prefix in prefixes for name in stored if name.startswith(prefix)
            ]
            if absent := {module for module, _ in prefixes} - {module for module, _, _ in found}:
                names = (prefix for module, prefix in prefixes if module in absent)
                raise BadInputError(f"The checkpoint has nothing under {some(names)}, which its config calls for.")
            parts = {
                name: Part(module, stored[name].shape, COPY, name[len(prefix) :])
                for module, name, prefix in found[::-1]
            }
            component = model.components[place.component]
            inputs = tuple(
                Opaque(tuple(sorted(parts.values()))) if own is place.block else own for own in component.inputs
            )
            model = replace(model, components={**model.components, place.component: replace(component, inputs=inputs)})
        return model

    def _rules(self, model: Model, place: Place) -> list[Rule]:
        return [rule for rule in (self.rules(model, place) if self.rules else ()) if rule.block == place.block.slot]

    def _bind_block(self, model: Model, place: Place, stored: Stored) -> Iterator[Bound]:
        rules, numbers = self._rules(model, place), _numbers(model, place)
        left = {
            (part.name, part.parameter): part for part in place.block.parts(model.components[place.component].stream)
        }
        while left:
            name, parameter = next(iter(left))
            fields = numbers | {"expert": "{expert}", "parameter": parameter}
            fields["suffix"] = "_bias" if parameter == "bias" else ""
            options = [
                Bound(rule.name.format_map(fields), rule, place, tuple(left[key] for key in keys if key in left))
                for rule in rules
                if (name, parameter) in (keys := [(part, parameter) for part in rule.parts])
            ]
            if not options:
                kind = "tower" if place.component == VISION else f"{type(place.block).__name__} block"
                raise BadInputError(f"{self.title} has no place for the {name} of this model's {kind}.")
            yield (bound := max(options, key=lambda option: _fit(option, stored)) if stored else options[0])
            for part in bound.parts:
                del left[part.name, parameter]


def _numbers(model: Model, place: Place) -> dict[str, object]:
    layer, size = place.layer or 0, len(model.predictors[0]) - 1 if model.predictors else 0
    blocks = {"block": layer * size + max(place.position - 1, 0), "last_block": (layer + 1) * size - 1}
    return {"layer": place.layer, "after": len(model.text.layers) + layer, **blocks}


def _fit(bound: Bound, stored: Stored) -> int:
    tensor = stored.get(bound.name.replace("{expert}", "0"))
    return 0 if tensor is None else 1 + (tensor.shape == bound.shape)


def _for_each_expert(templates: list[Bound]) -> Iterator[Bound]:
    for expert in range(templates[0].parts[0].experts if templates else 0):
        for name, rule, place, parts, _ in templates:
            yield Bound(name.replace("{expert}", str(expert)), rule, place, parts, expert)


ROLES = Naming("ckptflow")  # that of a checkpoint whose tensors are keyed by role
