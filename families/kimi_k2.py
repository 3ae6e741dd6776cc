"""Kimi K2: DeepSeek-V3's classes under a model_type of its own."""

from dataclasses import replace

from . import deepseek_v3

FAMILY = replace(
    deepseek_v3.FAMILY,
    model_type="kimi_k2",
    title="Kimi K2",
    classes=("DeepseekV3ForCausalLM", "KimiK2ForCausalLM"),
    megatron=replace(deepseek_v3.FAMILY.megatron, own_classes="KimiK2", nemo2=None),
    is_usual=lambda facts: facts.n_group == 1 and not facts.num_nextn_predict_layers,
    runs_as="deepseek_v3",
)
