"""A stream of tiny deliveries, and ways to spoil its training."""

import jax
import numpy as np
import tiny
from PIL import Image
from safetensors.numpy import load_file

from cssl_jax.training.loop import Trainer

STREAM = {"scenario.kind": "stream", "evaluation.scope": "per_task"}
QUICK = STREAM | {"evaluation.methods": "knn", "train.epochs": 1, "optimizer.warmup_epochs": 0}
# day10 sorts last, and brings a class that sorts first.
DAYS = {"day1": ("cat", "dog"), "day2": ("dog", "eel"), "day10": ("ant", "cat")}


def arrive(inbox, *days, labelled=True, numbers=range(10)):
    for day in days:
        rng = np.random.default_rng([*day.encode(), *[numbers[0]] * bool(numbers[0])])
        for name in DAYS.get(day, ("cat", "dog")):
            folder = inbox / day / (name if labelled else "")
            folder.mkdir(parents=True, exist_ok=True)
            for i in numbers:
                pixels = rng.normal(2 * ord(name[0]) - 80, 40, (9, 11, 3)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}{i}.png")
    return inbox


def flags(folder, changes=None, methods="simclr,finetune"):
    return tiny.flags(folder / "inbox", folder / "run", methods, QUICK | (changes or {}))


def weights(run, task, folder="encoders"):
    return load_file(
        run / folder / f"{'untrained' if task is None else f'task-{task}'}.safetensors"
    )


def spoil(monkeypatch, scales):
    """After training, these tasks' stems get filters that are blind to colour, at these scales."""
    train = Trainer.train

    def spoilt(self, state, images):
        was_trained, state = state.step == state.steps, train(self, state, images)
        if was_trained or not self.checkpoints or not (scale := scales.get(int(state.task))):
            return state
        params = jax.tree.map(np.array, state.model.params)
        kernel = params["encoder"]["conv1"]["kernel"]
        kernel += scale * np.random.default_rng(0).normal(size=kernel[:, :, :1].shape)
        return state.replace(model=state.model.replace(params=params))

    monkeypatch.setattr(Trainer, "train", spoilt)
