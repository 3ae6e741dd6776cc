"""YAML, by default as OmegaConf reads and writes it. Nothing that a tag names is imported or run."""

import json
import re
from typing import Any

import yaml

from .. import pasted
from ..errors import BadInputError
from ..storage import File, Storage
from . import limits, signatures

EXPONENT = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")  # YAML 1.1 takes 1e-5 for a string


class Loader(yaml.SafeLoader):
    def contradicts(self, first: yaml.Node, again: yaml.Node) -> bool:
        """Whether a key must not be given again with this value."""
        return isinstance(first, yaml.ScalarNode) and first.value != again.value

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), dict[str, yaml.Node]()
        for key, value in (pair for pair in node.value if isinstance(pair[0], yaml.ScalarNode)):
            if key.value in seen and self.contradicts(seen[key.value], value):
                raise yaml.MarkedYAMLError(problem=f"it gives {key.value} twice", problem_mark=key.start_mark)
            seen[key.value] = value
        return node


class _OmegaConfLoader(Loader):
    def construct_tagged(self, _suffix: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or node.tag  # `!!python/name:a.b ''` has only its tag


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_OmegaConfLoader.add_multi_constructor("tag:yaml.org,2002:python/", _OmegaConfLoader.construct_tagged)
_OmegaConfLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)
for _kind in (_OmegaConfLoader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+0123456789"))


def parse(content: bytes, where: object, dialect: type[Loader]) -> Any:
    limits.YAML.require(len(content), where)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise BadInputError(f"{where} is not UTF-8 text at byte {error.start}. Save the file as UTF-8.") from None
    try:
        loader = dialect(text)
        node = loader.get_single_node()
        limits.require_bounded([node], len(content), where)  # merge keys would multiply while the values are built
        pasted.require_none_in_yaml(text, node, where)
        return node and loader.construct_document(node)
    except RecursionError:
        raise limits.NESTING.exceeded(where) from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:  # as for `!!bool x`
        line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else None
        pasted.blame_in_yaml(text, line, where)
        raise BadInputError(f"{where}{f', line {line},' if line else ''} is not valid YAML: {_cause(error)}.") from None


def parse_mapping(content: bytes, where: str) -> dict[str, Any]:
    if (kind := signatures.recognise(content)) in signatures.STAND_INS:
        raise BadInputError(f"{where} is {kind}.")
    if not isinstance(parsed := parse(content, where, _OmegaConfLoader), dict):
        raise BadInputError(f"{where} must hold a mapping, not {type(parsed).__name__}.")
    limits.require_counts(parsed, where)
    return parsed


def read(storage: Storage, file: File) -> dict[str, Any]:
    return parse_mapping(limits.YAML.read(storage, file.whole), file.location)


def render(value: object) -> bytes:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()


def _cause(error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError):
        return str(error).partition("\n")[0]
    start = f"{error.context} from line {error.context_mark.line + 1}, " if error.context_mark else ""
    cause = f"{start}{error.problem}"
    return f"{cause}. Put a value that starts with * in quotes" if "alias" in cause else cause
