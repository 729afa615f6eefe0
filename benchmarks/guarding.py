"""Counts the guard's mistakes over gentle and harmful runs, and prints the table.

    python benchmarks/guarding.py DATA [--out=runs/guarding]

DATA is that of adapting.py. A ResNet-18 trains on bloodcells, with everyday as `guard.path`. What a
run really did is told by everyday's test images, which the guard never sees. It resumes.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np

import cssl_jax
from cssl_jax.evaluation.metrics import accuracy
from cssl_jax.features import neighbours
from cssl_jax.runs.run import Run

STEPS, SEEDS = 12, 4
# A good run loses at most so many points in full, and a bad one more than so many.
GOOD, BAD = 1, 3
RECIPES: dict[str, dict[str, object]] = {
    "last block, 1e-5": {"optimizer.learning_rate": 1e-5, "optimizer.train_last_blocks": 1},
    "last block, 3e-5": {"optimizer.learning_rate": 3e-5, "optimizer.train_last_blocks": 1},
    "1e-5": {"optimizer.learning_rate": 1e-5},
    "3e-4": {},
    "1e-3": {"optimizer.learning_rate": 1e-3},
    "3e-4, statistics updated": {"train.batch_norm": "updated"},
    "3e-3, statistics updated": {"optimizer.learning_rate": 3e-3, "train.batch_norm": "updated"},
}


def train(data: Path, run: Path, seed: int, keys: dict[str, object]) -> None:
    config = cssl_jax.load_config("adapt:simclr,finetune")
    config.encoder.init_from, config.seed = "timm/resnet18.a1_in1k", seed
    config.data.update(path=str(data / "bloodcells"), image_size=64, fit="crop")
    config.guard.update(path=str(data / "everyday"), images=1000)
    config.train.update(steps=STEPS, whiten=False)
    config.evaluation.update(methods=(), report=False)
    config.update_from_flattened_dict(keys)
    with contextlib.redirect_stdout(sys.stderr):
        cssl_jax.run(config, run)


def score(run: Path, folder: Path, task: int | str | None = None) -> float:
    encoder, parts = cssl_jax.load_encoder(run, task), []
    classes = sorted(each.name for each in (folder / "train").iterdir())
    for split in "train", "test":
        files = sorted((folder / split).glob("*/*"))
        parts.append((encoder(files), np.array([classes.index(f.parent.name) for f in files])))
    (stored, labels), (test, truth) = parts
    return accuracy(neighbours.knn(stored, labels, test, 20, 0.07), truth, 1) or 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/guarding"))
    data, out = (arguments := parser.parse_args()).data, arguments.out
    print(
        "| Recipe | Loss in full | Verdicts | Loss as kept | Gain as kept |\n|---|---|---|---|---|"
    )
    start, runs = 0.0, []
    for i, (name, keys) in enumerate(RECIPES.items()):
        rows = []
        for seed in range(SEEDS):
            train(data, run := out / f"{i}-{seed}", seed, keys)
            verdict = Run.open(run).history.verdicts[0]
            start = start or score(run, data / "everyday", "start")
            full = kept = start - score(run, data / "everyday", 0)
            own = verdict["sets"][-1]
            gain = own["candidate"] - own["start"]
            if not verdict["fraction"]:
                kept = gain = 0
            elif verdict["fraction"] < 1:  # Its whole change is not stored.
                train(data, whole := out / f"{i}-{seed}-off", seed, keys | {"guard.mode": "off"})
                full = start - score(whole, data / "everyday")
            rows.append((full, verdict["fraction"], kept, gain))
        full_, fractions, kept_, gains = zip(*rows, strict=True)
        spans = [f"{min(each):.1f} to {max(each):.1f}" for each in (full_, kept_, gains)]
        print(f"| {name} | {spans[0]} | {', '.join(f'{f:g}' for f in fractions)} |", end=" ")
        print(f"{spans[1]} | {spans[2]} |", flush=True)
        runs += rows
    good = [fraction < 1 for full, fraction, *_ in runs if full <= GOOD + 1e-6]
    bad = [fraction == 1 for full, fraction, *_ in runs if full > BAD + 1e-6]
    print(f"\nThe pretrained model has {start:.1f}.")
    print(f"False refusals: {sum(good)} of {len(good)}. False accepts: {sum(bad)} of {len(bad)}.")


if __name__ == "__main__":
    main()
