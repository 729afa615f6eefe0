"""The parts: each is a command, and a way to read its figures."""

import dataclasses
import functools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
_MODULE = (sys.executable, "-m")
_PREPARE = "set -e; source launch/torch-environment.sh; prepare_torch_environment timm"
_WITH_PYTORCH = ("bash", "-c", f'{_PREPARE}; exec "$VENV/bin/python" -m "$@"', "bash")
_SPEED = "paper_step small_step adapt_step frozen mae_step simmim_step queue_loss host_pipeline"
_SPEED += " linear_probe"
# The tests' tolerances are float32's, and they expect a repeated run to give the same bits.
_EXACT = {"JAX_PLATFORMS": "cuda,cpu", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
_EXACT["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Some tests start processes of their own.
_TINY = {"encoder.depths": 1, "encoder.width": 8, "data.image_size": 8, "train.epochs": 2}
_TINY |= {"train.batch_size": 8, "objective.queue_size": 16, "scenario.num_tasks": 2}
_FEW_SCORES = {"evaluation.methods": "knn", "evaluation.report": False}


class Setting(NamedTuple):
    out: Path
    cifar20: Path | None
    photos: Path | None
    tiny: bool


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    read: Callable[[], dict[str, Any]]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    passes: tuple[int, ...] = (0,)
    resumes: bool = False


def tests(setting: Setting) -> Iterator[Part]:
    """The recorded cases and the quick tests, file by file."""
    for file in sorted(ROOT.glob(f"tests/**/test_{'buffers*' if setting.tiny else '*'}.py")):
        if file.stem == "test_accelerators":  # It mocks them, and starts from a CPU.
            continue
        name = "-".join(file.relative_to(ROOT).with_suffix("").parts)
        report = setting.out / f"{name}.xml"
        flags = [str(file), "-m", "reference or not (slow or torch)", f"--junitxml={report}"]
        read, environment = functools.partial(_counts, report), {} if setting.tiny else _EXACT
        # With 5, all of a file's tests are slow.
        yield Part(name, [*_MODULE, "pytest", *flags], read, environment, passes=(0, 5))


def numerics(setting: Setting) -> Iterator[Part]:
    for name in "precision", "kill":
        file = setting.out / f"{name}.json"
        command = [*_MODULE, f"{__package__}.{name}", str(file), *["tiny"] * setting.tiny]
        yield Part(name, command, functools.partial(_json, file))


def speed(setting: Setting) -> Iterator[Part]:
    for name in ["queue_loss"] if setting.tiny else _SPEED.split():
        file = setting.out / f"{name}.json"
        flags = [f"--only={name}", f"--out={file}", *["--smoke"] * setting.tiny]
        command = [str(ROOT / "launch/benchmark.sh"), *flags]  # With an environment of its own.
        yield Part(name, command, functools.partial(_json, file), {"CSSL_VENV": ""})


def cifar20(setting: Setting) -> Iterator[Part]:
    """The paper's CIFAR-100 recipe, ResNet-18 for 500 epochs a task, on a fifth of its classes."""
    keys = {"data.name": "folder", "data.path": setting.cifar20, "scenario.class_order": "natural"}
    for strategy in ["augneg"] if setting.tiny else ["finetune", "cassle", "augneg"]:
        own = keys | (_TINY | _FEW_SCORES if setting.tiny else {})
        yield _training(setting, f"cifar20-{strategy}", f"cifar100:moco,{strategy}", own)


def photos(setting: Setting) -> Iterator[Part]:
    """`adapt` and `embed` at 224 px, and enough of ImageNet-100's steps to see them wait."""
    keys: dict[str, Any] = {
        "data.path": setting.photos,
        "data.image_size": 14 if setting.tiny else 224,
    }
    yield _training(setting, "adapt", "adapt", keys | (_FEW_SCORES if setting.tiny else {}))
    file = setting.out / "embed.json"
    arguments = map(str, (setting.out / "adapt", setting.photos, file))
    command = [*_WITH_PYTORCH, f"{__package__}.embedding", *arguments]
    yield Part("embed", command, functools.partial(_json, file), {"CSSL_VENV": ""})
    if not setting.tiny:
        yield _training(setting, "adapt-simclr", "adapt:simclr", keys)
        keys |= {"data.name": "folder", "scenario.class_order": "natural", "scenario.num_tasks": 2}
        yield _training(setting, "imagenet100-step", "imagenet100", keys | {"train.steps": 200})


GROUPS = {group.__name__: group for group in (tests, numerics, speed, cifar20, photos)}


def _training(setting: Setting, name: str, config: str, keys: dict[str, Any]) -> Part:
    run = setting.out / name
    flags = [f"--config={config}", f"--workdir={run}"]
    flags += [f"--config.{key}={value}" for key, value in keys.items()]
    # With 3 the guard has turned a task down, which is a result too.
    read = functools.partial(_scores, run)
    return Part(
        name, [*_MODULE, "cssl_jax.main", "train", *flags], read, passes=(0, 3), resumes=True
    )


def _scores(run: Path) -> dict[str, Any]:
    evaluations = _json(run / "results.json")["evaluations"].items()
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    steps = [line for line in lines if "loss" in line]  # A run that only fits has none.
    keys = ("images_per_second", "waiting_for_data") if steps else ()
    speeds = {key: statistics.median(line[f"speed/{key}"] for line in steps) for key in keys}
    shown = ("untrained", "final", "backward_transfer")
    return {name: {key: entry.get(key) for key in shown} for name, entry in evaluations} | speeds


def _counts(report: Path) -> dict[str, Any]:
    [suite] = ElementTree.parse(report).getroot()
    return {key: int(suite.attrib[key]) for key in ("tests", "skipped")}


def _json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes())
