"""The benchmark's PyTorch baseline does the same work as our step."""

import jax
import numpy as np
import pytest
import tiny

from cssl_jax import load_config
from cssl_jax.config.plan import resolve
from cssl_jax.data.batch import Batch
from cssl_jax.ops import parallel


@pytest.mark.torch
def test_the_augneg_baseline_has_our_losses_from_the_same_weights_and_views():
    import torch

    from benchmarks.speed import steps, torch_steps
    from benchmarks.speed.bench import Bench

    config = load_config("cifar100:moco,augneg")
    # With a width of 4, PyTorch's channels-last backward pass crashes on a CPU.
    config.encoder.update(depths=(1, 1), width=16)
    config.objective.update(
        projector_hidden_dim=16, embedding_dim=8, queue_size=12, ema_decay=(0.5, 0.5)
    )
    config.strategy.predictor_hidden_dim = 16
    # A high and constant rate, so that the later losses depend on LARS and the momentum network.
    config.optimizer.update(learning_rate=0.5, warmup_from=0.5, base_batch_size=8)
    train_step, rng = resolve(config).train_step, np.random.default_rng(0)

    def shaken(model):
        params = jax.tree.map(lambda w: w + rng.normal(0, 0.1, w.shape).astype("f"), model.params)
        return model.replace(params=params)

    state = steps.second_task(train_step)
    teacher = shaken(state.strategy["teacher"])
    state = state.replace(model=shaken(state.model), strategy=state.strategy | {"teacher": teacher})
    baseline = torch_steps.AugNeg(train_step, state, Bench("cpu", cores=1))

    @parallel.across_devices
    def step(state, images):
        batch = Batch(None, None, labels=np.zeros(len(images)), views=images.swapaxes(0, 1))
        return train_step.apply(state, batch)

    for _ in range(3):
        images = rng.standard_normal((8, 2, 6, 6, 3), np.float32)  # [image, view, ...]
        state, metrics = step(state, images)
        loss = baseline(list(torch.tensor(images).permute(1, 0, 4, 2, 3)))
        assert loss.item() == pytest.approx(float(metrics["loss"]), rel=1e-4)


@pytest.mark.torch
def test_the_adapting_baseline_trains_the_same_weights_on_the_same_contrast():
    import torch

    from benchmarks.speed import steps, torch_steps
    from benchmarks.speed.bench import Bench

    keys = steps.ENCODERS["dinov2_small"] | {"depths": (3,), "width": 12}
    train_step = resolve(steps.with_random_weights("simclr", keys, 28)).train_step
    state = steps.second_task(train_step)
    baseline = torch_steps.AnchoredSimCLR(train_step, state, Bench("cpu", cores=1))
    weights = baseline.model["encoder"].named_parameters()
    assert all(w.requires_grad == name.startswith(("blocks.2", "norm")) for name, w in weights)
    batch = tiny.batch(0).replace(views=np.random.default_rng(0).normal(size=(2, 8, 28, 28, 3)))
    terms = tiny.on_devices(lambda s, b: train_step.gradient(s, b)[1].terms)(state, batch)
    loss = baseline.loss(list(torch.tensor(batch.views).float().movedim(-1, 2)))
    assert loss.item() == pytest.approx(float(terms["contrast"]), rel=1e-4)
