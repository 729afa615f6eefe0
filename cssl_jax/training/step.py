"""The pure training step that joins an objective and a strategy, and a task's start and end."""

import dataclasses
import functools
import gc
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core import FrozenDict
from jax import Array

from cssl_jax.data.batch import Batch, Views
from cssl_jax.errors import UserError
from cssl_jax.models import Model
from cssl_jax.objectives.base import Forward, Objective, TaskEnd
from cssl_jax.ops import losses, onednn, parallel
from cssl_jax.strategies.base import Step, StepLoss, StepUpdate, Strategy, TaskStart
from cssl_jax.system import hosts
from cssl_jax.training.optimizers import Optimizer, freeze
from cssl_jax.training.state import TrainState, require_storable

Params = dict[str, Any]

# What a random key is for. Changing a number changes the weights that a seed gives.
_BEGIN, _AUGMENT, _PREPARE, _LOSS, _UPDATE, _END, _HEAD, _OBJECTIVE, _LOW_RANK = range(9)


@dataclasses.dataclass(frozen=True)
class TrainStep:
    encoder: nn.Module
    objective: Objective
    strategy: Strategy
    optimizer: Optimizer
    views: Views
    in_bfloat16: bool = False
    protects_start: bool = False  # Whether the starting weights count as an earlier task's.
    micro_batches: int = 1

    def init(self, seed: int, start: Model | None = None) -> TrainState:
        """The state before any task, with the encoder `start` or a random one."""
        _, heads_key, objective_key = jax.random.split(jax.random.key(seed), 3)
        model = start or random_encoder(self.encoder, seed)
        modules: FrozenDict = FrozenDict(encoder=self.encoder)
        model = model.replace(
            modules=modules, in_bfloat16=self.in_bfloat16, micro_batches=self.micro_batches
        )
        for i, (name, head) in enumerate(self.objective.heads(self.encoder).items()):
            model = model.add(name, head, jax.random.fold_in(heads_key, i))
        objective = self.objective.init(objective_key, model)
        zero = jnp.int32(0)
        return TrainState(model, (), objective, None, jnp.int32(seed), zero, zero, zero, zero)

    def begin_task(
        self, state: TrainState, index: int, steps: int, per_epoch: int, classes: Sequence[int] = ()
    ) -> TrainState:
        """The state for a task's first step: the optimiser and its schedule start afresh."""
        has_past, layers = index > 0 or self.protects_start, state.model.params["encoder"]
        state = jax.device_get(state).replace(
            task=jnp.int32(index),
            step=jnp.int32(0),
            steps=jnp.int32(steps),
            steps_per_epoch=jnp.int32(per_epoch),
            frozen=self.optimizer.frozen_layers(self.encoder, layers) if has_past else (),
        )
        if index and self.strategy.adds_images and self.objective.classifies:
            classes = sorted({*classes, *state.objective["classes"].tolist()})
        model, objective = self.objective.begin_task(
            state.objective, state.model, np.array(classes), state.key(_HEAD)
        )
        like, key = self.views.batch_like(), state.key(_BEGIN)
        start = TaskStart(index, model, state.strategy, self.objective, like, key, has_past)
        model, strategy = self.strategy.begin_task(start)
        state = state.replace(model=model, objective=objective, strategy=strategy)
        require_storable(state)
        if self.objective.takes_gradient:
            state = state.replace(opt_state=self.optimizer.init(model.params, state.key(_LOW_RANK)))
        # A copy: the step donates its state, so a teacher must not share its student's arrays.
        return jax.tree.map(np.array, state)

    def end_task(self, state: TrainState, batches: Callable[[], Iterable[Batch]]) -> TrainState:
        """Runs the hooks of a task's end. `batches` gives one pass over the task's images."""

        def gradients(state: TrainState) -> Iterator[Params]:
            for i, batch in enumerate(batches()):
                yield self._objective_gradient(state.replace(step=np.int32(i)), batch)

        def global_batches() -> Iterator[Batch]:
            gather = parallel.across_devices(lambda _, batch: parallel.gather(batch, axis=0))
            return (jax.device_get(gather((), batch)) for batch in batches())

        return self._end_task(state, gradients, global_batches)

    def pass_over(self, state: TrainState, index: int, classes: Sequence[int]) -> TrainState:
        """The state after a task of no steps, whose hooks have left the encoder as it was."""
        begun = self.begin_task(state, index, 1, 1, classes)
        ended = self._end_task(
            begun, lambda own: iter([optax.tree.zeros_like(own.model.params)]), lambda: iter(())
        )
        return ended.replace(model=ended.model.interpolated(state.model, 0))

    def weakened(self, fraction: float) -> Self:
        """For ending a task of which the guard keeps only a fraction."""
        return dataclasses.replace(self, objective=self.objective.weakened(fraction))

    def state_like(self, classes: Sequence[Sequence[int]], ended: bool) -> TrainState:
        """A state to restore into, as it is in or after the last of the tasks with `classes`."""
        state = self.init(0)
        for index, own in enumerate(classes[: len(classes) - (not ended)]):
            state = self.pass_over(state, index, own)
        return state if ended else self.begin_task(state, len(classes) - 1, 1, 1, classes[-1])

    @functools.cached_property
    def compiled(self) -> Callable[[TrainState, Batch], tuple[TrainState, dict[str, Array]]]:
        """`augment` and `apply` on a global batch. The state passed in cannot be used again."""
        return parallel.across_devices(self.augment_and_apply, donate=True, options=self.options)

    @property
    def options(self) -> dict[str, Any] | None:
        """The compiler's. oneDNN is tested only on our own methods, and in float32."""
        folders = {type(m).__module__.rpartition(".")[0] for m in (self.objective, self.strategy)}
        if self.in_bfloat16 or folders != {"cssl_jax.objectives", "cssl_jax.strategies"}:
            return None
        return onednn.compiler_options(products=getattr(self.encoder, "has_attention", False))

    def augment_and_apply(self, state: TrainState, batch: Batch) -> tuple[TrainState, Any]:
        return self.apply(state, self.augment(state, batch))

    def seconds(self, state: TrainState, batch_size: int) -> float:
        """Of a step on blank images. Every host must call it.

        It is the best of a few turns, since the first compiles and the next still claim memory.
        """
        state = parallel.replicate(state)
        batch = self.views.batch_like(batch_size // jax.process_count())
        count, turns = 1 if jax.default_backend() == "cpu" else 10, list[float]()
        while hosts.from_first(lambda: len(turns) < 8 and sum(turns[1:]) < 10):
            began = time.perf_counter()
            for _ in range(count):
                state, _ = self.compiled(state, batch)
            jax.block_until_ready(state)
            turns.append(time.perf_counter() - began)
        return min(turns) / count

    def release_compiled(self) -> None:
        vars(self).pop("compiled", None)
        gc.collect()

    def augment(self, state: TrainState, batch: Batch) -> Batch:
        if self.objective.single_pass:
            return self.views.by_content(batch, state.seed)
        return self.views.augment(batch, state.key(_AUGMENT))

    def apply(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        """The next state and the metrics to log, from one device's shard of an augmented batch."""
        own = len(batch.labels)
        batch = self.strategy.prepare(Step(*self._context(state, batch, _PREPARE, own)))
        params, opt_state = state.model.params, state.opt_state
        gradient = updates = zeros = optax.tree.zeros_like(params)
        rate, metrics = jnp.zeros(()), dict[str, Array]()
        if self.objective.takes_gradient:
            gradient, forward = self.gradient(state, batch, own)
            gradient = freeze(state.frozen, zeros, gradient)
            counted = own if self.strategy.adds_images else len(batch.labels)
            rate, rates = self._rates(state, parallel.global_size(counted))
            updates, opt_state = self.optimizer.update(gradient, opt_state, params, rates)
            updates = freeze(state.frozen, zeros, updates)
            metrics = {f"gradient/{part}": optax.tree.norm(g) for part, g in gradient.items()}
            metrics["learning_rate"] = rate
        else:
            _, forward = self._loss(params, state, batch, own)
        model = forward.model.replace(
            params=optax.apply_updates(params, updates),
            batch_stats=freeze(state.frozen, state.model.batch_stats, forward.model.batch_stats),
        )

        progress = state.step.astype(float) / state.steps
        context = self._context(state, batch, _UPDATE, own)
        step = StepUpdate(*context, forward, gradient, updates, rate)
        state = state.replace(
            model=model,
            opt_state=opt_state,
            objective=self.objective.update(state.objective, forward, model, progress),
            strategy=self.strategy.update(step),
            step=state.step + 1,
        )
        return state, metrics | _forward_metrics(forward)

    def gradient(self, state: TrainState, batch: Batch, own: int = 0) -> tuple[Params, Forward]:
        """The gradient of the whole loss on the global batch, and the pass that gave it."""
        loss = functools.partial(self._loss, state=state, batch=batch, own=own or len(batch.labels))
        gradient, forward = jax.grad(loss, has_aux=True)(state.model.params)
        return parallel.mean(gradient), forward

    def _loss(
        self, params: Params, state: TrainState, batch: Batch, own: int
    ) -> tuple[Array, Forward]:
        model = state.model.replace(params=params)
        forward = self.objective.loss(model, state.objective, batch, state.key(_OBJECTIVE))
        forward = self.strategy.loss(StepLoss(*self._context(state, batch, _LOSS, own), forward))
        return _total(forward.terms), forward

    def _end_task(
        self, state: TrainState, gradients: Callable[[TrainState], Any], batches: Callable[[], Any]
    ) -> TrainState:
        def context(own: Any) -> TaskEnd:
            of_state, like = functools.partial(gradients, state), self.views.batch_like()
            return TaskEnd(state.model, own, of_state, int(state.task), batches, like)

        match self.objective.end_task(context(state.objective)):
            case Model() as model, objective:
                state = state.replace(model=model, objective=objective)
            case _:
                raise UserError("An objective's end_task must return the model and the state.")
        if not isinstance(model := self.strategy.model_after_task(context(state.strategy)), Model):
            raise UserError("model_after_task must return a model: task.model.replace(params=...).")
        state = state.replace(model=model)
        state = state.replace(strategy=self.strategy.end_task(context(state.strategy)))
        require_storable(state)
        return state

    @functools.cached_property
    def _objective_gradient(self) -> Callable[[TrainState, Batch], Params]:
        plain = dataclasses.replace(self, strategy=Strategy())

        def gradient(state: TrainState, batch: Batch) -> Params:
            return plain.gradient(state, self.views.augment(batch, state.key(_END)))[0]

        return parallel.across_devices(gradient)

    def _context(
        self, state: TrainState, batch: Batch, purpose: int, own: int
    ) -> tuple[Batch, Any, Objective, Array, Callable[[Batch, Array], Batch], int, tuple[str, ...]]:
        key = state.key(purpose)
        return batch, state.strategy, self.objective, key, self.views.augment, own, state.frozen

    def _rates(self, state: TrainState, batch_size: int) -> tuple[Array, Params]:
        """The scheduled learning rate, and the rate of each tensor."""
        rate = self.optimizer.rate(batch_size, state.step, state.steps, state.steps_per_epoch)
        peak, constant = self.optimizer.peak_rate(batch_size), self.objective.constant_rate_parts
        params = state.model.params
        by_part: Params = {name: peak if name in constant else rate for name in params}
        factor = functools.partial(self.optimizer.layer_factor, self.encoder)
        own = rate * self.optimizer.encoder_factor(state.task, state.step, state.steps)
        by_part["encoder"] = {layer: own * factor(layer) for layer in params["encoder"]}
        return rate, jax.tree.broadcast(by_part, params)


def random_encoder(module: nn.Module, seed: int) -> Model:
    return Model().add("encoder", module, jax.random.split(jax.random.key(seed), 3)[0])


def _total(terms: dict[str, Array]) -> Array:
    return jnp.sum(jnp.stack(list(terms.values()))) if terms else jnp.zeros(())


def _forward_metrics(forward: Forward) -> dict[str, Array]:
    """The loss, its terms, and the root of the total variance of the first view's unit vectors."""
    terms = {f"loss/{name}": value for name, value in parallel.mean(forward.terms).items()}
    metrics = {"loss": _total(terms), **terms}
    if (outputs := forward.outputs.get("embeddings", forward.outputs.get("features"))) is not None:
        rows = losses.l2_normalize(outputs[0])
        rows -= parallel.mean(rows.mean(axis=0))
        metrics["spread"] = jnp.sqrt(parallel.mean(jnp.sum(rows**2, axis=-1).mean()))
    return metrics
