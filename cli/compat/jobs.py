"""What each old script's flags mean, as the arguments of `ckptflow convert`."""

import os
import re
import sys
from argparse import Namespace
from typing import NamedTuple

from ...errors import BadInputError, printable
from ...formats.nemo1.model import NEMO_NAMES, TARGETS, NemoModel, nemo_of
from ...pipeline.job import find_cache_dir
from ...pipeline.plan.source import open_source
from ...storage import Storage

MODEL_CLASS = re.compile(r"Megatron(GPT|T5|Bert|BART|NMT|Retrieval)\w*Model")
WEIGHT_SUFFIXES = (".bin", ".pth", ".pt", ".safetensors")
FIRST_RANK_FOLDERS = ("", "mp_rank_00", "tp_rank_00_pp_rank_000")
SFT_CLASS = "nemo.collections.nlp.models.language_modeling.megatron_gpt_sft_model.MegatronGPTSFTModel"

Options = dict[str, str | int | None]  # by convert's flag; True is a switch, and None or False is left out


class Conversion(NamedTuple):
    source: str
    destination: str
    options: Options


def convert_arguments(script: str, flags: Namespace) -> list[str]:
    source, destination, options = {
        "model_truncator": _truncator,
        "megatron_change_num_partitions": _change_partitions,
        "megatron_ckpt_to_nemo": _ckpt_to_nemo,
        "convert_ckpt": _convert_ckpt,
    }[script](flags)
    options |= {"validate": flags.validate, "overwrite": flags.overwrite, "dry-run": flags.dry_run, "json": flags.json}
    arguments = ["convert", *(f"./{path}" if path.startswith("-") else path for path in (source, destination))]
    for name, value in (options | {"direct": True}).items():
        if value is True:
            arguments.append(f"--{name}")
        elif value:
            arguments += [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
    return arguments + [word for name in flags.allow for word in ("--allow", name)]


def _truncator(flags: Namespace) -> Conversion:
    return Conversion(flags.input, flags.output, {"to": "hf", "layers": flags.keep_num_layers})


def _change_partitions(flags: Namespace) -> Conversion:
    if not (source := flags.model_extracted_dir or flags.model_file):
        raise BadInputError("Give the source with --model_file or --model_extracted_dir.")
    if flags.virtual_pipeline_model_parallel_size > 1:
        raise BadInputError("--virtual_pipeline_model_parallel_size: interleaved pipelines' rank files are not read.")
    _require_archive("--target_file", flags.target_file)
    kind = _kind_of_class(flags.model_class) if flags.model_class else None
    model = _open_nemo(source, kind, f"--model_class {flags.model_class}", legacy=flags.megatron_legacy)
    if flags.model_class and not kind and flags.model_class != model.fields["target"]:
        raise BadInputError(f"--model_class is {flags.model_class}, but {source} holds a {model.fields['target']}.")
    _require_sizes(flags, model, source)
    pp, split = flags.target_pipeline_model_parallel_size, flags.target_pipeline_model_parallel_split_rank
    if flags.tp_conversion_only and (largest := max(model.layout.pp, pp or 1)) > 1:
        raise BadInputError(f"--tp_conversion_only is for PP 1, but the source or the target has PP {largest}.")
    _note_precision(flags)
    options: Options = {
        "to": "nemo",
        "tp": flags.target_tensor_model_parallel_size,
        "pp": pp,
        "pp-split-rank": split,
        "model-type": kind,
        "megatron-legacy": flags.megatron_legacy,
        "tokenizer": _tokenizer(flags, model),
    }
    return Conversion(source, flags.target_file, options)


def _ckpt_to_nemo(flags: Namespace) -> Conversion:
    if flags.no_pack_nemo_file:
        raise BadInputError("--no_pack_nemo_file: the output is always an archive. Write one, and unpack it with tar.")
    _require_archive("--nemo_file_path", flags.nemo_file_path)
    source, name = _lightning_source(flags.checkpoint_folder, flags.checkpoint_name, flags.nemo_file_path)
    kind = "gpt" if flags.model_type == "sft" else flags.model_type
    model = _open_nemo(source, kind, f"--model_type {flags.model_type}", config=flags.hparams_file, name=name)
    if flags.model_type == "sft" and model.fields["target"] != SFT_CLASS:
        raise BadInputError(
            f"--model_type is sft, but the target of {source} is {model.fields['target']}. "
            f"To change it, give a --hparams_file with the line `target: {SFT_CLASS}`."
        )
    _require_sizes(flags, model, source)
    stated, split = flags.pipeline_model_parallel_split_rank, model.layout.pp_split_rank
    if split and stated not in (-1, split):
        raise BadInputError(
            f"--pipeline_model_parallel_split_rank is {stated}, but the decoder of {source} starts at stage {split}."
        )
    _note_precision(flags)
    options: Options = {"to": "nemo", "checkpoint-name": name, "config": flags.hparams_file, "model-type": kind}
    return Conversion(source, flags.nemo_file_path, options)


def _convert_ckpt(flags: Namespace) -> Conversion:
    if flags.pre_ckpt_path and flags.config_path:
        stem = flags.pre_ckpt_path.removesuffix(".ckpt")
        for name in ("torch_ckpt_path", "mindspore_ckpt_path"):
            if getattr(flags, name):
                _note(f"--{name} is not used with --pre_ckpt_path, whose output is {stem}_hf.ckpt.")
        options: Options = {"to": "mindspore", "config": flags.config_path, "old-rotary-layout": True}
        return Conversion(f"{stem}.ckpt", f"{stem}_hf.ckpt", options)
    if flags.pre_ckpt_path or flags.config_path:
        raise BadInputError("--pre_ckpt_path and --config_path go together. Give both, or only --torch_ckpt_path.")
    if not flags.torch_ckpt_path:
        raise BadInputError("Give --torch_ckpt_path, or --pre_ckpt_path with --config_path.")
    destination = flags.mindspore_ckpt_path or "transform.ckpt"
    if destination.endswith("/") or os.path.isdir(os.path.expanduser(destination)):
        raise BadInputError(f"--mindspore_ckpt_path {destination} is a folder. Name the .ckpt file.")
    destination = destination.removesuffix(".ckpt") + ".ckpt"  # as MindSpore does on saving
    return Conversion(_model_folder(flags.torch_ckpt_path), destination, {"to": "mindspore"})


def _model_folder(path: str) -> str:
    """The script reads the folder around its argument, so its users name a file that need not exist: `yi/hf.bin`."""
    local = os.path.expanduser(path)
    if not os.path.isdir(local) and (path.endswith(WEIGHT_SUFFIXES) or os.path.isfile(local)):
        return os.path.dirname(path) or "."
    return path.rstrip("/") or path


def _lightning_source(folder: str, name: str | None, output: str) -> tuple[str, str | None]:
    """The location to read, and the checkpoint to choose there."""
    if not name:
        return folder, None
    folder, name = os.path.split(os.path.join(folder, name.rstrip("/")))
    local, output = (os.path.realpath(os.path.expanduser(path)) for path in (folder, output))
    if os.path.commonpath([local, output]) == local:
        # The archive often goes among the checkpoints. No job writes into its source, so that is the one checkpoint.
        for rank in FIRST_RANK_FOLDERS:
            for spelling in (name, f"{name}.ckpt"):
                if os.path.exists(os.path.join(local, rank, spelling)):
                    return os.path.join(folder, rank, spelling), None
    return folder, name


def _require_archive(flag: str, path: str) -> None:
    if not path.endswith(".nemo"):  # convert would make a folder of that name
        raise BadInputError(f"{flag} {path} must end in .nemo.")


def _kind_of_class(path: str) -> str | None:
    """NeMo's type for one of its classes, fine-tuning subclasses included."""
    if not (match := MODEL_CLASS.fullmatch(path.rpartition(".")[2])):
        return None
    return next(kind for kind, target in TARGETS.items() if target.endswith(f".Megatron{match[1]}Model"))


def _open_nemo(
    location: str,
    kind: str | None,
    stated: str,
    *,
    config: str | None = None,
    name: str | None = None,
    legacy: bool = False,
) -> NemoModel:
    """The stated type may settle what the checkpoint leaves open, but not overrule it."""
    storage = Storage(find_cache_dir())
    try:
        source = open_source(storage, location, config, None, checkpoint_name=name, megatron_legacy=legacy)
    except BadInputError:
        if not kind:
            raise
        source = open_source(storage, location, config, kind, checkpoint_name=name, megatron_legacy=legacy)
    if source.checkpoint.naming != NEMO_NAMES:
        raise BadInputError(
            f"{location} is a {source.format.name} checkpoint, not one of NeMo 1. Use ckptflow convert."
        )
    model = nemo_of(source.checkpoint)
    if kind and kind != model.kind:
        raise BadInputError(f"{stated} does not fit {location}, which holds a {model.kind} model.")
    return model


def _require_sizes(flags: Namespace, model: NemoModel, source: str) -> None:
    """A size below 0 is the scripts' way of not stating one."""
    for way, label, size in (("tensor", "TP", model.layout.tp), ("pipeline", "PP", model.layout.pp)):
        if (stated := getattr(flags, f"{way}_model_parallel_size")) >= 0 and stated != size:
            raise BadInputError(
                f"--{way}_model_parallel_size is {stated}, but {source} is saved at {label} {size}. "
                "The flag states the source's size: correct it, or leave it out."
            )


def _tokenizer(flags: Namespace, model: NemoModel) -> str | None:
    """Each flag sets one field of the config, which NeMo opens only for its kind of tokenizer."""
    section = model.top.get("tokenizer", {})
    is_sentencepiece = "sentencepiece" in f"{section.get('library')} {section.get('type')}".lower()
    names = ("tokenizer_model_path", "tokenizer_vocab_file")
    used, unused = names if is_sentencepiece or not section else names[::-1]
    if getattr(flags, unused):
        _note(f"--{unused} is ignored: this model's kind of tokenizer does not use it.")
    path: str | None = getattr(flags, used)
    return path


def _note_precision(flags: Namespace) -> None:
    if flags.precision:
        _note("--precision is ignored: the weights keep their dtype. ckptflow convert --dtype casts them.")


def _note(message: str) -> None:
    print(f"Note: {printable(message)}", file=sys.stderr)
