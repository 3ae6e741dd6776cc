"""Tells a run's name that Prefect made up from one that somebody chose. Prefect does not record which it is."""

import re
from typing import Any, cast

from coolname.data import config

# The form suggests one of these, and an animal.
SUGGESTED = re.compile(
    r"(Awesome|Rustic|Small|Gorgeous|Fantastic|Sleek|Intelligent|Unbranded|Refined|Licensed|Generic|Practical"
    r"|Ergonomic|Handcrafted|Tasty|Handmade|Incredible)-[A-Z][a-zñ]{1,5}"
)


def is_made_up(name: str) -> bool:
    adjective, _, animal = name.partition("-")
    return bool(SUGGESTED.fullmatch(name)) or (_is_listed(adjective, "adj_any") and _is_listed(animal, "subj"))


def _is_listed(word: str, group: str) -> bool:
    """In the lists from which the server draws its names."""
    listed = cast(dict[str, Any], config[group])
    return word in listed.get("words", ()) or any(_is_listed(word, own) for own in listed.get("lists", ()))
