"""Looks for a gap between our training and PyTorch's, by exchanging one part at a time.

    launch/test-torch.sh --version   # installs .venv-torch
    .venv-torch/bin/python -m benchmarks.exchanging cifar20/ runs/exchanging

Each stage trains `cifar20:moco,joint` for a few epochs at 16 px, and takes one more part from
PyTorch than the stage before. scikit-learn scores them all. What is finished is not done again.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import torch
from PIL import Image
from scipy import stats
from sklearn import linear_model, model_selection, neighbors, pipeline, preprocessing
from torch import Tensor, nn
from torch.optim import lr_scheduler

import cssl_jax
from cssl_jax.config.plan import resolve, to_plan
from cssl_jax.data import readers
from cssl_jax.data.loader import Loader
from cssl_jax.ops import parallel
from cssl_jax.system import process
from cssl_jax.training.state import TrainState

from .speed.bench import Bench
from .speed.torch_data import Images, recipe
from .speed.torch_steps import MoCo

STAGES = ("ours", "step and schedule", "views and order", "initialisation")
EPOCHS, SIDE = 4, 16
PROBES = {
    "linear": pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression(max_iter=1000)
    ),
    "knn": neighbors.KNeighborsClassifier(
        20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07)
    ),
}


class Study:
    def __init__(self, data: Path, workdir: Path) -> None:
        self.config, self.workdir = cssl_jax.load_config("cifar20:moco,joint"), workdir
        data = shrunk(data, workdir / "images")
        self.config.data.update(path=str(data), image_size=SIDE)
        self.config.train.epochs, self.config.optimizer.warmup_epochs = EPOCHS, EPOCHS / 10
        self.config.evaluation.update(encoders="last", report=False)
        files = sorted(data.glob("train/*/*"))
        self.train_size = len(files)
        files += sorted(data.glob("test/*/*"))
        self.images = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
        self.labels = np.array([file.parent.name for file in files])
        self.plan = to_plan(resolve(self.config))
        self.size = self.plan.train.batch_size
        self.per_epoch = self.train_size // self.size

    def scores(self, stage: int, seed: int) -> dict[str, float]:
        """On the test images, and by five folds of all images, which is less noisy."""
        file = self.workdir / f"stage={stage}-seed={seed}.json"
        if not file.exists():
            features, scores = (self.theirs(stage, seed), {}) if stage else self.ours(seed)
            split = [np.split(np.arange(len(features)), [self.train_size])]
            for name, probe in PROBES.items():
                for kind, folds in ("test", split), ("folds", 5):
                    each = model_selection.cross_val_score(probe, features, self.labels, cv=folds)
                    scores[f"{name}, {kind}"] = 100 * each.mean()
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(scores))
        return json.loads(file.read_text())

    def ours(self, seed: int) -> tuple[np.ndarray, dict[str, float]]:
        self.config.seed, run = seed, self.workdir / f"ours-seed={seed}"
        own = cssl_jax.run(self.config, run)["evaluations"]
        scores = {f"{name}, our probe": own[name]["final"] for name in PROBES}
        return cssl_jax.load_encoder(run)(self.images), scores

    def theirs(self, stage: int, seed: int) -> np.ndarray:
        torch.manual_seed(seed)
        steps, ours = EPOCHS * self.per_epoch, self.plan.train_step
        state = ours.begin_task(ours.init(seed), 0, steps, self.per_epoch)
        step = MoCo(ours, state, Bench("cpu", cores=1))
        if stage >= STAGES.index("initialisation"):
            initialise(step)
        own_views = stage >= STAGES.index("views and order")
        batches = self.their_batches() if own_views else self.our_batches(state, seed)

        peak, warmup = ours.optimizer.peak_rate(self.size), steps // 10
        step.sgd.param_groups[0]["lr"] = peak
        parts = [
            lr_scheduler.LinearLR(step.sgd, ours.optimizer.warmup_from / peak, 1, warmup),
            lr_scheduler.CosineAnnealingLR(step.sgd, steps - warmup),
        ]
        schedule = lr_scheduler.SequentialLR(step.sgd, parts, [warmup])
        first, last = step.objective.ema_decay
        for i, views in enumerate(batches):
            step.rate = schedule.get_last_lr()[0]
            step.decay = first + (last - first) * math.sin(math.pi / 2 * i / steps) ** 2
            step(views)
            schedule.step()
        with torch.no_grad():
            encoder, chunks = step.model["encoder"].eval(), torch.tensor(self.images).split(200)
            return torch.cat([encoder(self.normalise(chunk)) for chunk in chunks]).numpy()

    def our_batches(self, state: TrainState, seed: int) -> Iterator[list[Tensor]]:
        views = parallel.across_devices(lambda *given: self.plan.train_step.augment(*given).views)
        dataset, steps = readers.read(self.plan.data), range(EPOCHS * self.per_epoch)
        images = np.flatnonzero(~dataset.is_test)
        with Loader(dataset, self.plan.data) as loader:
            for i, batch in enumerate(loader.shuffled(images, self.size, (seed, 0), steps)):
                both = jax.device_get(views(state.replace(step=np.int32(i)), batch))
                yield [torch.tensor(view).permute(0, 3, 1, 2) for view in both]

    def their_batches(self) -> Iterator[list[Tensor]]:
        ours = self.plan.train_step.views
        recipes = [recipe(ours.recipe, i, ours.data.image_size) for i in range(ours.count)]
        images = torch.utils.data.Subset(Images(self.images, recipes), range(self.train_size))
        loader = torch.utils.data.DataLoader(images, self.size, shuffle=True, drop_last=True)
        for _ in range(EPOCHS):
            for views, _ in loader:
                yield [self.normalise(view) for view in views]

    def normalise(self, pixels: Tensor) -> Tensor:
        mean, std = torch.tensor([self.plan.data.mean, self.plan.data.std])
        return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


def shrunk(data: Path, copy: Path) -> Path:
    """Both sides then crop from images of the views' own size, as they do at 32 px."""
    for file in data.glob("*/*/*.png"):
        if not (target := copy / file.relative_to(data)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.open(file).resize((SIDE, SIDE), Image.Resampling.BICUBIC).save(target)
    return copy


@torch.no_grad()
def initialise(step: MoCo) -> None:
    """As torchvision does, but with PyTorch's default in the stem, which the authors replace.

    The initial weights cause most of a seed's luck. So each tensor's new values are put in the
    order of its old ones, which keeps their distribution and pairs the run with ours.
    """
    ranks = [weight.flatten().argsort().argsort() for weight in step.weights]
    for name, layer in step.model.named_modules():
        if isinstance(layer, nn.Conv2d) and name != "encoder.conv1":
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(layer, nn.Conv2d | nn.Linear):
            layer.reset_parameters()
    for weight, rank in zip(step.weights, ranks, strict=True):
        weight.copy_(weight.flatten().sort().values[rank].view(weight.shape))
    step.momentum.load_state_dict(step.model.state_dict())


def main() -> None:
    process.keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--stages", type=int, nargs="+", default=range(len(STAGES)))
    arguments = parser.parse_args()
    study, seeds = Study(arguments.data, arguments.workdir), range(arguments.seeds)
    found = {stage: [study.scores(stage, seed) for seed in seeds] for stage in arguments.stages}
    for stage, runs in found.items():
        print(STAGES[stage])
        for name in runs[0]:
            own = [run[name] for run in runs]
            line = f"  {name}: {np.mean(own):.2f} ± {np.std(own, ddof=1):.2f}"
            if stage and 0 in found:
                ours = [run[name] for run in found[0]]
                low, high = stats.ttest_rel(own, ours).confidence_interval()
                line += f", less ours {(low + high) / 2:+.2f} (95%: {low:+.2f} to {high:+.2f})"
            print(line)


if __name__ == "__main__":
    main()
