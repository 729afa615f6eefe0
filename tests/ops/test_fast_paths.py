"""Each fast path gives what the plain one does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from jax._src.cudnn import fused_attention_stablehlo

from cssl_jax.config import plan
from cssl_jax.errors import UserError
from cssl_jax.models.dinov3 import RotaryLayout
from cssl_jax.models.transformer import Attention, Layout
from cssl_jax.ops import cpu, losses
from cssl_jax.runs.run import Run
from cssl_jax.training.step import TrainStep


def plain_convolution(stride, padding, x, kernel):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=layout
    )


def value_and_gradients(function, *arrays):
    def both(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, pull_back(jnp.cos(y))

    return tiny.flat(jax.jit(both)(*arrays))


@pytest.mark.parametrize("side", [2, 9])
def test_the_cpus_depthwise_convolution_has_xlas_gradients(side, float64):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(2, side, side, 3)), rng.normal(size=(7, 7, 1, 3))
    options = {"window_strides": (1, 1), "padding": "SAME", "feature_group_count": 3}
    options["dimension_numbers"] = "NHWC", "HWIO", "NHWC"
    ours, xlas = (
        value_and_gradients(functools.partial(convolve, **options), *arrays)
        for convolve in (cpu.depthwise, jax.lax.conv_general_dilated)
    )
    np.testing.assert_allclose(ours, xlas, atol=1e-10)


@pytest.mark.parametrize(
    ("side", "size", "stride", "padding"),
    [(6, 3, 1, 1), (6, 3, 1, 2), (6, 3, 2, 1), (7, 3, 2, 1), (6, 1, 2, 0), (10, 7, 2, 3)],
)
def test_the_cpus_convolution_has_xlas_gradients(side, size, stride, padding, float64, monkeypatch):
    monkeypatch.setattr(cpu, "_CHUNK", 1)
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(12, side, side, 3)), rng.normal(size=(size, size, 3, 2))
    ours = value_and_gradients(lambda x, k: cpu.convolve(x, k, stride, padding), x, kernel)
    theirs = value_and_gradients(functools.partial(plain_convolution, stride, padding), x, kernel)
    np.testing.assert_allclose(ours, theirs, atol=1e-11)


@pytest.mark.parametrize(
    ("side", "size", "stride"), [(1, 3, 1), (2, 3, 1), (2, 3, 2), (7, 3, 2), (5, 1, 2), (3, 7, 2)]
)
def test_the_convolution_by_products_is_xlas(side, size, stride, float64):
    rng, padding = np.random.default_rng(0), size // 2
    x, kernel = rng.normal(size=(3, side, side + 1, 4)), rng.normal(size=(size, size, 4, 2))
    ours = value_and_gradients(lambda x, k: cpu.by_products(x, k, stride, padding), x, kernel)
    theirs = value_and_gradients(functools.partial(plain_convolution, stride, padding), x, kernel)
    np.testing.assert_allclose(ours, theirs, atol=1e-11)


@pytest.mark.parametrize("side", [3, 4])
def test_many_small_maps_give_xlas_convolution_with_and_without_a_gradient(side, float64):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(32, side, side, 256)), rng.normal(size=(3, 3, 256, 64)) / 48
    ours = functools.partial(cpu.conv_general_dilated, strides=(1, 1), padding=[(1, 1)] * 2)
    theirs = functools.partial(plain_convolution, 1, 1)
    np.testing.assert_allclose(jax.jit(ours)(x, kernel), theirs(x, kernel), atol=1e-11)
    found, expected = (value_and_gradients(each, x, kernel) for each in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 1, 1), (3, 1, 2), (3, 2, 1), (1, 2, 0)]
)
def test_the_convolution_by_patches_is_xlas(size, stride, padding, float64):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(3, 7, 7, 4)), rng.normal(size=(size, size, 4, 2))
    ours = value_and_gradients(lambda x, k: cpu.by_patches(x, k, stride, padding), x, kernel)
    theirs = value_and_gradients(functools.partial(plain_convolution, stride, padding), x, kernel)
    np.testing.assert_allclose(ours, theirs, atol=1e-11)


@pytest.mark.parametrize("side", [1, 2, 3, 4])
@pytest.mark.parametrize("stride", [1, 2])
def test_no_small_wide_map_reaches_xlas_convolution(side, stride):
    x, kernel = np.zeros((1, side, side, 512), np.float32), np.zeros((3, 3, 512, 8), np.float32)
    convolve = functools.partial(
        cpu.conv_general_dilated, strides=[stride] * 2, padding=[(1, 1)] * 2
    )
    assert "conv" not in str(jax.make_jaxpr(convolve)(x, kernel)).replace("convert", "")


@pytest.mark.parametrize("side", [2, 5, 8])  # Tiles of 2, 3 and 4.
def test_winograds_convolution_is_xlas(side, float64, monkeypatch):
    monkeypatch.setattr(cpu, "_WINOGRAD_FROM", 2)
    monkeypatch.setattr(cpu, "_WIDE", 2)
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(6, side, side, 4)), rng.normal(size=(3, 3, 4, 2))
    ours = value_and_gradients(lambda x, kernel: cpu.convolve(x, kernel, 1, 1), x, kernel)
    theirs = value_and_gradients(functools.partial(plain_convolution, 1, 1), x, kernel)
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_winograds_rounding_is_small_in_float32():
    rng = np.random.default_rng(0)
    x, kernel = rng.random((1, 8, 8, 256), np.float32), rng.normal(size=(3, 3, 256, 64))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(1, 2))
    exact = np.einsum("nyxcij,ijco->nyxo", windows, kernel)
    ours = jax.jit(cpu.convolve, static_argnums=(2, 3))(x, kernel.astype(np.float32), 1, 1)
    np.testing.assert_allclose(ours[:, 1:-1, 1:-1], exact, atol=2e-5 * exact.std())


@pytest.mark.parametrize("side", [1, 6, 7])
def test_the_cpus_pooling_is_xlas_even_among_ties(side, monkeypatch):
    x = np.random.default_rng(0).integers(-2, 1, (2, 3, side, side, 4)).astype(np.float32)
    ours = value_and_gradients(cpu.max_pool, x)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(ours, value_and_gradients(cpu.max_pool, x), rtol=1e-6)


@pytest.mark.parametrize("length", [24, 29])
def test_the_queues_loss_in_chunks(length, float64, monkeypatch):
    rng = np.random.default_rng(0)
    anchors, positives, queue = (
        losses.l2_normalize(rng.normal(size=(2, n, 5))) for n in (3, 3, length)
    )

    def plain(anchors, positives):
        own = jnp.sum(anchors * positives, axis=-1, keepdims=True)
        logits = jnp.concatenate([own, anchors @ queue.mT], axis=-1) / 0.01
        return -jax.nn.log_softmax(logits)[..., 0].mean()

    monkeypatch.setattr(losses, "QUEUE_CHUNK", 8)
    monkeypatch.setattr(losses, "ACCELERATOR_CHUNK", 8)
    chunked = functools.partial(losses.queue_nce, queues=[queue], temperature=0.01)
    ours, theirs = (
        jax.jit(jax.value_and_grad(each, (0, 1)))(anchors, positives) for each in (chunked, plain)
    )
    np.testing.assert_allclose(tiny.flat(ours), tiny.flat(theirs), atol=1e-10)


def second_task(methods, changes):
    train_step = tiny.train_step(methods, changes)
    state = train_step.begin_task(train_step.init(0), 1, 4, 2, tiny.CLASSES)
    return train_step, state, tiny.batch(0, views=train_step.objective.views)


def gradient(methods, changes):
    train_step, state, batch = second_task(methods, changes)
    return tiny.flat(tiny.on_devices(lambda s, b: train_step.gradient(s, b)[0])(state, batch))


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
def test_bfloat16_is_for_the_products_and_not_for_the_state(methods, changes, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # A CPU convolves by products.
    flags = {"train.precision": "bfloat16", "train.rematerialize": True}
    train_step, state, batch = second_task(methods, changes | flags)
    trace = jax.make_jaxpr(train_step.apply, axis_env=[("devices", 1)], return_shape=True)
    program, (after, metrics) = trace(state, batch)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((after, metrics))} == {"float32", "int32"}
    found = list(equations(program.jaxpr))
    product = "conv_general_dilated" if methods == "moco,augneg" else "dot_general"
    types = {each.outvars[0].aval.dtype.name for each in found if each.primitive.name == product}
    assert types == {"bfloat16"}
    assert any(each.primitive.name.startswith(("remat", "checkpoint")) for each in found)


@pytest.mark.parametrize(
    ("methods", "leaf"),
    [
        ("supervised,glad", "keys"),
        ("supervised,glad", "values"),
        ("mae,finetune", "scale"),
        ("simclr,finetune", "scale"),
    ],
)
def test_bfloat16_feels_a_small_step_of_the_weights_that_lie_near_one(methods, leaf):
    """1.003 is 1 in bfloat16. The features' change must point where it does in float32."""
    rng, views, changes = np.random.default_rng(0), tiny.batch(0, 2048, views=1).views, []
    model = second_task(methods, {})[1].model

    def stepped(path, w):
        return w * np.float32(1.003) if path[-1].key == leaf else w

    def shaken(path, w):  # At their start, the attention's outputs would be too small to matter.
        return w + rng.normal(0, 0.3, w.shape).astype("f") if path[-1].key == "kernel" else w

    params = jax.tree.map_with_path(shaken, model.params)
    for in_bfloat16 in False, True:
        before, after = (
            tiny.encode(model.replace(params=each, in_bfloat16=in_bfloat16), views)
            for each in (params, jax.tree.map_with_path(stepped, params))
        )
        changes.append(np.ravel(after - before))
    exact, rough = changes
    assert 0.5 < (rough @ exact) / (exact @ exact) < 1.5


FUSED = {"train.precision": "bfloat16", "train.fused_attention": True}
ENCODER = {"encoder.depths": (2,), "encoder.width": 16, "encoder.heads": 2}
DECODER = {f"objective.decoder_{k}": v for k, v in {"depth": 1, "width": 16, "heads": 2}.items()}


@pytest.mark.parametrize("layout", [Layout, RotaryLayout])
def test_fused_attention_ignores_its_padding(layout, monkeypatch):
    if jax.default_backend() != "gpu":  # JAX's own definition of what cuDNN computes.
        attend = jax.nn.dot_product_attention
        without_cudnn = lambda *a, implementation, **k: attend(*a, **k)  # noqa: E731
        monkeypatch.setattr(jax.nn, "dot_product_attention", without_cudnn)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, 3, 5, 16))
    qkv, proj = ({"kernel": rng.normal(0, 0.3, (16, n)), "bias": np.zeros(n)} for n in (48, 16))

    def attention(fused, dtype):
        layer = Attention(2, layout(2, 4), fused)
        given = jax.tree.map(lambda a: jnp.asarray(a, dtype), ({"qkv": qkv, "proj": proj}, x))
        return value_and_gradients(lambda p, x: layer.apply({"params": p}, x).astype(float), *given)

    plain, fused = attention(False, float), attention(True, jnp.bfloat16).astype(float)
    assert np.linalg.norm(fused - plain) < 0.02 * np.linalg.norm(plain)


@pytest.mark.parametrize(
    ("methods", "changes", "calls"), [("mae,finetune", DECODER, 3), ("simmim,glad", {}, 0)]
)
def test_fused_attention_lowers_to_cudnn_unless_the_weights_are_needed(
    methods, changes, calls, monkeypatch
):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    train_step, state, batch = second_task(methods, ENCODER | FUSED | changes)
    step = jax.jit(jax.pmap(train_step.apply, "devices", in_axes=(None, 0), out_axes=None))
    traced = step.trace(state, jax.tree.map(lambda x: x[None], batch))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("fmhaSoftmaxBackward") == calls


def test_fused_attention_is_refused_where_it_cannot_run():
    config = tiny.config("moco,augneg", FUSED | {"train.precision": "float32"})
    with pytest.raises(UserError, match=r"needs a ViT and train\.precision in bfloat16"):
        plan.check_devices(plan.resolve(config), training=True)


@pytest.mark.slow
def test_tasks_of_unequal_length_share_a_step_and_the_pace_is_logged(
    command, tmp_path, monkeypatch
):
    traces, learn = [], TrainStep.apply
    monkeypatch.setattr(TrainStep, "apply", lambda *given: (traces.append(1), learn(*given))[1])
    data, run = tiny.write_folders(tmp_path / "data", classes=6), tmp_path / "run"
    changes = {"scenario.num_tasks": 4, "evaluation.methods": "", "train.profile_steps": 1}
    command(*tiny.flags(data, run, changes=changes))
    assert Run.open(run).steps == [6, 6, 2, 2]
    assert len(traces) == 2  # Without a teacher, and with one.
    curves = Run.open(run).curves()
    assert curves["speed/images_per_second"].keys() == curves["loss"].keys()
    assert all(0 < fraction < 1 for fraction in curves["speed/waiting_for_data"].values())
    assert list(run.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
