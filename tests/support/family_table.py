"""The table of docs/families.md, from the declared families and the cases of `make conformance`.

Run this file to bring the page up to date.
"""

import re
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
# Which framework's logits `make conformance` compares, by format. It runs every model of support.families in each.
CONFIRMED_BY = {"megatron": "Core", "megatron-ranks": "Core", "bridge": "Bridge", "nemo2": "NeMo"}


def render():
    from ckptflow.formats import megatron
    from ckptflow.model.families import FAMILIES
    from support.families import MODELS

    formats = [known.name for known in megatron.FORMATS]
    rows = [["Family", "`model_type`", *(f"`{name}`" for name in formats)], ["---"] * (2 + len(formats))]
    for name, family in FAMILIES.items():
        cells = {to: CONFIRMED_BY[to] if name in MODELS and to in CONFIRMED_BY else "unconfirmed" for to in formats}
        if family.traits.get("scaled_embedding"):
            cells |= {to: f"{cells[to]} ¹" for to in ("megatron", "megatron-ranks")}
        if name == "gemma2":
            cells |= {to: f"{cells[to]} ²" for to in ("bridge", "nemo2")}
        if name == "gemma3_text":
            cells["bridge"] += " ⁴"
        rows.append([family.title + (" ³" if family.needs_code else ""), f"`{name}`", *cells.values()])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    sys.path[0] = str(TESTS)
    page = TESTS.parent / "docs" / "families.md"
    page.write_text(re.sub(r"\| Family \|.*\n(\|.*\n)*", lambda _: render(), page.read_text(), count=1))
