"""The table of docs/families.md, from the declared families and the cases of `make conformance`.

Core: Megatron-LM builds the model from the printed flags, and what it saves converts back. Core 0.16 loads the families
that NeMo has at TP 2, PP 2 and EP 2, and the others' rank files equal what Core 0.21 holds on each rank.
Bridge: its classes build the model from run_config.yaml, and Core loads the weights.
NeMo: it builds the model from context/, and what it then saves converts back bit for bit.
"""

from collections import defaultdict

# Which framework's logits `make conformance` compares, by format. It runs every model of support.families in each.
CONFIRMED_BY = {"megatron": "Core", "megatron-ranks": "Core", "bridge": "Bridge", "nemo2": "NeMo"}


def render():
    from ckptflow.families.common.registry import all_families
    from support import current
    from support.families import MODELS

    alike = defaultdict(list)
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
        alike[tuple(cells.values())].append(f"{family.title} (`{name}`)")
    rows = [["Families, with their `model_type`", *(f"`{name}`" for name in CONFIRMED_BY)]]
    rows += [[", ".join(names), *cells] for cells, names in alike.items()]
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return head + "|---" * len(rows[0]) + "|\n" + "".join(body)
