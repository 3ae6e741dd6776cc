"""YAML as OmegaConf reads and writes it. Nothing that a tag names is imported or run."""

import re
from typing import Any

import yaml

from .. import pasted
from ..errors import BadInputError
from ..storage import File, Storage
from . import json_text, limits, signatures

EXPONENT = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")  # YAML 1.1 takes 1e-5 for a string


class _Loader(yaml.SafeLoader):
    def construct_tagged(self, _suffix: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or node.tag  # `!!python/name:a.b ''` has only its tag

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
    limits.YAML.require(len(content), where)
    if (kind := signatures.recognise(content)) in signatures.STAND_INS:
        raise BadInputError(f"{where} is {kind}.")
    try:
        loader = _Loader(content)
        node = loader.get_single_node()
        limits.require_bounded([node], len(content), where)  # merge keys would multiply while the values are built
        pasted.require_none_in_yaml(json_text.decode(content), node, where)
        parsed = node and loader.construct_document(node)
    except RecursionError:
        raise limits.NESTING.exceeded(where) from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:  # as for `!!bool x`
        blame_pasted(error, content, where)
        raise BadInputError(f"{where} is not valid YAML: {_cause(error)}") from None
    if not isinstance(parsed, dict):
        raise BadInputError(f"{where} must hold a mapping, not {type(parsed).__name__}.")
    limits.require_counts(parsed, where)
    return parsed


def blame_pasted(error: Exception, content: bytes, where: object) -> None:
    """Raise if a pasted character can explain an error of PyYAML or ruamel."""
    mark, text = getattr(error, "problem_mark", None), json_text.decode(content)
    if "\N{REPLACEMENT CHARACTER}" not in text and "\0" not in text:
        pasted.blame_in_yaml(text, mark and mark.line + 1, where)


def read(storage: Storage, file: File) -> dict[str, Any]:
    return parse_mapping(limits.YAML.read(storage, file.whole), file.location)


def render(value: object) -> bytes:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        return f"it is not UTF-8 text at byte {error.position}. Save the file as UTF-8."
    return " ".join(str(error).replace('in "<byte string>", ', "at ").split())
