"""The conditions that both sides share, and the clock."""

import dataclasses
import os
import platform
import re
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import torch
from ml_collections import ConfigDict

import cssl_jax
from cssl_jax.config.plan import Plan, resolve, to_plan
from cssl_jax.errors import UserError

T = TypeVar("T")
Work = Callable[[int], object]  # Does that many steps, and returns whatever JAX still works on.

_PACKAGES = ("jax", "jaxlib", "flax", "torch", "torchvision", "timm", "pillow", "numpy")
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 45, 3, 15


class _OutOfTime(BaseException):
    """Not an Exception, which torch.compile would catch."""


@dataclasses.dataclass(frozen=True)
class Bench:
    device: str
    cores: int
    smoke: bool = False
    precision: str = "auto"
    compile_seconds: float | None = None

    @classmethod
    def here(cls, smoke: bool, precision: str, compile_seconds: float | None) -> Self:
        ours, theirs = jax.default_backend(), "gpu" if torch.cuda.is_available() else "cpu"
        if ours != theirs:
            raise UserError(
                f"JAX runs on the {ours} here and PyTorch on the {theirs}. Install both for one "
                "device, or compare them on the CPU: JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES=''."
            )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        if ours == "gpu":
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default.
        torch._dynamo.config.recompile_limit = 32  # Swin's blocks have many shapes.
        return cls(
            "cuda" if ours == "gpu" else "cpu", cores or 1, smoke, precision, compile_seconds
        )

    @property
    def workers(self) -> int:
        return min(self.cores, 16)

    @property
    def bfloat16(self) -> bool:
        return self.device == "cuda" if self.precision == "auto" else self.precision == "bfloat16"

    def size(self, *, smoke: T, cpu: T, gpu: T) -> T:
        return smoke if self.smoke else cpu if self.device == "cpu" else gpu

    def plan(self, config: ConfigDict) -> Plan:
        config.data.workers = self.workers
        if self.precision != "auto":
            config.train.precision = self.precision
        return to_plan(resolve(config))

    def describe(self) -> dict[str, Any]:
        file = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.*)", file.read_text() if file.exists() else "")
        return {
            "smoke": self.smoke,
            "precision": "bfloat16" if self.bfloat16 else "float32",
            "hardware": {
                "device": jax.devices()[0].device_kind,
                "processor": named[1] if named else platform.machine(),
                "cores": self.cores,
                "torch_threads": torch.get_num_threads(),
                "loader_workers": self.workers,
            },
            "versions": {
                "python": platform.python_version(),
                "cssl-jax": cssl_jax.__version__,
                **{name: metadata.version(name) for name in _PACKAGES},
            },
        }

    def time(self, work: Work, steps: int) -> float:
        """Seconds per step, until the device has finished."""
        start = time.perf_counter()
        jax.block_until_ready(work(steps))
        if self.device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def race(
        self, sides: Mapping[str, Work], steps: int, compile_seconds: float = 0, rounds: int = 0
    ) -> dict[str, Any]:
        """Gives the sides turns of `steps` each, after one step that compiles and is not counted.

        The speedup is the time of the fastest of PyTorch's sides and `onnxruntime` over `ours`.
        """
        sides, first_steps = dict(sides), {}
        result: dict[str, Any] = {"steps_per_turn": steps}
        # First, so that a compiler that is given up has ended before anything is timed.
        if "pytorch_compiled" in sides:
            start = time.perf_counter()
            if reason := self._compile(sides["pytorch_compiled"], compile_seconds):
                result["not_compiled"] = reason
                del sides["pytorch_compiled"]
            else:
                first_steps["pytorch_compiled"] = time.perf_counter() - start
        for name in [name for name in sides if name not in first_steps]:
            first_steps[name] = self.time(sides[name], 1)

        turns: dict[str, list[float]] = {name: [] for name in sides}
        order, start = list(sides), time.perf_counter()
        fewest = rounds or (1 if self.smoke else _FEWEST_ROUNDS)
        for done in range(rounds or (1 if self.smoke else _MOST_ROUNDS)):
            if done >= fewest and time.perf_counter() - start > _SECONDS:
                break
            for name in order:
                turns[name].append(self.time(sides[name], steps))
            order.append(order.pop(0))

        medians = {name: statistics.median(times) for name, times in turns.items()}
        theirs = medians.keys() & {"pytorch", "pytorch_compiled", "onnxruntime"}
        baseline = min(theirs, key=medians.__getitem__)
        return result | {
            "speedup": round(medians[baseline] / medians["ours"], 3),
            "baseline": baseline,
            "medians": medians,
            "turns": turns,
            "first_step_seconds": first_steps,
        }

    def _compile(self, work: Work, seconds: float) -> str | None:
        """Takes the first step, or says why that failed."""
        seconds = self.size(smoke=0, cpu=seconds, gpu=seconds)
        seconds = seconds if self.compile_seconds is None else self.compile_seconds
        if seconds <= 0:
            return "it is given no time (--compile-seconds)."

        def give_up(*_: object) -> None:
            raise _OutOfTime

        before = signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            self.time(work, 1)
        except _OutOfTime:
            return f"it took over {seconds:g} s (--compile-seconds). A second run gets further."
        except torch._dynamo.exc.TorchDynamoException as error:  # Such as for want of a compiler.
            return str(error).partition("\n")[0]
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
        return None
