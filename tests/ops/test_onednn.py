"""oneDNN gives what XLA's usual kernels do. Its faults show where axes have equal lengths."""

import jax
import numpy as np
import optax
import pytest
import tiny

import cssl_jax
from cssl_jax.config import plan
from cssl_jax.ops import cpu, onednn, parallel

pytestmark = pytest.mark.skipif(not onednn.compiler_options(), reason="oneDNN is not used here")


@pytest.mark.parametrize("axis", range(4))
def test_what_is_added_to_a_convolution_keeps_its_axis(axis):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=(n, n, 16, 16)).astype(np.float32) for n in (16, 3))
    added = np.moveaxis(np.arange(16, dtype=np.float32).reshape(16, 1, 1, 1), 0, axis)

    def function(x, kernel, added):
        return cpu.conv_general_dilated(x, kernel, (1, 1), [(1, 1)] * 2) + added

    jitted = jax.jit(function, compiler_options=onednn.compiler_options())
    compiled = jitted.lower(x, kernel, added).compile()
    assert "__onednn" in compiled.as_text()
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    exact = np.einsum("nyxcij,ijco->nyxo", windows, kernel) + added
    np.testing.assert_allclose(compiled(x, kernel, added), exact, atol=1e-4)


def test_a_plugin_and_bfloat16_are_compiled_as_usual():
    class Mine(cssl_jax.Strategy): ...

    own = plan.resolve(tiny.config("simclr,finetune"), {"strategy": Mine()})
    assert own.train_step.options is None and tiny.train_step("simclr,finetune").options
    assert tiny.train_step(changes={"train.precision": "bfloat16"}).options is None


def assert_same_step(methods, changes, size):
    sized = [key for key in tiny.SETTINGS if key.endswith(("_dim", "_size", "width", "images"))]
    known = tiny.config(methods).to_dict()
    sized = [key for key in sized if key.split(".")[1] in known[key.split(".")[0]]]
    changes = dict.fromkeys(sized, size) | {"augment.jitter_probability": 1} | changes
    step = tiny.train_step(methods, changes)
    state, rng = step.init(0), np.random.default_rng(0)
    for task in range(2):
        state = step.begin_task(state, task, 10, 5, classes=[0, 1, 2])
    # Or biases would be zero, and the teacher the student.
    params = jax.tree.map(
        lambda x: x + rng.normal(0, 0.02, x.shape).astype(x.dtype), state.model.params
    )
    state = state.replace(model=state.model.replace(params=params))
    batch = step.views.batch_like(size)
    canvases = rng.integers(0, 256, batch.canvases.shape, np.uint8)
    batch = batch.replace(canvases=canvases, labels=rng.integers(0, 3, size, np.int32))

    def gradient(state, batch):
        found, forward = step.gradient(state, step.augment(state, batch))
        return found, forward.terms

    batch = jax.tree.map(lambda x: x[None], batch)
    fast, usual = (
        parallel.pmapped(gradient, parallel.devices(), False, each).lower(state, batch).compile()
        for each in (step.options, None)
    )
    assert ["__onednn$" in each.as_text() for each in (fast, usual)] == [True, False]
    (found, terms), (wanted, wanted_terms) = fast(state, batch), usual(state, batch)
    np.testing.assert_array_equal(tiny.flat(found), tiny.flat(fast(state, batch)[0]))
    np.testing.assert_allclose(tiny.flat(terms), tiny.flat(wanted_terms), rtol=1e-4, atol=1e-6)
    # A ReLU's input near zero may round to either side.
    error = optax.tree.norm(optax.tree.sub(found, wanted)) / optax.tree.norm(wanted)
    assert error < (1e-4 if step.encoder.has_attention else 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "changes"),
    [
        ("moco,augneg", {"encoder.depths": "2,1"}),
        ("simclr,anchor", {"encoder.name": "resnet50", "train.batch_norm": "frozen"}),
        ("byol,cassle", {"train.micro_batches": 2, "train.rematerialize": True}),
    ],
)
def test_a_convolutional_step_is_the_same(methods, changes):
    assert_same_step(methods, {"encoder.depths": "1,1", "encoder.width": 32} | changes, 32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "changes"),
    [
        ("simclr,anchor", {"encoder.layer_scale": True}),
        ("mae,finetune", {}),
        ("simmim,glad", tiny.SWIN | {"encoder.window": 8, "objective.mask_size": 16}),
        ("supervised,glad", {"encoder.name": "dinov3_small"}),
        ("moco,augneg", {"encoder.name": "clip_base"}),
        ("barlow,cassle", {"encoder.name": "siglip_base"}),
        ("vicreg,pfr", {}),
        ("supcon,less_forget", {}),
        ("simsiam,augneg", {}),
    ],
)
def test_a_transformers_step_is_the_same(methods, changes):
    sizes = {"encoder.width": 64, "encoder.heads": 1, "encoder.patch_size": 8}
    assert_same_step(methods, tiny.VIT | changes | sizes, 64)
