"""The exported names, through the examples that the docs and the notebook give."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

import cssl_jax
from cssl_jax.config.identity import describe
from cssl_jax.data.batch import Batch
from cssl_jax.objectives.base import Forward, TaskEnd
from cssl_jax.runs.run import Run
from cssl_jax.strategies.base import Step, StepLoss, StepUpdate, TaskStart
from cssl_jax.strategies.less_forget import LessForget

ROOT = Path(__file__).parents[1]


@dataclasses.dataclass(frozen=True)
class Idle(cssl_jax.Strategy):
    weight: float = 1.0


def test_the_exported_names():
    assert cssl_jax.__all__ == [
        "Classifier",
        "Objective",
        "Strategy",
        "TwoView",
        "load_config",
        "load_encoder",
        "run",
    ]


def test_all_that_is_exported_has_a_docstring():
    contexts = TaskStart, Step, StepLoss, StepUpdate, TaskEnd, Forward, Batch
    for each in *(getattr(cssl_jax, name) for name in cssl_jax.__all__), *contexts:
        own = {n: v for n, v in vars(each).items() if not n.startswith("_") and n != "replace"}
        for method in each, *(v for v in own.values() if callable(v) or isinstance(v, property)):
            assert method.__doc__, method
        for field in inspect.get_annotations(each) if isinstance(each, type) else ():
            assert f"{field}: " in each.__doc__, field


UNTOUCHED = """
import os, warnings
{first}
before = dict(os.environ), list(warnings.filters)
{then}
assert (dict(os.environ), warnings.filters) == before
"""


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("", "import cssl_jax"),
        # What these do on import is their own.
        pytest.param(
            "import flax.linen, grain, orbax.checkpoint, scipy.optimize, tensorboardX",
            "from cssl_jax import *",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_importing_leaves_the_environment_and_the_warning_filters_alone(first, then):
    subprocess.run([sys.executable, "-c", UNTOUCHED.format(first=first, then=then)], check=True)


@pytest.mark.slow
def test_an_instance_trains_as_its_name_does_and_the_run_opens_without_it(
    photos, command, refused, tmp_path
):
    command(*tiny.flags(photos, tmp_path / "named", "moco,less_forget", {"strategy.weight": 3}))
    config, run = tiny.config("moco,finetune", {"data.path": photos}), tmp_path / "own"
    cssl_jax.run(config, run, strategy=LessForget(weight=3))
    np.testing.assert_equal(tiny.outcome(run), tiny.outcome(tmp_path / "named"))

    with pytest.raises(ValueError, match=r"weight=3\).* there, .*Idle\(weight=1.0\).* now"):
        cssl_jax.run(config, run, strategy=Idle())
    assert "own strategy" in refused(*tiny.flags(photos, run, "moco,finetune"))
    command("evaluate", run, "--config.evaluation.knn_neighbors=3")
    assert "moco, LessForget" in command("report", run, f"--out={tmp_path / 'report.html'}")
    assert cssl_jax.load_encoder(run)([photos / "test/class0/0.png"]).shape == (1, 6)


def test_methods_that_cannot_be_used(tmp_path):
    class Mine(cssl_jax.Objective):
        heads = loss = None

    with pytest.raises(ValueError, match="an instance of a subclass of cssl_jax\\.Strategy"):
        cssl_jax.run("demo", tmp_path, strategy=Idle)
    with pytest.raises(ValueError, match="augneg cannot wrap Mine"):
        cssl_jax.run("demo", tmp_path, objective=Mine())
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("release", ["this", "bee85ae"])
def test_the_examples_in_the_docs(release, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {"data.path": photos}
    small = {
        f"demo:{each}": tiny.config(each, changes) for each in ("moco,finetune", "byol,augneg")
    }
    monkeypatch.setattr(cssl_jax, "load_config", small.get)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/research.md").read_text(), re.DOTALL)
    blocks += [
        (ROOT / "docs/own_objectives.py").read_text(),
        "cssl_jax.run(config, 'runs/rotation', objective=Rotation())",
        "cssl_jax.run(cssl_jax.load_config('demo:byol,augneg'), 'runs/align', objective=Align())",
    ]
    if release != "this":
        blocks = [(ROOT / f"tests/recorded/{release}/examples.txt").read_text()]
    exec("\n".join(blocks), {"__name__": __name__})

    plain, close = (
        [load_file(f"runs/{name}/encoders/task-{task}.safetensors") for task in range(2)]
        for name in ("plain", "stay-close")
    )
    np.testing.assert_allclose(plain[0]["conv1.weight"], close[0]["conv1.weight"], atol=1e-5)
    assert abs(plain[1]["conv1.weight"] - close[1]["conv1.weight"]).max() > 1e-3
    rotation = Run.open(Path("runs/rotation")).curves()["loss/rotation"]
    assert rotation[1] == pytest.approx(np.log(4), abs=0.6)
    if release == "this":
        assert {"loss/distill", "loss/repel"} <= Run.open(Path("runs/align")).curves().keys()


def test_what_is_compared_of_a_users_method():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Slotted(cssl_jax.Strategy):
        weight: float = 2.0
        distance: object = np.linalg.norm

    class Plain(cssl_jax.Objective):
        views = 4

        def __init__(self):
            self.distance = json.dumps

        def heads(self, encoder): ...
        def loss(self, model, state, batch, key): ...

    assert describe(Slotted()).startswith("Slotted(distance=norm, weight=2.0) ")
    assert describe(Plain()).startswith("Plain(distance=dumps, views=4) ")


@pytest.mark.parametrize("state", [lambda task: task.key, lambda _: np.zeros((0, 3)), str])
def test_a_state_that_could_not_be_saved_is_refused_at_once(state):
    class Mine(cssl_jax.Strategy):
        def begin_task(self, task):
            return task.model, {"mine": state(task)}

    train_step = dataclasses.replace(tiny.train_step(), strategy=Mine())
    with pytest.raises(ValueError, match=r"strategy\.mine cannot be saved"):
        train_step.begin_task(train_step.init(0), 0, 1, 1)


WITHOUT_JAX = """
import contextlib, sys
from cssl_jax.main import main

with contextlib.suppress(SystemExit):
    main(["--help"])
assert main(["status", sys.argv[1]]) == 0
assert not {"jax", "matplotlib"} & {*sys.modules}
"""


def test_help_and_status_import_no_jax(finished):
    subprocess.run([sys.executable, "-c", WITHOUT_JAX, finished], check=True)
