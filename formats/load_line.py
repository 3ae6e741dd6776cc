"""The line that says how to load an output. People paste it, so whatever it names is quoted.

A format knows its paths only within the destination. It marks each, and `filled` puts in the location.
Frameworks read local files, so a remote output is first fetched. Only transformers reads the Hub itself.
"""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from ..storage.files import HUB_SCHEME, S3_SCHEME

FLAGS_FILE = "load_flags.txt"
MARK = re.compile(r"<(python|pretrained|shell) \{destination\}([^>]*)>")
FLAGS = re.compile(r"<flags>(.*)</flags>")
PLAIN = re.compile(r"[\w @%+=:,./-]*")


class Loading(NamedTuple):
    """`fetch` is a command to run first. `short` is `line`, with the flags read from their file, if there is one."""

    fetch: str | None
    line: str
    short: str | None


def for_python(within: str = "") -> str:
    return f"<python {{destination}}{within}>"


def for_transformers() -> str:
    return "<pretrained {destination}>"


def for_shell(within: str = "") -> str:
    return f"<shell {{destination}}{within}>"


def for_file(flags: Iterable[str]) -> str:
    """Flags that name no path, so that `flags_file` stays true wherever the output is moved."""
    return f"<flags>{' '.join(flags)}</flags>"


def flags_file(line: str) -> dict[str, bytes]:
    """For `$(cat FILE)`, which keeps quotes and expands patterns. After `--flag=`, a value matches no file."""
    if not (marked := FLAGS.search(line)):
        return {}
    words = shlex.split(marked[1])
    if not all(re.fullmatch(r"[!-~]+", word) for word in words):  # the shell would cut such a value apart
        return {}
    before = ("\n" if word.startswith("--") else " " if PLAIN.fullmatch(word) else "=" for word in words)
    return {FLAGS_FILE: ("".join(map(str.__add__, before, words)).lstrip() + "\n").encode()}


def filled(line: str, destination: str, fingerprint: str, *, is_file: bool) -> Loading:
    """A local copy has a folder of its own, since the files of another model in it could be loaded in its place."""
    marks = MARK.findall(line)
    fetch, local = None, destination
    repository, _, branch = destination.removeprefix(HUB_SCHEME).partition("@")
    if destination.startswith(HUB_SCHEME) and marks == [("pretrained", "")]:
        revision = f", revision={_quoted(branch, 'python')}" if branch else ""
        return Loading(None, line.replace(for_transformers(), _quoted(repository, "python") + revision), None)
    if marks and destination.startswith(HUB_SCHEME):
        local = f"./{repository.rpartition('/')[2]}-{fingerprint[:8]}"
        revision = f" --revision {_quoted(branch)}" if branch else ""
        fetch = f"hf download {_quoted(repository)}{revision} --local-dir {_quoted(local)}"
    elif marks and destination.startswith(S3_SCHEME):
        name = destination.rstrip("/").rpartition("/")[2]
        local = f"./{name}-{fingerprint[:8]}" + f"/{name}" * is_file
        copies = (f"aws s3 cp {_quoted(destination + ending)} {_quoted(local + ending)}" for _, ending in marks)
        fetch = " && ".join(copies) if is_file else f"aws s3 sync {_quoted(destination)} {_quoted(local)}"

    def placed(flags: str) -> str:
        return MARK.sub(lambda mark: _quoted(local + mark[2], mark[1]), FLAGS.sub(flags, line))

    return Loading(fetch, placed(r"\1"), placed(f"$(cat {for_shell(f'/{FLAGS_FILE}')})") if flags_file(line) else None)


def _quoted(path: str, language: str = "shell") -> str:
    if PLAIN.fullmatch(path):
        return f'"{path}"'
    if language == "shell":
        return shlex.quote(path)
    # In single quotes, and with none inside, it is inert in a shell too, where such settings also go as overrides.
    return "'" + r"\x27".join(repr(part)[1:-1] for part in path.split("'")) + "'"
