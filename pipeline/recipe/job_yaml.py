"""Job files are YAML 1.2, in which `010` is ten and `no` is a word. PyYAML by itself reads 1.1."""

import re
from typing import Any

import yaml

from ...containers.yaml_text import Loader

TAGS = re.compile(
    r"(?P<null>~|null|Null|NULL|)|(?P<bool>true|True|TRUE|false|False|FALSE)|(?P<merge><<)"
    r"|(?P<decimal>[-+]?\d[\d_]*)|(?P<int>[-+]?0(b[01_]+|o[0-7_]+|x[\da-fA-F_]+))"
    r"|(?P<float>[-+]?(\d[\d_]*(\.[\d_]*)?|\.\d+)([eE][-+]?\d+)?)|(?P<str>.*)",
    re.ASCII | re.DOTALL,
)


class JobLoader(Loader):
    _letters = re.compile("")  # the characters that the scanner is to take for letters just now

    def contradicts(self, first: yaml.Node, again: yaml.Node) -> bool:
        return True

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and self.yaml_version != (1, 1) and (match := TAGS.fullmatch(value)):
            return f"tag:yaml.org,2002:{match.lastgroup}"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            self.anchors.pop(self.peek_event().anchor, None)  # type: ignore[no-untyped-call]  # a name may be used again
        return super().compose_node(parent, index)

    def peek(self, index: int = 0) -> Any:
        character = super().peek(index)
        if character == "\t" and self.flow_level:  # as in JSON that is indented with tabs
            return " "
        return "_" if self._letters.fullmatch(character) else character

    def scan_plain(self) -> Any:
        self._letters = re.compile(r"\?")  # as in [model-?.bin]
        return super().scan_plain()

    def scan_anchor(self, token: Any) -> Any:
        self._letters = re.compile(r"[^\0\s,\[\]{}*&]")  # as in &llama3.1
        return super().scan_anchor(token)  # type: ignore[no-untyped-call]

    def scan_to_next_token(self) -> None:
        self._letters = JobLoader._letters
        super().scan_to_next_token()


JobLoader.add_constructor("tag:yaml.org,2002:decimal", lambda _loader, node: int(node.value.replace("_", "")))
