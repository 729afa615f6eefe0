"""The training state, and the pure step that joins an objective and a strategy."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from flax.core import FrozenDict
from jax import Array

from cssl_jax import losses, parallel
from cssl_jax.data.batch import Batch
from cssl_jax.data.views import Views
from cssl_jax.errors import UserError
from cssl_jax.layerwise import Layerwise
from cssl_jax.models.model import Model
from cssl_jax.objectives.base import Forward, Objective
from cssl_jax.optimizers import Optimizer
from cssl_jax.strategies.base import Step, StepLoss, StepUpdate, Strategy, TaskEnd, TaskStart

# What a random key is for. Changing a number changes the weights that a seed gives.
_BEGIN, _AUGMENT, _PREPARE, _LOSS, _UPDATE, _END, _HEAD, _OBJECTIVE = range(8)


class TrainState(struct.PyTreeNode):
    """Everything that training depends on."""

    model: Model
    opt_state: optax.OptState
    objective: Any  # Such as a momentum network and a queue.
    strategy: Any  # Such as a teacher, importances or a reservoir.
    seed: Array
    task: Array
    step: Array  # Within the task.
    steps: Array
    steps_per_epoch: Array

    def key(self, purpose: int) -> Array:
        task_key = jax.random.fold_in(jax.random.key(self.seed), self.task)
        return jax.random.fold_in(jax.random.fold_in(task_key, self.step), purpose)


@dataclasses.dataclass(frozen=True)
class Learner:
    encoder: nn.Module
    objective: Objective
    strategy: Strategy
    optimizer: Optimizer
    views: Views
    in_bfloat16: bool = False

    def init(self, seed: int, start: Model | None = None) -> TrainState:
        """The state before any task, with the encoder `start` or a random one."""
        encoder_key, heads_key, objective_key = jax.random.split(jax.random.key(seed), 3)
        model = start or Model().add("encoder", self.encoder, encoder_key)
        model = model.replace(
            modules=FrozenDict(encoder=self.encoder), in_bfloat16=self.in_bfloat16
        )
        for i, (name, head) in enumerate(self.objective.heads(self.encoder).items()):
            model = model.add(name, head, jax.random.fold_in(heads_key, i))
        objective = self.objective.init(objective_key, model)
        zero = jnp.int32(0)
        return TrainState(model, (), objective, None, jnp.int32(seed), zero, zero, zero, zero)

    def begin_task(
        self,
        state: TrainState,
        index: int,
        steps: int,
        steps_per_epoch: int,
        classes: Sequence[int] = (),
    ) -> TrainState:
        """The state for a task's first step: the optimiser and its schedule start afresh."""
        state = jax.device_get(state).replace(
            task=jnp.int32(index),
            step=jnp.int32(0),
            steps=jnp.int32(steps),
            steps_per_epoch=jnp.int32(steps_per_epoch),
        )
        model, objective = self.objective.begin_task(
            state.objective, state.model, np.array(classes), state.key(_HEAD)
        )
        like, key = self.views.batch_like(), state.key(_BEGIN)
        start = TaskStart(index, model, state.strategy, self.objective, like, key)
        model, strategy = self.strategy.begin_task(start)
        _require_storable({"objective": objective, "strategy": strategy})
        opt_state = self.optimizer.init(model.params)
        state = state.replace(
            model=model, objective=objective, strategy=strategy, opt_state=opt_state
        )
        # A copy: the step donates its state, so a teacher must not share its student's arrays.
        return jax.tree.map(np.array, state)

    def end_task(self, state: TrainState, batches: Callable[[], Iterable[Batch]]) -> TrainState:
        """Runs the strategy's last hook. `batches` gives one pass over the task's images."""

        def gradients() -> Iterator[dict[str, Any]]:
            for i, batch in enumerate(batches()):
                yield self._objective_gradient(state.replace(step=np.int32(i)), batch)

        strategy = self.strategy.end_task(TaskEnd(state.model, state.strategy, gradients))
        return state.replace(strategy=strategy)

    def state_like(self, classes: Sequence[Sequence[int]], ended: bool) -> TrainState:
        """A state to restore into, as it is in or after the last of the tasks with `classes`."""
        state = self.init(0)
        for index, own in enumerate(classes):
            state = self.begin_task(state, index, 1, 1, own)
            if index < len(classes) - 1 or ended:
                gradients = functools.partial(iter, [state.model.params])
                end = TaskEnd(state.model, state.strategy, gradients)
                state = state.replace(strategy=self.strategy.end_task(end))
        return state

    @functools.cached_property
    def step(self) -> Callable[[TrainState, Batch], tuple[TrainState, dict[str, Array]]]:
        """One compiled step on a global batch. The state passed in cannot be used again."""
        return parallel.across_devices(
            lambda state, batch: self.learn(state, self.augment(state, batch)), donate=True
        )

    def release_step(self) -> None:
        """Frees the code that has been compiled for `step`."""
        vars(self).pop("step", None)
        gc.collect()

    def augment(self, state: TrainState, batch: Batch) -> Batch:
        return self.views.augment(batch, state.key(_AUGMENT))

    def learn(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        """The next state and the numbers to log, from one device's share of an augmented batch."""
        batch = self.strategy.prepare(Step(*self._context(state, batch, _PREPARE)))
        gradient, forward = self.gradient(state, batch)

        rate, rates = self._rates(state, parallel.global_size(len(batch.labels)))
        params, hold = state.model.params, functools.partial(self._layerwise.hold, state.task)
        zeros = optax.tree.zeros_like(params)
        gradient = hold(zeros, gradient)
        change, opt_state = self.optimizer.update(gradient, state.opt_state, params, rates)
        change = hold(zeros, change)
        model = forward.model.replace(
            params=optax.apply_updates(params, change),
            batch_stats=hold(state.model.batch_stats, forward.model.batch_stats),
        )

        progress = state.step.astype(float) / state.steps
        update = StepUpdate(*self._context(state, batch, _UPDATE), forward, gradient, change, rate)
        state = state.replace(
            model=model,
            opt_state=opt_state,
            objective=self.objective.update(state.objective, forward, model, progress),
            strategy=self.strategy.update(update),
            step=state.step + 1,
        )
        terms = {f"loss/{name}": value for name, value in parallel.mean(forward.terms).items()}
        numbers = {"loss": _total(terms), **terms, "learning_rate": rate}
        numbers |= {f"gradient/{part}": optax.tree.norm(own) for part, own in gradient.items()}
        if (
            outputs := forward.outputs.get("embeddings", forward.outputs.get("features"))
        ) is not None:
            numbers["spread"] = _spread(outputs)
        return state, numbers

    def gradient(self, state: TrainState, batch: Batch) -> tuple[dict[str, Any], Forward]:
        """The gradient of the whole loss on the global batch, and the pass that gave it."""

        def loss(params: dict[str, Any]) -> tuple[Array, Forward]:
            model = state.model.replace(params=params)
            forward = self.objective.loss(model, state.objective, batch, state.key(_OBJECTIVE))
            forward = self.strategy.loss(StepLoss(*self._context(state, batch, _LOSS), forward))
            return _total(forward.terms), forward

        gradient, forward = jax.grad(loss, has_aux=True)(state.model.params)
        return parallel.mean(gradient), forward

    @functools.cached_property
    def _objective_gradient(self) -> Callable[[TrainState, Batch], dict[str, Any]]:
        plain = dataclasses.replace(self, strategy=Strategy())

        def gradient(state: TrainState, batch: Batch) -> dict[str, Any]:
            return plain.gradient(state, self.views.augment(batch, state.key(_END)))[0]

        return parallel.across_devices(gradient)

    def _context(
        self, state: TrainState, batch: Batch, purpose: int
    ) -> tuple[Batch, Any, Objective, Array, Callable[[Batch, Array], Batch]]:
        return batch, state.strategy, self.objective, state.key(purpose), self.views.augment

    def _rates(self, state: TrainState, batch_size: int) -> tuple[Array, dict[str, Any]]:
        """The scheduled learning rate, and the rate of each tensor."""
        rate = self.optimizer.rate(batch_size, state.step, state.steps, state.steps_per_epoch)
        peak, constant = self.optimizer.peak_rate(batch_size), self.objective.constant_rate_parts
        params = state.model.params
        by_part: dict[str, Any] = {name: peak if name in constant else rate for name in params}
        by_part["encoder"] = self._layerwise.rates(params["encoder"], rate)
        return rate, jax.tree.broadcast(by_part, params)

    @property
    def _layerwise(self) -> Layerwise:
        return Layerwise(self.optimizer, self.encoder.levels, len(self.encoder.blocks))


def _require_storable(states: dict[str, Any]) -> None:
    """A user's own method learns it now, and not at the first checkpoint."""
    for path, leaf in jax.tree.leaves_with_path(states):
        is_array = isinstance(leaf, np.ndarray | np.generic | Array | int | float)
        is_key = isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if not is_array or is_key or not np.size(leaf):
            raise UserError(
                f"The state {jax.tree_util.keystr(path, simple=True, separator='.')} cannot be "
                "saved. It must be an array of numbers that is not empty. For a random key, keep "
                "jax.random.key_data(key)."
            )


def _total(terms: dict[str, Array]) -> Array:
    return jnp.sum(jnp.stack(list(terms.values())))


def _spread(outputs: Array) -> Array:
    """The root of the total variance of the first view's unit vectors, over the global batch."""
    rows = losses.unit(outputs[0])
    rows -= parallel.mean(rows.mean(axis=0))
    return jnp.sqrt(parallel.mean(jnp.sum(rows**2, axis=-1).mean()))
