"""Each fast path gives what the plain one does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from cssl_jax import cpu, losses
from cssl_jax.learner import Learner
from cssl_jax.run_directory import RunDirectory


@pytest.mark.parametrize(
    ("side", "size", "stride", "padding"),
    [(6, 3, 1, 1), (6, 3, 1, 2), (6, 3, 2, 1), (7, 3, 2, 1), (6, 1, 2, 0), (10, 7, 2, 3)],
)
def test_the_cpus_convolution_has_xlas_gradients(side, size, stride, padding, float64, monkeypatch):
    monkeypatch.setattr(cpu, "_CHUNK", 1)
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(12, side, side, 3)), rng.normal(size=(size, size, 3, 2))

    def gradients(convolve):
        loss = lambda x, kernel: jnp.sin(convolve(x, kernel)).sum()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(x, kernel)

    plain = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding=[(padding, padding)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    ours = gradients(lambda x, kernel: cpu.convolve(x, kernel, stride, padding))
    np.testing.assert_allclose(tiny.flat(ours), tiny.flat(gradients(plain)), atol=1e-11)


@pytest.mark.parametrize("length", [24, 29])
def test_the_queues_loss_in_chunks(length, float64, monkeypatch):
    rng = np.random.default_rng(0)
    anchors, positives, queue = (losses.unit(rng.normal(size=(2, n, 5))) for n in (3, 3, length))

    def plain(anchors, positives):
        own = jnp.sum(anchors * positives, axis=-1, keepdims=True)
        logits = jnp.concatenate([own, anchors @ queue.mT], axis=-1) / 0.01
        return -jax.nn.log_softmax(logits)[..., 0].mean()

    monkeypatch.setattr(losses, "QUEUE_CHUNK", 8)
    chunked = functools.partial(losses.queue_nce, queues=[queue], temperature=0.01)
    ours, theirs = (
        jax.jit(jax.value_and_grad(each, (0, 1)))(anchors, positives) for each in (chunked, plain)
    )
    np.testing.assert_allclose(tiny.flat(ours), tiny.flat(theirs), atol=1e-10)


def second_task(methods, changes):
    learner = tiny.learner(methods, changes)
    state = learner.begin_task(learner.init(0), 1, 4, 2, tiny.CLASSES)
    return learner, state, tiny.batch(0, views=learner.objective.views)


def gradient(methods, changes):
    learner, state, batch = second_task(methods, changes)
    return tiny.flat(tiny.on_devices(lambda s, b: learner.gradient(s, b)[0])(state, batch))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in equation.params.values():
            if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                yield from equations(inner)


# In a narrower projector, one ReLU that rounding flips would change a tenth of the gradient.
WIDE = {"objective.projector_hidden_dim": 256, "objective.embedding_dim": 32, "encoder.width": 16}
CASES = [("moco,augneg", WIDE), ("mae,finetune", {}), ("simmim,glad", tiny.SWIN)]


@pytest.mark.slow
@pytest.mark.parametrize(("methods", "changes"), CASES)
def test_rematerialisation_and_bfloat16_keep_the_gradient(methods, changes):
    plain = gradient(methods, changes)
    again = gradient(methods, changes | {"train.rematerialize": True})
    np.testing.assert_allclose(again, plain, atol=1e-5 * abs(plain).max())
    rough = gradient(methods, changes | {"train.precision": "bfloat16"})
    assert 0 < np.linalg.norm(rough - plain) < 0.2 * np.linalg.norm(plain)


@pytest.mark.parametrize(("methods", "changes"), CASES)
def test_bfloat16_is_for_the_products_and_not_for_the_state(methods, changes):
    flags = {"train.precision": "bfloat16", "train.rematerialize": True}
    learner, state, batch = second_task(methods, changes | flags)
    trace = jax.make_jaxpr(learner.learn, axis_env=[("devices", 1)], return_shape=True)
    program, (after, numbers) = trace(state, batch)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((after, numbers))} == {"float32", "int32"}
    found = list(equations(program.jaxpr))
    product = "conv_general_dilated" if methods == "moco,augneg" else "dot_general"
    types = {each.outvars[0].aval.dtype.name for each in found if each.primitive.name == product}
    assert types == {"bfloat16"}
    assert any(each.primitive.name.startswith(("remat", "checkpoint")) for each in found)


def test_tasks_of_unequal_length_share_a_step_and_the_pace_is_logged(
    command, tmp_path, monkeypatch
):
    traces, learn = [], Learner.learn
    monkeypatch.setattr(Learner, "learn", lambda *given: (traces.append(1), learn(*given))[1])
    data, run = tiny.write_folders(tmp_path / "data", classes=6), tmp_path / "run"
    changes = {"scenario.num_tasks": 4, "evaluation.methods": "", "train.profile_steps": 1}
    command(*tiny.flags(data, run, changes=changes))
    assert RunDirectory(run).steps() == [6, 6, 2, 2]
    assert len(traces) == 2  # Without a teacher, and with one.
    curves = RunDirectory(run).curves()
    assert curves["speed/images_per_second"].keys() == curves["loss"].keys()
    assert all(0 < share < 1 for share in curves["speed/waiting_for_data"].values())
    assert list(run.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
