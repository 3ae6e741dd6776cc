"""What training saved beside an adapter is part of the merged model, and a broken adapter never passes as merged."""

import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.adapters import LOADING, WEIGHTS, edit_adapter, outputs, train
from support.jobs import made, refuses, run, snapshot
from support.models import assert_same_weights, edit_json, edit_weights, load_strictly, make_llama, read_json, weights
from support.tiny import save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TWO = {"num_hidden_layers": 2}
CONFIG = "adapter_config.json"
NORM = "base_model.model.model.norm.weight"
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 40), "v_head.summary.bias": torch.ones(1)}
CLASSIFIER = transformers.AutoModelForSequenceClassification


def save_tokenizer(folder, size=99, added=(), **settings):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{i}>": i for i in range(size)}, unk_token="<3>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<2>", **settings)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    base = make_llama(tmp_path_factory.mktemp("lora") / "base", **TWO)
    save_tokenizer(base)
    adapter = train(base, target_modules=["q_proj", "v_proj"]).adapter
    return base, adapter, made(base, base.with_name("twin"), lora=adapter)


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "base")


@pytest.fixture
def adapter(originals, tmp_path):
    return shutil.copytree(originals[1], tmp_path / "adapter")


@pytest.fixture
def twin(originals):
    return originals[2]


def tuned(model, **fields):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **fields)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    return model


def assert_computes(folder, model, auto=transformers.AutoModelForCausalLM):
    assert torch.allclose(outputs(load_strictly(folder, auto)), outputs(model), atol=1e-4)


def test_added_tokens_come_with_their_rows(base, tmp_path, out):
    adapter = train(base, trainable_token_indices=[99, 100]).adapter
    refuses("rows for 101 tokens, but the tokenizer only 99.*--allow tokenizer-mismatch", base, out, lora=adapter)
    (base / "tokenizer.model").write_text("the same pieces")
    (base / "special_tokens_map.json").write_text('{"eos_token": "<5>"}')
    save_tokenizer(adapter, added=["<plan>", "</plan>"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(made(base, out, lora=adapter))
    assert (tokenizer.encode("<plan></plan>"), tokenizer.eos_token) == ([99, 100], "<2>")
    assert all(snapshot(out)[name] == snapshot(base)[name] for name in ("tokenizer.model", "chat_template.jinja"))
    save_tokenizer(adapter, added=["<plan>", "</plan>", "<tool>"])
    refuses("102 tokens, but the merged model has embeddings for only 101", base, tmp_path / "more", lora=adapter)


def test_a_resized_vocabulary_needs_its_tokenizer(base, tmp_path, out):
    adapter = train(base, vocabulary=104).adapter
    refuses("rows for 104 tokens.*--tokenizer", base, out, lora=adapter)
    save_tokenizer(tmp_path / "words", added="abcde")
    run(base, out, lora=adapter, tokenizer=tmp_path / "words")
    save_tokenizer(adapter, added="abcde")
    back = made(made(base, tmp_path / "core", lora=adapter, to="megatron", tp=2), tmp_path / "back", to="hf")
    assert_same_weights(back, out)
    assert [len(transformers.AutoTokenizer.from_pretrained(folder)) for folder in (out, back)] == [104, 104]


@pytest.mark.parametrize("source_has", ["file", "field"])
@pytest.mark.parametrize("adapter_has", ["file", "only a file", "field", "none"])
def test_the_chat_template_is_the_trained_one(base, adapter, out, source_has, adapter_has):
    shutil.rmtree(base / "additional_chat_templates")
    (base / "chat_template.jinja").unlink()
    if adapter_has != "only a file":
        save_tokenizer(adapter)
    for folder, has in ((base, source_has), (adapter, adapter_has)):
        if has == "field":
            edit_json(folder / "tokenizer_config.json", chat_template=folder.name)
        elif has != "none":
            (folder / "chat_template.jinja").write_text(folder.name)
    template = transformers.AutoTokenizer.from_pretrained(made(base, out, lora=adapter)).chat_template
    assert template == ("base" if adapter_has == "none" else "adapter")


def test_the_models_files_arrive_and_the_runs_do_not(base, adapter, twin, out):
    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    (adapter / "preprocessor_config.json").write_text("{}")
    (adapter / "train.jsonl").write_text("{}")
    save_file(VALUE_HEAD, adapter / "value_head.safetensors")
    torch.save(VALUE_HEAD, adapter / "pytorch_model.bin")
    torch.save({NORM: torch.zeros(40)}, adapter / "optimizer.pt")
    save_file({name: tensor + 1 for name, tensor in weights(base).items()}, adapter / "model.safetensors")
    shutil.copytree(adapter, adapter / "ref")
    assert "train.jsonl beside the adapter" in str(run(base, out, lora=adapter).report.dropped)
    arrived = {name: name for name in ("generation_config.json", "preprocessor_config.json", "value_head.safetensors")}
    arrived["value_head.bin"] = "pytorch_model.bin"
    assert snapshot(out) == snapshot(twin) | {name: snapshot(adapter)[old] for name, old in arrived.items()}


def test_a_folder_may_hold_both_the_base_and_the_adapter(base, adapter, twin, out):
    for name in (CONFIG, WEIGHTS):
        shutil.copy(adapter / name, base)
    assert snapshot(made(base, out, lora=base)) == snapshot(twin)


@pytest.mark.parametrize("file", ["non_lora_trainables.bin", "norms.safetensors"])
def test_tensors_beside_the_adapter_are_merged(base, adapter, twin, tmp_path, out, file):
    save = torch.save if file.endswith(".bin") else save_file
    save({NORM: (norm := torch.randn(40))}, adapter / file)
    assert_same_weights(made(base, out, lora=adapter), weights(twin) | {"model.norm.weight": norm})
    save({NORM: norm, "base_model.model.model.mm_projector.weight": torch.ones(2, 2)}, adapter / file)
    refuses(f"{file} beside the adapter holds model.mm_projector.weight", base, tmp_path / "other", lora=adapter)
    assert snapshot(made(base, tmp_path / "other", lora=adapter, exclude=file)) == snapshot(twin)


def test_a_config_beside_the_adapter_is_followed(base, tmp_path, out):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, rope_parameters=rope, max_position_embeddings=384)
    model = tuned(model, target_modules=["q_proj"])
    model.save_pretrained(adapter := tmp_path / "adapter")
    model.config.save_pretrained(adapter)
    assert_computes(made(base, out, lora=adapter), model)
    assert read_json(out / "config.json")["max_position_embeddings"] == 384
    assert_computes(made(made(base, tmp_path / "core", lora=adapter, to="megatron"), tmp_path / "back", to="hf"), model)


def test_a_config_that_training_only_respelt_changes_nothing(base, adapter, twin, out):
    loading = {"dtype": "float16", "use_cache": False, "quantization_config": {"load_in_4bit": True}}
    config = shutil.copy(base / "config.json", adapter / "config.json")
    edit_json(config, ["rope_parameters", "mlp_bias"], rope_theta=5000.0, rope_scaling=None, **loading)
    assert snapshot(made(base, out, lora=adapter)) == snapshot(twin)


@pytest.mark.parametrize(
    ("fields", "match"),
    [
        ({"intermediate_size": 64}, "changes intermediate_size, and no longer fits"),
        ({"model_type": "llava_llama"}, "model_type 'llava_llama'.*--allow config-mismatch"),
        ({"vocab_size": 104}, "vocab_size of 104.*--allow partial-adapter"),
        ({"tie_word_embeddings": True}, "sets tie_word_embeddings"),
    ],
)
def test_a_config_that_contradicts_the_weights_is_refused(base, adapter, out, fields, match):
    edit_json(shutil.copy(base / "config.json", adapter / "config.json"), **fields)
    refuses(match, base, out, lora=adapter)


@pytest.mark.parametrize(
    ("model_type", "task", "labels", "fields"),
    [
        ("llama", "SequenceClassification", 1, {"task_type": "SEQ_CLS"}),
        ("llama", "SequenceClassification", 3, {"modules_to_save": ["score"]}),
        ("llama", "SequenceClassification", 1, {"modules_to_save": ["score"], "task_type": "FEATURE_EXTRACTION"}),
        ("llama", "TokenClassification", 5, {"task_type": "TOKEN_CLS"}),
        ("gpt2", "SequenceClassification", 2, {"task_type": "SEQ_CLS"}),
        ("roberta", "SequenceClassification", 3, {"task_type": "SEQ_CLS"}),
        ("bert", "QuestionAnswering", 2, {"task_type": "QUESTION_ANS"}),
    ],
    ids=str,
)
def test_an_adapters_own_head(tmp_path, out, model_type, task, labels, fields):
    auto = getattr(transformers, f"AutoModelFor{task}")
    body = transformers.AutoModel if model_type == "gpt2" else transformers.AutoModelForCausalLM
    base = save_tiny(model_type, tmp_path / "base", body, {"n_layer": 2} if model_type == "gpt2" else TWO)
    model = tuned(auto.from_pretrained(base, num_labels=labels, **LOADING), **fields)
    model.save_pretrained(tmp_path / "adapter")
    assert_computes(made(base, out, lora=tmp_path / "adapter"), model, auto)
    assert read_json(out / "config.json")["architectures"] == [type(model.get_base_model()).__name__]
    assert len(weights(out)) == len(model.merge_and_unload().state_dict())


def test_a_head_from_any_source_and_only_to_hugging_face(base, tmp_path, out):
    model = tuned(CLASSIFIER.from_pretrained(base, id2label={0: "a", 1: "b", 2: "c"}), task_type="SEQ_CLS")
    model.save_pretrained(adapter := tmp_path / "adapter")
    model.config.save_pretrained(adapter)
    run(made(base, tmp_path / "core", to="megatron"), out, lora=adapter, to="hf")
    assert_computes(out, model, CLASSIFIER)
    assert transformers.AutoConfig.from_pretrained(out).id2label[2] == "c"
    refuses("architectures", base, tmp_path / "none", lora=adapter, to="megatron")
    edit_adapter(adapter, lambda tensors: {name: t for name, t in tensors.items() if "score" not in name})
    refuses("trained for SequenceClassification, but holds no score", base, tmp_path / "none", lora=adapter)


def test_an_adapter_that_changes_nothing(base, adapter, tmp_path, out):
    edit_json(adapter / CONFIG, lora_alpha=0)
    refuses("lora_alpha is 0.*--allow idle-adapter", base, out, lora=adapter)
    assert_same_weights(made(base, out, lora=adapter, allow="idle-adapter"), base)
    edit_json(adapter / CONFIG, lora_alpha=5, alpha_pattern={"v_proj": 0})
    run(base, tmp_path / "queries", lora=adapter)
    unchanged = {NORM: weights(base)["model.norm.weight"]}
    edit_adapter(adapter, lambda tensors: {name: t * ("_A" in name) for name, t in tensors.items()} | unchanged)
    refuses("each lora_B is zero", base, tmp_path / "norm", lora=adapter)
    edit_adapter(adapter, lambda tensors: tensors | {NORM: torch.ones(40)})
    assert_same_weights(
        made(base, tmp_path / "norm", lora=adapter), weights(base) | {"model.norm.weight": torch.ones(40)}
    )


@pytest.mark.parametrize(
    ("gone", "fields", "match"),
    [
        ("layers.1.", {}, "target_modules .* model.layers.1.self_attn.q_proj"),
        ("layers.1.", {"target_modules": "all-linear"}, "model.layers.1.self_attn.q_proj"),
        ("v_proj", {}, "model.layers.0.self_attn.v_proj"),
        ("v_proj", {"target_modules": r".*\.[qv]_proj"}, "model.layers.0.self_attn.v_proj"),
        (None, {"target_modules": ["q_proj", "v_proj", "embed_tokens"]}, "model.embed_tokens"),
        (None, {"modules_to_save": ["lm_head"]}, "modules_to_save .* lm_head"),
        (None, {"trainable_token_indices": [3]}, "trainable_token_indices"),
        (None, {"lora_bias": True}, "lora_bias"),
    ],
)
def test_an_adapter_that_lacks_what_its_config_calls_for(base, adapter, out, gone, fields, match):
    edit_json(adapter / CONFIG, **fields)
    edit_adapter(adapter, lambda tensors: {name: t for name, t in tensors.items() if not (gone and gone in name)})
    refuses(f"{match}.*--allow partial-adapter", base, out, lora=adapter)


@pytest.mark.parametrize(
    "fields",
    [
        {"layers_to_transform": 0, "layers_pattern": "layers", "target_modules": ["q_proj"]},
        {"target_modules": r".*\.0\..*_proj"},
        {"target_modules": ["layers.1.mlp.up_proj", "q_proj", "unheard_of"]},
        {"exclude_modules": ["layers.0.mlp.up_proj", "v_proj"]},
        {"exclude_modules": r".*\.1\..*"},
        {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["layers.1.mlp", "absent"]},
    ],
    ids=str,
)
def test_an_adapter_that_is_meant_for_some_modules_is_whole(base, out, fields):
    trained = train(base, **fields)
    assert torch.allclose(outputs(load_strictly(made(base, out, lora=trained.adapter))), trained.logits, atol=1e-4)


def test_modules_that_training_did_not_load_need_no_factors(tmp_path, out):
    base = save_tiny("gemma3n_text", tmp_path / "base")
    adapter = train(base, target_modules=["k_proj"]).adapter
    key = weights(base)["model.layers.0.self_attn.k_proj.weight"]
    unused = ("model.layers.7.self_attn", "model.vision_tower.layers.0", "mtp.layers.0.self_attn")
    edit_weights(base, {f"{module}.k_proj.weight": key for module in unused})
    assert not run(base, out, lora=adapter).report.allowed
    edit_adapter(adapter, lambda tensors: {name: t for name, t in tensors.items() if ".3." not in name})
    refuses(r"for model.layers.3.self_attn.k_proj\. ", base, tmp_path / "half", lora=adapter)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight", NORM])
def test_an_adapter_that_is_not_finite(base, adapter, out, name, value):
    tensors = load_file(adapter / WEIGHTS) | {NORM: torch.ones(40)}
    tensors[name].view(-1)[-1] = value
    save_file(tensors, adapter / WEIGHTS)
    refuses(f"adapter holds NaN or infinity in {name},", base, out, lora=adapter, validate="none")


@pytest.mark.parametrize("narrowed", ["source", "output"])
def test_an_update_that_rounding_would_undo(base, adapter, tmp_path, out, narrowed):
    edit_adapter(adapter, lambda tensors: {name: t * (1e-3 if "_B" in name else 1) for name, t in tensors.items()})
    source = made(base, tmp_path / "narrow", dtype="bf16") if narrowed == "source" else base
    options = {"dtype": "bf16"} if narrowed == "output" else {}
    refuses(r"too small for bfloat16: about \d\d% .*--dtype fp32.*idle-adapter", source, out, lora=adapter, **options)
    assert not run(source, out, lora=adapter, dtype="fp32").report.allowed


@pytest.mark.parametrize("whole", [False, True], ids=["trained", "whole"])
@pytest.mark.parametrize(
    "fields",
    [
        {
            "target_modules": ["q_proj"],
            "use_dora": True,
            "modules_to_save": ["lm_head"],
            "trainable_token_indices": [5],
        },
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
    ids=["dora", "embedding"],
)
def test_a_state_dict_with_the_adapters_name_in_its_keys(base, tmp_path, out, fields, whole):
    model = tuned(transformers.AutoModelForCausalLM.from_pretrained(base), **fields)
    model.save_pretrained(adapter := tmp_path / "adapter")
    state = {f"module.{name}".replace("default", "mine"): t for name, t in model.state_dict().items()}
    edit_adapter(adapter, lambda _: {name: t for name, t in state.items() if whole or "mine" in name})
    assert_computes(made(base, out, lora=adapter), model)
    edit_adapter(adapter, lambda own: own | {name.replace("mine", "other"): t for name, t in own.items()})
    refuses("several adapters: mine, other", base, tmp_path / "two", lora=adapter)


def test_an_unmerged_model_is_called_so(base, out):
    model = tuned(transformers.AutoModelForCausalLM.from_pretrained(base), target_modules=["q_proj"])
    (base / "model.safetensors").unlink()
    for state in (model.state_dict(), model.get_base_model().state_dict()):
        torch.save(state, base / "pytorch_model.bin")
        refuses("unmerged LoRA model.*merge_and_unload", base, out, to="hf")
    edit_json(base / "config.json", model_type="own", auto_map={"AutoModel": "own.WithAdapterBuiltIn"})
    assert weights(made(base, out, to="hf")).keys() == state.keys()


@pytest.mark.parametrize("prefix", ["base_model.model.", "_forward_module.", "pretrained_model.", "model.", "net.lm."])
def test_a_wrappers_words_leave_a_models_names(base, out, prefix):
    bare = weights(base)
    wrapped = {prefix + name.replace("q_proj.", "q_proj.base_layer."): tensor for name, tensor in bare.items()}
    edit_weights(base, dict.fromkeys(bare) | wrapped)
    assert_same_weights(made(base, out), bare)
