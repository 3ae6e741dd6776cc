"""The old scripts' command lines give what the frameworks themselves saved."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from ckptflow.cli.app import run
from ckptflow.formats.nemo1.model import TARGETS
from support import nemo
from support.jobs import snapshot
from support.llama_formats import unpack
from support.models import make_llama

RESHARD, PACKAGE = "megatron_change_num_partitions", "megatron_ckpt_to_nemo"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def compat(capsys):
    def call(line, status=0):
        found = run(["compat", *shlex.split(line)])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return call


@pytest.fixture(scope="module")
def mindspore(tmp_path_factory):
    return unpack("mindspore", tmp_path_factory.mktemp("mindspore"))


def resharding(model, tp=1, pp=1, to=2):
    source = nemo.saved(model, tp, pp)
    return f"{RESHARD} --model_file {source} --target_file out.nemo --target_tensor_model_parallel_size {to}"


def packaging(folder, output="out.nemo"):
    folder = nemo.fixture("lightning") / folder
    name = min(path.name for path in folder.rglob("*-last*"))
    return f"{PACKAGE} --checkpoint_folder {folder} --checkpoint_name {name} --nemo_file_path {output}"


def assert_is(model, tp, pp, archive="out.nemo"):
    found, expected = nemo.opened(archive), nemo.opened(nemo.saved(model, tp, pp))
    nemo.assert_same_weights(found, expected, extra_state=False)
    for name in ("target", "tensor_model_parallel_size", "pipeline_model_parallel_size", "precision"):
        assert found.config[name] == expected.config[name]


def test_the_truncator_keeps_five_layers_by_default(compat, tmp_path):
    source = load_file(make_llama(tmp_path / "big", num_hidden_layers=7) / "model.safetensors")
    (tmp_path / "small").mkdir()
    printed = compat("model_truncator --input big --output small")
    assert printed.out.splitlines()[0] == "ckptflow convert big small --to hf --layers 5 --direct"
    kept = {name: value for name, value in source.items() if ".5." not in name and ".6." not in name}
    nemo.assert_same_tensors(load_file("small/model.safetensors"), kept)
    assert json.loads((tmp_path / "small/config.json").read_text())["num_hidden_layers"] == 5


@pytest.mark.parametrize(
    "line",
    [
        "model_truncator.py --input=llama --output=cut --keep-num-layers=2",
        "python/sglang/srt/debug_utils/model_truncator.py --i llama --o cut --keep 2",
        "sglang.srt.debug_utils.model_truncator --local-rank=0 --in llama --out cut --keep-num-layers 9 --k 2",
    ],
)
def test_spellings_of_argparse_and_of_the_script(compat, llama, line):
    assert compat(line).out.startswith("ckptflow convert llama cut --to hf --layers 2 --direct\n")


def test_hazards_can_be_allowed(compat, llama):
    allowed = "--allow non-finite --allow no-tokenizer"
    assert allowed in compat(f"model_truncator --input llama --output cut --keep 1 {allowed}").out


def test_the_truncator_takes_a_name_on_the_hub(compat, hub, llama):
    hub.publish("org/tiny", llama)
    printed = compat("model_truncator --input org/tiny --output cut --keep-num-layers 1 --json")
    assert json.loads(printed.out)["layers"] == 1
    assert printed.err.startswith("ckptflow convert org/tiny cut ")


@pytest.mark.parametrize(
    ("model", "kind", "tp", "to"),
    [("gpt", "gpt", 1, 4), ("gpt_legacy", "gpt", 2, 1), ("gpt_bf16", "gpt", 1, 2), ("llama", "gpt", 4, 2)]
    + [(kind, kind, 2, 1) for kind in ("t5", "bert", "nmt", "bart", "retro")],
)
def test_resharding_gives_nemos_own_archive_and_never_casts(compat, model, kind, tp, to):
    flags = f"--tensor_model_parallel_size={tp} --model_class {TARGETS[kind]} --precision 16 --num_gpu_per_node 8"
    assert "--precision is ignored" in compat(f"{resharding(model, tp, to=to)} {flags}").err
    assert_is(model, to, 1)


def test_resharding_with_the_flags_of_later_versions(compat, tmp_path):
    for name, content in nemo.members(nemo.saved("t5")).items():
        (path := tmp_path / "unpacked" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    compat(
        f"{RESHARD} --model_extracted_dir unpacked --target_file out.nemo --tensor_model_parallel_size=-1 "
        "--pipeline_model_parallel_size -1 --target_tensor_model_parallel_size 2 "
        "--target_pipeline_model_parallel_size 2 --target_pipeline_model_parallel_split_rank 1"
    )
    assert_is("t5", 2, 2)


def test_megatron_legacy_serves_an_archive_that_does_not_say_so(compat, tmp_path):
    nemo.edited(nemo.saved("gpt_legacy", 2), tmp_path / "in.nemo", lambda fields: fields.pop("megatron_legacy"))
    compat(f"{RESHARD} --model_file in.nemo --target_file out.nemo --target_t 4 --megatron_legacy")
    assert_is("gpt_legacy", 4, 1)


def test_a_tokenizer_model_is_packed_only_where_nemo_would_open_it(compat, tmp_path):
    pieces = nemo.fixture("hf/llama/tokenizer.model")
    nemo.edited(nemo.saved("llama"), tmp_path / "in.nemo", lambda fields: fields["tokenizer"].update(model="/gone"))
    compat(f"{RESHARD} --model_file in.nemo --target_file llama.nemo --target_t 2 --tokenizer {pieces}")
    assert nemo.opened("llama.nemo").config["tokenizer"]["model"] == pieces.read_bytes()
    assert "is ignored" in compat(f"{resharding('gpt')} --tokenizer_model_path {pieces}").err
    assert nemo.opened("out.nemo").config["tokenizer"] == nemo.opened(nemo.saved("gpt")).config["tokenizer"]


@pytest.mark.parametrize(
    ("kind", "tp", "pp"), [("gpt", 2, 2), ("t5", 2, 2), ("bert", 1, 1), ("nmt", 2, 1), ("bart", 2, 1), ("retro", 2, 1)]
)
def test_packaging_gives_nemos_own_archive(compat, kind, tp, pp):
    folder = f"{kind}_tp{tp}_pp{pp}"
    compat(
        f"{packaging(folder)} --hparams_file {nemo.fixture('lightning') / folder}/hparams.yaml --gpus_per_node 8 "
        f"--tensor_model_parallel_size {tp} --pipeline_model_parallel_size {pp} --model_type {kind} --bcp "
        "--pipeline_model_parallel_split_rank 1 --local_rank -1 --precision bf16-mixed"
    )
    assert_is(kind, tp, pp)


@pytest.mark.parametrize(
    ("folder", "layout"),
    [("gpt_tp1_pp1", ("gpt", 1, 1)), ("gpt_tp2_pp1", ("gpt", 2, 1)), ("llama_zarr_tp2_pp2", ("llama", 2, 2))],
)
def test_the_archive_may_go_among_the_checkpoints(compat, tmp_path, folder, layout):
    before = snapshot(copy := shutil.copytree(nemo.fixture("lightning") / folder, tmp_path / "run"))
    for _ in range(2):
        compat(packaging(copy, "run/out.nemo"))
    assert_is(*layout, "run/out.nemo")
    assert before.items() <= snapshot(copy).items()


def test_sft_needs_its_target(compat, tmp_path):
    message = compat(f"{packaging('gpt_tp1_pp1')} --model_type sft", status=2).err
    (tmp_path / "sft.yaml").write_text(message.split("`")[1])
    compat(f"{packaging('gpt_tp1_pp1')} --model_type sft --hparams_file sft.yaml")
    assert nemo.opened("out.nemo").config["target"].endswith(".MegatronGPTSFTModel")


@pytest.mark.parametrize("path", ["hf", "hf/", "hf/hf.bin", "hf/model.safetensors"])
def test_convert_ckpt_gives_mindspores_own_file(compat, mindspore, tmp_path, path):
    compat(f"convert_ckpt --torch_ckpt_path {mindspore}/bf16/{path}")
    assert (tmp_path / "transform.ckpt").read_bytes() == (mindspore / "bf16/checkpoint/model.ckpt").read_bytes()


def test_convert_ckpt_reads_metas_shards(compat, tmp_path):
    case = unpack("meta", tmp_path / "meta") / "llama3-2shards"
    compat(f"convert_ckpt --torch_ckpt_path {case}/checkpoint/consolidated.00.pth --mindspore_ckpt_path a")
    compat(f"convert_ckpt --torch_ckpt_path {case}/hf --mindspore_ckpt_path b.ckpt")
    assert (tmp_path / "a.ckpt").read_bytes() == (tmp_path / "b.ckpt").read_bytes()


@pytest.mark.parametrize("case", ["old-layout", "old-layout-gqa"])
def test_convert_ckpt_renews_the_rotary_layout(compat, mindspore, tmp_path, case):
    folder = shutil.copytree(mindspore / case / "checkpoint", tmp_path / "a.ckpt.d")
    for _ in range(2):
        compat("convert_ckpt --pre_ckpt_path a.ckpt.d/model.ckpt --config_path a.ckpt.d/params.json")
    assert (folder / "model_hf.ckpt").read_bytes() == (mindspore / case / "expected/model.ckpt").read_bytes()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (lambda: "", "Choose from model_truncator"),
        (lambda: "truncate.py", "truncate.py is no script"),
        (lambda: "model_truncator --input a", "required: --output"),
        (lambda: "model_truncator --input a --output b --keep-num-layers 0", "--keep-num-layers: give a whole"),
        (lambda: "model_truncator --input a --output b --tp 2", "Unrecognized arguments: --tp"),
        (lambda: f"model_truncator --input {nemo.fixture('hf/llama')} --output b --keep 50", "50"),
        (lambda: f"{resharding('gpt', 2)} --tensor_model_parallel_size 4", "is 4, but .* TP 2"),
        (lambda: f"{resharding('gpt', 2, 2)} --pipeline_model_parallel_size 1", "is 1, but .* PP 2"),
        (lambda: f"{resharding('gpt', 2, 2)} --tp_conversion_only", "has PP 2"),
        (lambda: f"{resharding('t5')} --model_class {TARGETS['gpt']}", "holds a t5 model"),
        (lambda: f"{resharding('gpt')} --model_class my.Model", "my.Model, but .*MegatronGPTModel"),
        (lambda: f"{resharding('gpt')} --virtual_pipeline_model_parallel_size 2", "interleaved"),
        (lambda: f"{resharding('gpt')} --target_file out.tar", "must end in .nemo"),
        (lambda: f"{resharding('gpt')} --model_file {nemo.fixture('hf/gpt')}", "not one of NeMo 1"),
        (lambda: f"{packaging('gpt_tp2_pp1')} --tensor_model_parallel_size 1", "is 1, but .* TP 2"),
        (lambda: f"{packaging('t5_tp2_pp2')} --pipeline_model_parallel_split_rank 2", "starts at stage 1"),
        (lambda: f"{packaging('gpt_tp1_pp1')} --model_type bert", "holds a gpt model"),
        (lambda: f"{packaging('nmt_tp1_pp1')} --model_type t5", "holds a nmt model"),
        (lambda: f"{packaging('bart_tp1_pp1')} --model_type t5", "holds a bart model"),
        (lambda: f"{packaging('gpt_tp1_pp1')} --no_pack_nemo_file", "always an archive"),
        (lambda: "convert_ckpt", "Give --torch_ckpt_path"),
        (lambda: "convert_ckpt --torch_ckpt_path a --pre_ckpt_path b.ckpt", "go together"),
        (lambda: "convert_ckpt --torch_ckpt_path a --mindspore_ckpt_path b/", "is a folder"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(compat, tmp_path, line, cause):
    assert re.search(cause, compat(line(), status=2).err)
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}


def test_an_existing_output_is_replaced_only_when_asked(compat, llama, tmp_path):
    (tmp_path / "out.nemo").write_text("precious")
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/notes.txt").write_text("precious")
    for line in (resharding("gpt"), "model_truncator --input llama --output cut --keep 1"):
        assert "--overwrite" in compat(line, status=2).err
    assert (tmp_path / "out.nemo").read_text() == (tmp_path / "cut/notes.txt").read_text() == "precious"
    compat(f"{resharding('gpt')} --overwrite")
    assert_is("gpt", 2, 1)


@pytest.mark.parametrize("script", ["model_truncator", RESHARD, PACKAGE, "convert_ckpt"])
def test_the_printed_line_gives_the_same_bytes_in_a_shell(compat, mindspore, tmp_path, script):
    odd, made = "it's $HOME; é*", tmp_path / "-made `here`"
    sources = {PACKAGE: nemo.fixture("lightning/t5_tp2_pp2"), "convert_ckpt": mindspore / "fp16/hf"}
    shutil.copytree(sources.get(script, nemo.fixture("hf/llama")), odd)
    shutil.copy(nemo.saved("llama"), f"{odd}.nemo")
    flags = {
        "model_truncator": [f"--input={odd}", f"--output={made.name}/cut", "--keep=1"],
        RESHARD: [f"--model_file={odd}.nemo", f"--target_file={made.name}/a.nemo", "--target_t=2"],
        PACKAGE: [f"--checkpoint_folder={odd}", f"--nemo_file_path={made.name}/a.nemo", "--model_type=t5"],
        "convert_ckpt": [f"--torch_ckpt_path={odd}/hf.bin", f"--mindspore_ckpt_path={made.name}/a.ckpt"],
    }[script]
    line = compat(shlex.join([script, *flags])).out.splitlines()[0]

    def contents():
        return {name: content for name, content in snapshot(made).items() if not name.endswith("ckptflow.json")}

    first = contents()
    shutil.rmtree(made)
    subprocess.run(f'ckptflow() {{ {shlex.quote(sys.executable)} -m ckptflow "$@"; }}; {line}', shell=True, check=True)
    assert first
    assert contents() == first


@pytest.mark.parametrize(
    ("variables", "flag"),
    [({"RANK": "8", "LOCAL_RANK": "0"}, "--local_rank 0"), ({"LOCAL_RANK": "1"}, ""), ({}, "--local-rank=3")],
)
def test_other_ranks_do_nothing(compat, tmp_path, monkeypatch, variables, flag):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "nothing to do" in compat(f"{packaging('gpt_tp2_pp1')} {flag}").err
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("launcher", ["torch.distributed.run", "torch.distributed.launch"])
def test_under_a_launcher_only_rank_0_works(launcher):
    """The first is torchrun. The second also passes --local-rank, before every other argument."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m {launcher} --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port} -m ckptflow compat"
    line = f"{launch} {packaging('gpt_tp2_pp1')} --gpus_per_node 2 --tensor_model_parallel_size 2 --model_type gpt"
    done = subprocess.run([sys.executable, *shlex.split(line)], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("ckptflow convert "), done.stderr.count("Rank 1 has nothing to do")) == (1, 1)
    assert_is("gpt", 2, 1)


def test_help_lists_the_scripts_and_their_flags(compat):
    assert PACKAGE in compat("--help").out
    assert all(flag in compat(f"{RESHARD}.py -h").out for flag in ("--model_class", "--overwrite"))
