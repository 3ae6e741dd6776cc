"""The flags of the old scripts. They used argparse, so argparse reads them here, abbreviations included."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import NoReturn

from ...errors import BadInputError

IGNORED = "accepted and ignored"
CHECKED = "must be that of the source"
NO_CAST = "ignored: the weights keep their dtype"
NEMO_TYPES = ("gpt", "sft", "t5", "bert", "nmt", "bart", "retro")


class _FlagParser(ArgumentParser):
    def __init__(self, script: str, parents: Sequence[ArgumentParser] = ()) -> None:
        super().__init__(f"ckptflow compat {script}", add_help=False, parents=parents)

    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"give a whole number from 1 on, not {text!r}")
    return int(text)


def _path(text: str) -> str:
    if not text:
        raise ArgumentTypeError("the path is empty")
    from ...storage.spelling import normalise

    normalise(text)  # refuses a secret, which the printed line would show
    return text


def _truncator(first: ArgumentParser, _later: ArgumentParser) -> None:
    first.add_argument("--input", type=_path, required=True, help="a folder, or org/name on the Hub")
    first.add_argument("--output", type=_path, required=True, help="a new or empty folder")
    first.add_argument("--keep-num-layers", type=_count, default=5, help="default: 5")


def _change_partitions(first: ArgumentParser, later: ArgumentParser) -> None:
    first.add_argument("--model_file", type=_path, help="the .nemo to read")
    first.add_argument("--target_file", type=_path, required=True, help="the .nemo to write")
    first.add_argument("--tensor_model_parallel_size", type=int, default=-1, help=CHECKED)
    first.add_argument("--target_tensor_model_parallel_size", type=_count, required=True)
    first.add_argument("--model_class", help=CHECKED)
    first.add_argument("--precision", help=NO_CAST)
    first.add_argument("--megatron_legacy", action="store_true", help="Q, K and V have the legacy order")
    first.add_argument("--tokenizer_model_path", type=_path, help="a sentencepiece model to pack")
    later.add_argument("--pipeline_model_parallel_size", type=int, default=-1, help=CHECKED)
    later.add_argument("--target_pipeline_model_parallel_size", type=_count, help="default: the source's")
    later.add_argument("--target_pipeline_model_parallel_split_rank", type=int, default=0)
    later.add_argument("--tp_conversion_only", action="store_true", help="refuse a PP above 1")
    later.add_argument("--model_extracted_dir", type=_path, help="an unpacked .nemo, read in place of --model_file")
    later.add_argument("--tokenizer_vocab_file", type=_path, help="a vocab.json or vocab.txt to pack")
    later.add_argument("--virtual_pipeline_model_parallel_size", type=int, default=1, help="above 1 is refused")
    for name in ("--num_gpu_per_node", "--ckpt_name", "--hparams_file"):
        later.add_argument(name, help=IGNORED)


def _ckpt_to_nemo(first: ArgumentParser, later: ArgumentParser) -> None:
    first.add_argument("--checkpoint_folder", type=_path, required=True, help="the run's folder of checkpoints")
    first.add_argument("--checkpoint_name", type=_path, help="needed if the folder holds several")
    first.add_argument("--hparams_file", type=_path, help="replaces the checkpoint's own config")
    first.add_argument("--nemo_file_path", type=_path, required=True, help="the .nemo to write")
    first.add_argument("--gpus_per_node", help=IGNORED)
    for name in ("tensor_model_parallel_size", "pipeline_model_parallel_size", "pipeline_model_parallel_split_rank"):
        first.add_argument(f"--{name}", type=int, default=-1, help=CHECKED)
    first.add_argument("--model_type", choices=NEMO_TYPES, help=CHECKED)
    first.add_argument("--bcp", action="store_true", help=IGNORED)
    later.add_argument("--precision", help=NO_CAST)
    later.add_argument("--no_pack_nemo_file", action="store_true", help="refused: the output is always an archive")


def _convert_ckpt(first: ArgumentParser, _later: ArgumentParser) -> None:
    first.add_argument("--torch_ckpt_path", type=_path, help="a Hugging Face or Meta folder, or a file name in it")
    first.add_argument("--mindspore_ckpt_path", type=_path, help="default: transform.ckpt")
    first.add_argument("--pre_ckpt_path", type=_path, help="X.ckpt in the old rotary layout; writes X_hf.ckpt")
    first.add_argument("--config_path", type=_path, help="the params.json of --pre_ckpt_path")


SCRIPTS: dict[str, Callable[[ArgumentParser, ArgumentParser], None]] = {
    "model_truncator": _truncator,
    "megatron_change_num_partitions": _change_partitions,
    "megatron_ckpt_to_nemo": _ckpt_to_nemo,
    "convert_ckpt": _convert_ckpt,
}


def _parsers(script: str) -> tuple[_FlagParser, _FlagParser]:
    """The script's first flags are read apart, so that one added later makes no old abbreviation ambiguous."""
    first, later = _FlagParser(script), _FlagParser(script)
    SCRIPTS[script](first, later)
    later.add_argument("--local_rank", type=int, default=-1, help="set by a launcher; only rank 0 works")
    for name in ("--overwrite", "--dry-run", "--json"):
        later.add_argument(name, action="store_true", help="as for ckptflow convert")
    later.add_argument("--validate", help="as for ckptflow convert")
    later.add_argument("--allow", action="append", default=[], metavar="NAME", help="as for ckptflow convert")
    return first, later


def _script_named(word: str) -> str | None:
    """A name, a file or a module: `a/b/convert_ckpt.py` or `sglang.srt.debug_utils.model_truncator`."""
    name = word.rpartition("/")[2].removesuffix(".py").rpartition(".")[2].replace("-", "_")
    return name if name in SCRIPTS else None


def parse(words: Sequence[str]) -> tuple[str, Namespace]:
    if not (script := _script_named(words[0]) if words else None):
        found = f"{words[0]} is no script that compat knows" if words else "Name the script"
        raise BadInputError(f"{found}. Choose from {', '.join(SCRIPTS)}.")
    first, later = _parsers(script)
    rest = [word.replace("-rank", "_rank") if word.partition("=")[0] == "--local-rank" else word for word in words[1:]]
    flags, rest = first.parse_known_args(rest)
    return script, later.parse_args(rest, flags)


def help_for(word: str) -> str:
    if script := _script_named(word):
        return _FlagParser(script, _parsers(script)).format_help().rstrip()
    return (
        "Usage: ckptflow compat SCRIPT [FLAGS]\n\n"
        "Takes an old script's own flags, prints the ckptflow convert line that does the same, and runs it.\n"
        "ckptflow compat SCRIPT --help lists the flags.\n\nScripts:\n  " + "\n  ".join(SCRIPTS)
    )
