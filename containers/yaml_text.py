"""YAML as OmegaConf reads and writes it. Nothing that a tag names is imported or run."""

import re
from typing import Any

import yaml

from ..errors import BadInputError

EXPONENT = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")  # YAML 1.1 takes 1e-5 for a string
MOST_VALUES = 1_000_000


class _Loader(yaml.SafeLoader):
    def construct_tagged(self, _suffix: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, str] = {}
        for key, value in node.value:
            if isinstance(value, yaml.ScalarNode) and seen.setdefault(str(key.value), value.value) != value.value:
                raise yaml.YAMLError(f"it gives {key.value} twice")
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.construct_tagged)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+0123456789"))


def parse_mapping(content: bytes, where: str) -> dict[str, Any]:
    try:
        parsed = yaml.load(content, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInputError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(parsed, dict):
        raise BadInputError(f"{where} must hold a mapping, not {type(parsed).__name__}.")
    pending, count = [parsed], 0
    while pending:  # aliases can make a small file endless
        value, count = pending.pop(), count + 1
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if count + len(pending) > MOST_VALUES:
            raise BadInputError(f"{where} is not a config: its aliases repeat without end.")
    return parsed


def render(value: object) -> bytes:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()
