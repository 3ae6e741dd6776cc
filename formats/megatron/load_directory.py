"""Writing a Megatron-LM load directory around an iteration: the args, the tracker, and the flags that load it."""

from typing import Any

from ...containers.torch.pickle_writer import Instance
from ...families.common.registry import equally_plain
from ...storage import Storage
from ...transforms.precision import DTYPE_FIELDS
from ..base import Files, Output
from ..files import side_files
from ..files.carried import CARRIED
from ..load_line import flags_file, for_file, for_shell
from ..tokenizers import hf_tokenizer
from ..tokenizers.hf_tokenizer import TOKEN_IDS
from .directory import RELEASE, TRACKER, iteration_name
from .resume import writing
from .settings import args, flags
from .target import Target

TOKENIZER = "tokenizer"  # for one that transformers 4 would not load as it is carried


class LoadDirectory:
    def __init__(self, target: Target, ckpt_format: str, storage: Storage | None) -> None:
        self._target, checkpoint = target, target.checkpoint
        self._has_tokenizer = side_files.has_hugging_face_tokenizer(checkpoint.side_files)
        is_portable = hf_tokenizer.portable_settings(storage, checkpoint.side_files) is None
        self._tokenizer = [] if is_portable else hf_tokenizer.copy(storage, checkpoint.side_files, f"{TOKENIZER}/")
        self._model_args = args.write(target) | {"ckpt_format": ckpt_format}
        self._model_args |= {name: value for name, value in checkpoint.settings.items() if name in self._model_args}
        self._beyond_flags = flags.beyond_flags(target, self._model_args)
        # Bridge would build another model from args that leave something out, so it gets no help with those.
        self.args = ({} if self._beyond_flags else args.FOR_BRIDGE) | {
            **self._model_args,
            "tokenizer_type": "HuggingFaceTokenizer" if self._has_tokenizer else None,
            **checkpoint.settings,
        }
        self.args |= writing.args_of(checkpoint.run) if checkpoint.run else {}
        if checkpoint.vocab_is_padded:
            self.args["vocab_size"] = None
            if target.rows != target.facts.vocab_size:
                self.args[args.SOURCE_ROWS] = target.facts.vocab_size

    def common_state(self) -> dict[str, Any]:
        saved = Instance("argparse.Namespace", self.args)
        common = {"args": saved, "checkpoint_version": 3.0, "iteration": 0, "num_floating_point_operations_so_far": 0}
        run, has_rank_files = self._target.checkpoint.run, self.args["ckpt_format"] == "torch"
        return common | (writing.common_state(run, self._target, has_rank_files) if run else {})

    def output(self, iteration: list[Files]) -> Output:
        """As `release`, an iteration needs no optimizer or RNG state."""
        run = self._target.checkpoint.run
        tracked = str(run.progress["iteration"]) if run else RELEASE
        folder = iteration_name(int(tracked)) if run else RELEASE
        groups = [{f"{folder}/{name}": segments for name, segments in group.items()} for group in iteration]
        groups += side_files.plan(self._target.checkpoint, f"{CARRIED}/", with_config=self._config_adds_to_args())
        warnings = flags.flag_warnings(self.args)
        warnings += side_files.tokenizer_warnings(self._target.checkpoint.side_files)
        line = self._how_to_load()
        groups += self._tokenizer
        groups += [{name: [content]} for name, content in flags_file(line).items()]
        return Output([*groups, {TRACKER: [tracked.encode()]}], line, warnings)

    def _config_adds_to_args(self) -> bool:
        """A config that is only derived from args would hide what they leave open."""
        checkpoint = self._target.checkpoint
        if checkpoint.vocab_is_padded or not checkpoint.config_is_derived:
            return not checkpoint.vocab_is_padded
        stated = {name: value for name, value in checkpoint.config.items() if name not in DTYPE_FIELDS}
        plain = equally_plain(facts := self._target.facts)
        return len(plain) != 1 or plain[0].write(facts) != stated or any(stated.get(name) for name in TOKEN_IDS)

    def _how_to_load(self) -> str:
        if self._target.checkpoint.run:
            return writing.how_to_resume(self._target, self.args)
        if reason := self._beyond_flags:
            others = "--to bridge and --to nemo2" if self._target.family.megatron.nemo2 else "--to bridge"
            return f"Megatron-Core with a model of your own. {reason}. {others} can."
        line = ["--use-checkpoint-args", "--no-load-optim", "--no-load-rng", *flags.model_flags(self._model_args)]
        tokenizer = ""
        if self._has_tokenizer:
            line.append("--tokenizer-type HuggingFaceTokenizer")
            tokenizer = f" --tokenizer-model {for_shell(f'/{TOKENIZER if self._tokenizer else CARRIED}')}"
        return f"Megatron-LM with --load {for_shell()} {for_file(line)}{tokenizer}"
