"""Judging a cut by transformers: it loads strictly, and its layers compute what they did in the source."""

import torch
import transformers

from support.models import IDS, load_strictly

CAUSAL_LM = transformers.AutoModelForCausalLM
# More than one stream passes through their layers, so only the layers that keep their place can be compared.
CANNOT_SKIP = ("inkling2_text", "reformer", "xlm")


def stacks_of(model, depths):
    """The outermost lists of layers that have one of these lengths."""
    found = {}
    for name, module in model.named_modules():
        is_stack = isinstance(module, torch.nn.ModuleList) and len(module) in depths
        if (
            is_stack
            and "vision" not in name
            and name.rpartition(".")[2] in ("layers", "layer", "h", "blocks", "block", "ffns")
        ):
            found.setdefault(name, module)
    return {name: stack for name, stack in found.items() if not any(name.startswith(f"{other}.") for other in found)}


def inputs_for(model):
    ids = torch.tensor([IDS])
    if model.main_input_name == "input_features":
        sound = torch.linspace(-1, 1, model.config.num_mel_bins * 2 * model.config.max_source_positions)
        return {"input_features": sound.view(1, model.config.num_mel_bins, -1), "decoder_input_ids": ids}
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


@torch.no_grad()
def layer_outputs(model, stacks, kept=None):
    """What each kept layer gives. The others still run, but hand their input on."""
    outputs, hooks = {}, []

    def watch(key, is_kept):
        def hook(_layer, args, keywords, result):
            is_several = isinstance(result, tuple | list)
            if is_kept:
                outputs[key] = (result[0] if is_several else result).clone()
                return None
            if model.config.model_type in CANNOT_SKIP:
                return None
            given = args[0] if args else keywords["hidden_states"]
            return (given, *result[1:]) if is_several else given

        return hook

    for name, stack in stacks.items():
        layers = [layer for layer in kept if layer < len(stack)] if kept else range(len(stack))
        for at, layer in enumerate(stack):
            key = name, layers.index(at) if at in layers else None
            hooks.append(layer.register_forward_hook(watch(key, at in layers), with_kwargs=True))
    try:
        torch.manual_seed(0)
        result = model(**inputs_for(model))
    finally:
        for hook in hooks:
            hook.remove()
    return outputs | {"logits": result[0]}


def assert_cut(source, folder, kept, model_class=CAUSAL_LM, depths=(8,)):
    """`source` is the loaded whole model. Returns the cut one."""
    whole, cut = stacks_of(source, depths), load_strictly(folder, model_class)
    own = {name: cut.get_submodule(name) for name in whole}
    assert whole
    assert {name: len(stack) for name, stack in own.items()} == {
        name: sum(layer < len(stack) for layer in kept) for name, stack in whole.items()
    }
    expected, actual = layer_outputs(source, whole, kept), layer_outputs(cut, own)
    assert expected.keys() == actual.keys()
    if source.config.model_type in CANNOT_SKIP:
        expected = {key: values for key, values in expected.items() if key != "logits" and kept[key[1]] == key[1]}
    for key, values in expected.items():
        torch.testing.assert_close(
            actual[key], values, rtol=1e-4, atol=1e-5, msg=lambda text, key=key: f"{key}: {text}"
        )
    return cut


def assert_generates(model):
    ids = torch.tensor([IDS])
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape[1] == len(IDS) + 2
