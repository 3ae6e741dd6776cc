"""Starts a script that runs a checkpoint in the framework that owns it, perhaps in another environment.

The script reads `request.json` in its working directory and writes `answer.json`, `logits.npy`, and `N.npy` for the
N-th of the request's `layers`. A request without a `checkpoint` only asks whether the framework is there.
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...errors import BadInputError, human_size
from ..logits.trace import LOGITS, Trace

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
SPARE_ON_GPU = 2 << 30
POLL_SECONDS = 0.2

_ran_without_gpu: set[str] = set()  # asking takes seconds, and only the free memory of GPUs changes


@dataclass(frozen=True)
class Framework:
    """`copies` is how many times loading holds the model, at most."""

    title: str
    script: str
    copies: float
    advice: str


TRANSFORMERS = Framework("transformers", "native_hf.py", 1.5, "Install transformers there")
MEGATRON_CORE = Framework("Megatron-Core", "native_megatron.py", 2.0, "Install ckptflow's megatron extra")
BRIDGE = Framework(
    "Megatron-Bridge", "native_bridge.py", 2.0, "Only it builds this model: install it there with its GPU libraries"
)


class Answer(BaseModel):
    """`gpus` has the free bytes of each. `fault` says why the framework rejected the checkpoint."""

    framework: str
    gpus: list[int] = []
    missing: list[str] = []
    spare: list[str] = []
    fault: str | None = None


@dataclass(frozen=True)
class Runner:
    """`pause` is called while the script runs, and may raise to stop it."""

    framework: Framework
    python: str
    scratch: Path
    pause: Callable[[], None]

    def choose_device(self, request: dict[str, Any], parameters: int, ranks: int) -> str:
        """Refuses a machine that lacks the framework, or the memory for the whole model in float32."""
        needed = 4 * parameters * self.framework.copies
        if needed > (memory := machine_memory()):
            raise BadInputError(
                f"--validate native loads the whole model in float32, which takes about {human_size(needed)} in "
                f"{self.framework.title}, and this machine has {human_size(memory)}. Use --validate logits, "
                "and try native on a cut made with --layers."
            )
        question = json.dumps([self.python, request])
        gpus = [] if question in _ran_without_gpu else self.ask(request)[0].gpus[:ranks]
        if not gpus:
            _ran_without_gpu.add(question)
        return "cuda" if len(gpus) == ranks and min(gpus) > needed / ranks + SPARE_ON_GPU else "cpu"

    def ask(self, request: dict[str, Any]) -> tuple[Answer, Trace]:
        trace, folder = Trace(self.scratch), Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "request.json").write_text(json.dumps(request))
        # Copies, because Python would put this package's modules on the script's path.
        for script in Path(__file__).parent.glob("native_*.py"):
            shutil.copy(script, folder)
        status = self._wait(str(folder / self.framework.script), folder, request)
        if status or not (folder / "answer.json").exists():
            lines = (folder / "log").read_text(errors="replace").strip().splitlines() or ["it gave no answer"]
            cause = f"it was ended by signal {-status}, perhaps for lack of memory" if status < 0 else lines[-1]
            advice = "" if "checkpoint" in request else f" {self.framework.advice}, or choose with --native-python."
            raise BadInputError(
                f"--validate native cannot run {self.framework.title} in {self.python}: {cause:.300}.{advice}"
            )
        files = {name: folder / f"{number}.npy" for number, name in enumerate(request.get("layers", ()))}
        trace.files = {name: file for name, file in (files | {LOGITS: folder / "logits.npy"}).items() if file.exists()}
        return Answer.model_validate_json((folder / "answer.json").read_bytes()), trace

    def _wait(self, script: str, folder: Path, request: dict[str, Any]) -> int:
        if not (python := shutil.which(self.python)):
            raise BadInputError(f"--native-python {self.python} is no program. Give the path of a python executable.")
        with (folder / "log").open("wb") as log:
            try:
                process = subprocess.Popen(
                    [os.path.abspath(python), script],
                    cwd=folder,
                    env=_environment(request),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise BadInputError(f"--native-python {self.python} cannot be started: {error.strerror}.") from None
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(POLL_SECONDS)
                self.pause()
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # its ranks too
                process.wait()


def machine_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _environment(request: dict[str, Any]) -> dict[str, str]:
    loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
    settings = {"USE_HUB_KERNELS": "0", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    settings |= {"NVIDIA_TF32_OVERRIDE": "0"}  # some containers round float32 products by default
    settings |= {"TORCH_DISABLE_NATIVE_JIT": "1"}  # or some products on a GPU need a C compiler
    settings |= {} if request.get("remote_code") else {"HF_HUB_OFFLINE": "1"}
    settings |= {"CUDA_VISIBLE_DEVICES": ""} if request.get("device") == "cpu" else {}
    if path := os.environ.get("PYTHONPATH"):  # the script has another working directory
        settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    return dict(os.environ) | settings
