"""The line that says how to load an output. People paste it, so whatever it names is quoted.

A format knows its paths only within the destination. It marks each, and `filled` puts in the location.
"""

import re
import shlex

MARK = re.compile(r"<(python|shell) \{destination\}([^>]*)>")
PLAIN = re.compile(r"[\w @%+=:,./-]*")


def for_python(within: str = "") -> str:
    return f"<python {{destination}}{within}>"


def for_shell(within: str = "") -> str:
    return f"<shell {{destination}}{within}>"


def filled(line: str, destination: str) -> str:
    return MARK.sub(lambda mark: _quoted(destination + mark[2], mark[1]), line)


def _quoted(path: str, language: str) -> str:
    if PLAIN.fullmatch(path):
        return f'"{path}"'
    if language == "shell":
        return shlex.quote(path)
    # In single quotes, and with none inside, it is inert in a shell too, where such settings also go as overrides.
    return "'" + r"\x27".join(repr(part)[1:-1] for part in path.split("'")) + "'"
