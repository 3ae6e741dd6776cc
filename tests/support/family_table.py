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
    from ckptflow.families.common.registry import all_families
    from support import current
    from support.families import MODELS

    rows = [["Family", "`model_type`", *(f"`{name}`" for name in CONFIRMED_BY)], ["---"] * (2 + len(CONFIRMED_BY))]
    for family in all_families():
        name, megatron = family.model_type, family.megatron
        cells = dict(CONFIRMED_BY) if name in MODELS else dict.fromkeys(CONFIRMED_BY, "unconfirmed")
        if name not in MODELS and name in map(current.model_type, current.CASES):
            cells |= CONFIRMED_BY | ({"megatron": "unconfirmed"} if megatron.beyond_flags or family.text else {})
        if name == "sarvam_mla":  # its job asks for Megatron-LM 0.16
            cells["megatron"] = "unconfirmed"
        cells |= {} if megatron.nemo2 else {"nemo2": "no"}
        if megatron.beyond_flags or family.text:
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
