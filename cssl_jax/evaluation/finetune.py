"""Evaluation by fine-tuning: a copy of the encoder and a new head go through the ordinary loop."""

import dataclasses
import functools

import flax.linen as nn
import numpy as np

from cssl_jax.data.augment.recipe import crop_and_flip
from cssl_jax.data.batch import Views
from cssl_jax.data.loader import steps_per_epoch
from cssl_jax.data.settings import DataSettings
from cssl_jax.evaluation.progress import Progress
from cssl_jax.features.encoder import Encoder
from cssl_jax.features.store import FeatureStore
from cssl_jax.fields import BelowOne, Count, Fraction, NonNegative, Plural, Positive, Probability
from cssl_jax.models import Model
from cssl_jax.objectives.supervised import Supervised
from cssl_jax.ops import parallel
from cssl_jax.strategies.base import Strategy
from cssl_jax.training.loop import TrainSettings
from cssl_jax.training.optimizers import Optimizer
from cssl_jax.training.step import TrainStep


@dataclasses.dataclass(frozen=True)
class FineTuning:
    """SimMIM's recipe for fine-tuning, without RandAugment and random erasing."""

    epochs: Count = 30  # The length of evaluation by fine-tuning.
    batch_size: Plural = 128  # Its batch.
    learning_rate: Positive = 1e-3  # Its rate per 512 images.
    warmup_epochs: NonNegative = 3.0  # Its warm-up.
    layer_decay: Fraction = 0.9  # Its rate's factor per block.
    drop_path: BelowOne = 0.1  # Its stochastic depth.
    label_smoothing: Probability = 0.1  # Its label smoothing.
    mixup: NonNegative = 0.8  # Its mixup α.
    cutmix: NonNegative = 1.0  # Its CutMix α.
    crop_scale_from: Fraction = 0.08  # Its smallest crop.
    flip_probability: Probability = 0.5  # Its mirroring.

    def train(
        self,
        encoder: Encoder,
        store: FeatureStore,
        images: np.ndarray,
        seed: int,
        progress: Progress,
    ) -> Model:
        """The tuned copy of the backbone, and its head over the classes of `images`."""
        model, loader, devices = encoder.model, store.loader, tuple(parallel.devices())
        step = _train_step(self, model.modules["encoder"], store.data, model.micro_batches, devices)
        settings = TrainSettings(self.epochs, self.batch_size)
        state = step.init(seed, model.only("encoder"))
        lengths = settings.length(len(images)), steps_per_epoch(len(images), self.batch_size)
        state = step.begin_task(state, 0, *lengths, loader.dataset.classes_of(images))
        return progress.train(
            step,
            state,
            loader,
            images,
            self,
            settings,
            section="evaluation.finetune",
            activity="Fine-tuning a copy",
        )


@functools.lru_cache(maxsize=2)
def _train_step(
    recipe: FineTuning, encoder: nn.Module, data: DataSettings, micro_batches: int, devices: tuple
) -> TrainStep:
    """Cached, and with it the compiled step."""
    objective = Supervised(recipe.label_smoothing, recipe.mixup, recipe.cutmix, recipe.drop_path)
    optimizer = Optimizer(
        "adamw",
        recipe.learning_rate,
        base_batch_size=512,
        warmup_epochs=recipe.warmup_epochs,
        warmup_from=0,
        weight_decay=0.05,
        clip_norm=5,
        layer_decay=recipe.layer_decay,
    )
    views = Views(data, crop_and_flip(recipe.crop_scale_from, recipe.flip_probability), count=1)
    return TrainStep(encoder, objective, Strategy(), optimizer, views, micro_batches=micro_batches)
