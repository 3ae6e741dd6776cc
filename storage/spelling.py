"""Locations as people type and paste them, brought to one spelling. Only the text is looked at."""

import os
import re
from urllib.parse import unquote

from ..errors import BadInputError
from .files import HUB_SCHEME

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
COMMIT = r"(?:[0-9a-f]{64}|[0-9a-f]{40})"  # a repository's ids are SHA-256 or SHA-1
HUB_NAME = re.compile(rf"{REPOSITORY}(@.+)?")
HUB_HOST = r"(www\.)?(huggingface|hf)\.co"
SCHEME = re.compile(r"\s*(hf|s3|https?):/{1,2}(.*?)\s*", re.IGNORECASE)  # pathlib leaves one slash of the two
PAGE = re.compile(
    rf"(?!(datasets|spaces|collections)/)(?P<repository>{REPOSITORY}?)(\.git)?"
    r"(/(tree|blob|resolve|raw|commit)/(?P<revision>refs/(pr|convert)/[^/]+|[^/]+)(?P<path>/.+)?)?"
)
# The server and the UI match this too, so it keeps to what JSON Schema's patterns can say.
SECRET = "|".join(
    (
        r"://[^/]*[:@]",
        r"\?(.*&)?[\w-]*([Aa]mz|[Ss]ig|[Kk]ey|[Tt]oken|[Ss]ecret|[Pp]ass|AMZ|SIG|KEY|TOKEN|SECRET|PASS)[\w-]*=",
        r"hf_[A-Za-z0-9]{34}",
    )
)
UNKNOWN_QUERY = re.compile(r"^(?!s3://|hf://)[\w+.-]+://.*\?")  # in those two, ? can be part of a name or a pattern


def normalise(location: str) -> str:
    """As `respell`, for what a user gives. A location is stored and shown in clear, so it cannot hold a secret."""
    location = respell(location)
    if re.search(SECRET, location) or UNKNOWN_QUERY.match(location):
        raise BadInputError(
            "A location cannot hold user:password@, a token, a port or a signed query. Give s3://bucket/key or "
            "hf://org/name, and set AWS_* or HF_* variables for the rest."
        )
    return location


def respell(location: str) -> str:
    """An address from the browser becomes `hf://org/name/path@revision`, and a trailing slash goes."""
    if not (match := SCHEME.fullmatch(location)):
        return location.rstrip("/") or location
    location = f"{match[1].lower()}://{match[2].rstrip('/')}"
    endpoint = re.escape(os.environ.get("HF_ENDPOINT", "").rstrip("/") or "https://hf.co")
    address = re.fullmatch(rf"(https?://{HUB_HOST}|{endpoint})/(?P<page>[^?#]*).*", location)
    if not (address and (page := PAGE.fullmatch(address["page"].rstrip("/")))):
        return location
    revision = f"@{page['revision']}" if page["revision"] else ""
    return HUB_SCHEME + unquote(page["repository"] + (page["path"] or "") + revision)


def hub_name(location: str, base: str = "") -> str | None:
    """`org/name[/path][@revision]` if the location is on the Hub. A bare name is, unless it is a path under `base`."""
    location = normalise(location)
    if location.startswith(HUB_SCHEME):
        return location.removeprefix(HUB_SCHEME)
    if "://" in location or os.path.lexists(os.path.join(base, location)):
        return None
    if re.match(f"{HUB_HOST}/", location):
        return hub_name(f"https://{location}")
    if HUB_NAME.fullmatch(location):
        return location
    is_near = os.path.lexists(os.path.join(base, location.partition("/")[0]))  # then it is a mistyped path
    return location if re.match(f"{REPOSITORY}/", location) and not is_near else None


def parse_hub_name(name: str) -> tuple[str, str | None]:
    """The repository and the revision of `org/name[@revision]`."""
    if not HUB_NAME.fullmatch(name := name.rstrip("/")):
        raise BadInputError(f"{HUB_SCHEME}{name} is not of the form hf://org/name or hf://org/name@revision.")
    repository, _, revision = name.partition("@")
    return repository, revision or None
