"""The linear probe of the AugNeg paper (Table 14): SGD on the features of augmented images."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cssl_jax.data.augment.recipe import crop_and_flip
from cssl_jax.data.batch import Batch, Views
from cssl_jax.data.loader import steps_per_epoch
from cssl_jax.evaluation.progress import Progress
from cssl_jax.features.encoder import Encoder
from cssl_jax.features.neighbours import top_k
from cssl_jax.features.store import FeatureStore
from cssl_jax.fields import Count, Fraction, Positive, Probability
from cssl_jax.models import MLP, Model
from cssl_jax.objectives.base import Forward, Objective
from cssl_jax.ops import parallel
from cssl_jax.strategies.base import Strategy
from cssl_jax.training.loop import TrainSettings
from cssl_jax.training.optimizers import Optimizer
from cssl_jax.training.state import TrainState
from cssl_jax.training.step import TrainStep

_MOMENTUM = optax.trace(0.9)


@dataclasses.dataclass(frozen=True)
class PaperProbe:
    """Momentum 0.9, no weight decay, and the rate divided by 10 at 60% and 80% of the epochs."""

    learning_rate: Positive = 3.0  # The `paper` probe's rate.
    epochs: Count = 100  # Its length.
    batch_size: Count = 256  # Its batch.
    crop_scale_from: Fraction = 0.08  # Its smallest crop.
    flip_probability: Probability = 0.5  # Its mirroring.

    def rate(self, epoch: Any) -> Any:
        return self.learning_rate / 10 ** sum(10 * epoch >= n * self.epochs for n in (6, 8))

    def classify(
        self,
        encoder: Encoder,
        store: FeatureStore,
        train: np.ndarray,
        test: np.ndarray,
        seed: int,
        progress: Progress,
    ) -> np.ndarray:
        """The top predictions for the features `test`, after learning from the images `train`."""
        classes, model = np.unique(store.dataset.labels[train]), encoder.model
        views = Views(store.data, crop_and_flip(self.crop_scale_from, self.flip_probability), 1)
        step = _step(self, model.modules["encoder"], views, tuple(parallel.devices()))
        model = model.add("head", MLP((encoder.feature_dim, len(classes))), jax.random.key(seed))
        per_epoch = steps_per_epoch(len(train), self.batch_size)
        numbers: Any = map(np.int32, (seed, 0, 0, self.epochs * per_epoch, per_epoch))
        fixed = {"classes": classes.astype(np.int32), "map": tuple(encoder.linear_map or ())}
        state = TrainState(model, _MOMENTUM.init(model.params["head"]["0"]), fixed, None, *numbers)
        state = jax.tree.map(np.array, state)  # A copy, since it is donated.
        settings = TrainSettings(self.epochs, self.batch_size)
        model = progress.train(
            step,
            state,
            store.loader,
            train,
            self,
            settings,
            section="evaluation.paper",
            activity="Linear probe",
        )
        head = jax.device_get(model.params["head"]["0"])
        return top_k(test @ head["kernel"] + head["bias"], classes)


class _Linear(Objective):
    """Cross-entropy of a head on the features that a user gets. The state has any linear map."""

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        is_joined = bool(state["map"]) and len(state["map"][0]) > model.feature_dim
        [features], _ = model.apply("encoder", batch.views, train=False, joined=is_joined)
        if state["map"]:
            features = jnp.dot(features, state["map"][0], precision="highest") + state["map"][1]
        head = model.params["head"]["0"]
        logits = jnp.dot(features, head["kernel"], precision="highest") + head["bias"]
        labels = jnp.searchsorted(state["classes"], batch.labels)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return self.forward(model, {"cross_entropy": jnp.mean(losses)})


@dataclasses.dataclass(frozen=True)
class _Step(TrainStep):
    """It trains the head alone."""

    probe: PaperProbe = dataclasses.field(default_factory=PaperProbe)

    def apply(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        head = state.model.params["head"]["0"]

        def with_head(head: Any) -> Model:
            return state.model.replace(params={**state.model.params, "head": {"0": head}})

        def loss(head: Any) -> Array:
            forward = self.objective.loss(with_head(head), state.objective, batch, state.key(0))
            return forward.terms["cross_entropy"]

        value, gradient = parallel.mean(jax.value_and_grad(loss)(head))
        direction, velocity = _MOMENTUM.update(gradient, state.opt_state)
        rate = self.probe.rate(state.step // state.steps_per_epoch)
        head = optax.tree.add_scale(head, -rate, direction)
        state = state.replace(model=with_head(head), opt_state=velocity, step=state.step + 1)
        return state, {"loss": value, "the probe's norm": optax.tree.norm(head)}


@functools.lru_cache(maxsize=4)
def _step(probe: PaperProbe, encoder: nn.Module, views: Views, devices: tuple) -> _Step:
    """Cached, and with it the compiled step."""
    return _Step(encoder, _Linear(), Strategy(), Optimizer(), views, probe=probe)
