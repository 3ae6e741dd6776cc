"""A model is components, a component has layers, and a layer is a list of blocks. A role addresses one tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import BadInputError
from .blocks.base import Block, Stream
from .facts import Facts

TEXT, PREDICTOR, VISION = "text", "predictor", "vision"
Layer = tuple[Block, ...]


class Role(NamedTuple):
    """What a tensor is for, whatever a format calls it."""

    component: str
    layer: int | None
    block: str
    part: str
    parameter: str = "weight"
    expert: int | None = None


EMBEDDING, HEAD = Role(TEXT, None, "embedding", "tokens"), Role(TEXT, None, "head", "tokens")


class Place(NamedTuple):
    """A block, and where it lies. `position` counts within its layer, and is -1 for the ends after the layers."""

    component: str
    layer: int | None
    position: int
    block: Block


@dataclass(frozen=True)
class Component:
    """`spare` blocks are in the config but perhaps in no layer. A framework's settings state them all the same."""

    stream: Stream
    inputs: Layer = ()
    layers: tuple[Layer, ...] = ()
    outputs: Layer = ()
    spare: Layer = ()


@dataclass(frozen=True, eq=False)
class Model:
    """`traits` are facts that no block has. The family states them to each framework itself."""

    components: Mapping[str, Component]
    traits: Mapping[str, Any] = field(default_factory=dict)
    family: str = ""

    @property
    def text(self) -> Component:
        return self.components[TEXT]

    @property
    def predictors(self) -> tuple[Layer, ...]:
        return self.components[PREDICTOR].layers if PREDICTOR in self.components else ()

    def predicting(self, count: int) -> "Model":
        """With no more than so many prediction layers."""
        if count >= len(self.predictors):
            return self
        fewer = {**self.components, PREDICTOR: replace(self.components[PREDICTOR], layers=self.predictors[:count])}
        return replace(self, components={name: own for name, own in fewer.items() if count or name != PREDICTOR})

    def places(self) -> Iterator[Place]:
        for name, component in self.components.items():
            yield from (Place(name, None, 0, block) for block in component.inputs)
            for number, layer in enumerate(component.layers):
                yield from (Place(name, number, at, block) for at, block in enumerate(layer))
            yield from (Place(name, None, -1, block) for block in component.outputs)

    def blocks(self) -> list[Block]:
        """Each different one that has tensors in the model."""
        return list(dict.fromkeys(place.block for place in self.places()))

    @cached_property
    def facts(self) -> Facts:
        """Those of the language model."""
        text = self.text
        found: dict[str, Any] = {"num_hidden_layers": len(text.layers)}
        layers = (text.inputs, text.outputs, text.spare, *text.layers, *self.predictors)
        for block in (text.stream, *dict.fromkeys(block for layer in layers for block in layer)):
            for name, value in block.facts().items():
                if found.setdefault(name, value) != value and name not in self.traits:
                    raise BadInputError(f"The model's layers differ in {name}, which no other format can state.")
        for number, layer in enumerate(text.layers):
            for mark in (mark for block in layer for mark in block.marks()):
                found[mark] = (*found.get(mark, ()), number)
        if all(len(layer) == 1 for layer in text.layers):
            found["layer_blocks"] = tuple(block.slot for (block,) in text.layers)
            found["predictor_blocks"] = (
                tuple(block.slot for layer in self.predictors[:1] for block in layer[1:]) or None
            )
        found |= {"num_nextn_predict_layers": len(self.predictors)} if self.predictors else {}
        return Facts.of(found | dict(self.traits))
