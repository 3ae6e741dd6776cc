"""Awkward tiny models that transformers writes, and ways to read and change checkpoints with the real libraries."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

transformers.logging.disable_progress_bar()

IDS = [5, 9, 17, 4, 33, 21, 8, 12]
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "vocab_size": 101,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-4,
    "rope_theta": 5000.0,
}
SIDE_FILES = {
    "tokenizer.json": '{"model": "é"}',
    "tokenizer_config.json": "{}",
    "chat_template.jinja": "{{ messages }}\r\n",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "LICENSE": "A licence.",
    "NOTICE": "",
}


def save_random(config, folder, dtype=torch.float32, seed=0, model_class=transformers.AutoModelForCausalLM, **saving):
    """Every value is distinct, those of norms and biases too."""
    torch.manual_seed(seed)
    model = model_class.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder, **saving)
    return folder


def make_llama(folder, dtype=torch.float32, seed=0, max_shard_size="50GB", **fields):
    save_random(transformers.LlamaConfig(**SIZES | fields), folder, dtype, seed, max_shard_size=max_shard_size)
    for name, text in SIDE_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def weights(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def bits(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_weights(actual, expected):
    actual, expected = (side if isinstance(side, dict) else weights(side) for side in (actual, expected))
    assert expected
    assert sorted(actual) == sorted(expected)
    assert [name for name in expected if bits(actual[name]) != bits(expected[name])] == []


def load_strictly(folder, model_class=transformers.AutoModelForCausalLM):
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(folder):
    return load_strictly(folder)(torch.tensor([IDS])).logits[0]


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, remove=(), **fields):
    path.write_text(json.dumps({key: value for key, value in read_json(path).items() if key not in remove} | fields))


def edit_weights(folder, changes):
    """None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in (weights(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
