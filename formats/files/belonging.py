"""Which files belong to a model: by their names, or because its configs or its code name them.

A folder on a disk or on S3 is somebody's workplace, so whatever is not known to belong stays there.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...containers import json_text
from ...errors import BadInputError
from ...storage import File, Storage

DOCUMENT = re.compile(
    r"(readme|model_?card|citation|([\w-]*[_-])?(licen[sc]es?|notices?|copying|use_policy))([ _.-].*)?", re.IGNORECASE
)
TOKENIZER_FILE = (
    r"(tokenizer|([\w-]*[_-])?(vocab|merges))\b[\w.-]*|tokenizer_\w+\.(json|chk)|.*\.(model(\.v\w+)?|spm|bpe|tokenizer)"
    r"|.*tiktoken.*|bpe\.codes|dict(\.\w+)?\.txt|(special_tokens_map|added_tokens|tekken|encoder|normalizer|emoji"
    r"|byte_maps|word_shape|word_pronunciation)\.json"
)
SETTINGS_FILE = (
    r"\w*(generation|tokenizer|processor|extractor|quant|sentence|router|clip|vision|image|video|audio|speech|head"
    r"|projector|pooling|decoder|compression|sparsity)\w*config\.json|config(uration|_sentence_transformers)?\.json"
    r"|(modules|model_index|params)\.json|chat_template\b.*|.*\.jinja2?|system_prompt\.txt|recipe\.yaml|modelfile"
)
CODE_FILE = r"(modell?ing|modular|configuration|tokenization|(\w+_)?processing|feature_extraction)_\w+\.py|handler\.py"
NEEDED = re.compile(f"{TOKENIZER_FILE}|{SETTINGS_FILE}|{CODE_FILE}", re.IGNORECASE)
OF_A_RUN = re.compile(
    r".*\.(jsonl|parquet|arrow|log|out|err|sh|sbatch|slurm|ipynb|env|pem|key|bak|old|orig)|.*~"
    r"|(.*[\W_])?(train(ing|er)?|valid(ation)?|eval\w*|tests?|pred(iction)?s?|corpus|secrets?|credentials)([\W_].*)?",
    re.IGNORECASE,
)
PART_FOLDER = re.compile(r"\w*(tokenizer|processor|chat_templates)\w*|\d+_[A-Z]\w+|licen[sc]es|artifacts", re.ASCII)
PART_SETTINGS = re.compile(r"[\w-]*config\w*\.(json|ya?ml)")
OWN_CODE = ("custom_generate/generate.py", "custom_generate/requirements.txt")

NAMES_OTHERS = re.compile(r".*(config|modules|model_index)\.json|.*\.py|readme[^/]*", re.IGNORECASE)
LARGEST_READ = 2_000_000
NAMES_A_FOLDER = re.compile(r".*(path|dir|folder)")
IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([\w\s,]*|.*)", re.MULTILINE)
LITERAL = re.compile(r"""["']([\w./-]{1,200}\.\w{1,20})["']""")
PICTURE_FILE = re.compile(r"[\w./-]{1,200}\.(?:png|jpe?g|gif|svg|webp)", re.IGNORECASE)
PICTURE = re.compile(rf"""(?:\]\(|src=["'])({PICTURE_FILE.pattern})""", re.IGNORECASE)


def is_needed(path: str) -> bool:
    """Whether a loader reads a file of this name."""
    name = posixpath.basename(path)
    return path in OWN_CODE or bool(NEEDED.fullmatch(name) and not OF_A_RUN.fullmatch(name))


def is_document(path: str) -> bool:
    return bool(DOCUMENT.fullmatch(posixpath.basename(path)))


def by_name(path: str) -> bool:
    *folders, name = path.split("/")
    if path in OWN_CODE or (folders and folders[0].lower() == "licenses"):
        return True
    return all(map(PART_FOLDER.fullmatch, folders)) and (is_needed(name) or is_document(name))


def is_of_part(path: str) -> bool:
    """For a path within a folder of further weights, whose settings have all kinds of names."""
    return by_name(path) or (bool(PART_SETTINGS.fullmatch(path)) and not OF_A_RUN.fullmatch(path))


def named(
    storage: Storage, config: Mapping[str, Any], carried: Mapping[str, File], others: Mapping[str, File]
) -> set[str]:
    """Those of `others` that the config and the carried files name, directly or through one another."""
    found: set[str] = set()
    waiting = [*_in_settings(config), *(path for name in carried for path in _in_file(storage, name, carried[name]))]
    asked = set()
    while waiting:
        if (path := _plain(waiting.pop())) in asked:
            continue
        asked.add(path)
        within = [name for name in others if name.startswith(path)] if path.endswith("/") else [path]
        for name in (name for name in within if name in others and not OF_A_RUN.fullmatch(name)):
            found.add(name)
            waiting += _in_file(storage, name, others[name])
    return found


def _plain(path: str) -> str:
    return posixpath.normpath(path) + ("/" if path.endswith("/") else "")


def _in_file(storage: Storage, name: str, file: File) -> list[str]:
    """Paths that a file may mean. That of a folder ends with a slash."""
    if file.size > LARGEST_READ or not NAMES_OTHERS.fullmatch(name):
        return []
    text, paths = json_text.decode(storage.read(file)), list[str]()
    if name.endswith(".py"):
        paths += [*_imported(text), *LITERAL.findall(text)]
    elif name.endswith(".json"):
        with suppress(BadInputError):  # modules.json is a list
            content = json_text.parse_object(f'{{"content": {text}}}'.encode(), name)["content"]
            paths += _in_settings(content)
            if name.endswith("router_config.json") and isinstance(content, dict):
                paths += [f"{module}/" for module in content.get("types") or ()]
    else:
        paths += PICTURE.findall(text)
    return [posixpath.join(posixpath.dirname(name), path) for path in paths]


def _in_settings(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name != "_name_or_path" and not OF_A_RUN.fullmatch(str(name)):
                yield from _in_settings(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _in_settings(item, key)
    elif isinstance(value, str) and value:
        if NAMES_A_FOLDER.fullmatch(key):
            yield f"{value}/"
        if "." in value:  # a file, or a class as auto_map gives it
            yield from (value, value.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py")


def _imported(code: str) -> Iterator[str]:
    for origin, names in IMPORT.findall(code):
        package = origin.lstrip(".")
        above = "../" * (len(origin) - len(package) - 1)
        for name in re.findall(r"[\w.]+", names.partition("#")[0]) or [""]:
            parts = f"{package}.{name}".strip(".").split(".")
            for module in ("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
                yield from (f"{above}{module}.py", f"{above}{module}/__init__.py")
