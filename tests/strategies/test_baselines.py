"""Each baseline against its formula, worked out in NumPy."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny

from cssl_jax.ops import parallel
from cssl_jax.strategies.base import Step, Strategy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]


def encoder(state):
    return tiny.flat(state.model.params["encoder"])


def gradient_of(train_step):
    return tiny.on_devices(lambda state, batch: train_step.gradient(state, batch)[0])


def plain(train_step):
    return dataclasses.replace(train_step, strategy=Strategy())


def features(model, views, train):
    def encode(model, batch):
        return model.apply("encoder", batch.views, train=train)[0]

    return np.asarray(tiny.on_devices(encode)(model, tiny.batch(0).replace(views=views)))


def cosine(x, y):
    return np.mean((x * y).sum(-1) / np.linalg.norm(x, axis=-1) / np.linalg.norm(y, axis=-1))


def in_second_task(train_step):
    """A state with one step of each of two tasks behind it, and the compiled step."""
    learn, state = tiny.on_devices(train_step.apply), train_step.init(0)
    state, _ = learn(train_step.begin_task(state, 0, 4, 0), tiny.batch(0))
    state = train_step.end_task(state, lambda: [tiny.plain_batch(1)])
    state, _ = learn(train_step.begin_task(state, 1, 4, 0), tiny.batch(2))
    return state, learn


@pytest.mark.parametrize("strategy", ["ewc", "si", "der", "lump", "less_forget", "pfr"])
def test_the_strategy_changes_a_later_tasks_update(strategy):
    # The defaults suit thousands of steps: one step's path is short, and most mixtures are slight.
    changes = {
        "si": {"strategy.damping": 1e-3, "strategy.weight": 100},
        "lump": {"strategy.alpha": 5},
    }.get(strategy)
    train_step = tiny.train_step(f"simclr,{strategy}", changes)
    state, learn = in_second_task(train_step)
    # The optimiser's velocity holds the gradient as the step really used it.
    ours, theirs = (
        tiny.flat(step(state, tiny.batch(3))[0].opt_state[-2].trace["encoder"])
        for step in (learn, tiny.on_devices(plain(train_step).apply))
    )
    assert np.linalg.norm(ours - theirs) > 1e-4 * np.linalg.norm(theirs)


def test_ewc_sums_mean_squared_gradients_over_tasks_and_changes_nothing_else():
    train_step = tiny.train_step("simclr,ewc", {"strategy.weight": 7})
    learn, objective_gradient = tiny.on_devices(train_step.apply), gradient_of(plain(train_step))
    # The Fisher pass sees these views, in place of random ones.
    fisher_views = tiny.batch(7).views

    class FixedViews(type(train_step.views)):
        def augment(self, batch, key):
            return batch.replace(views=fisher_views * batch.aspects[0])

    train_step = dataclasses.replace(train_step, views=FixedViews(train_step.views.data, None))
    batches = [tiny.plain_batch(0).replace(aspects=np.full(8, s, np.float32)) for s in (1, -2)]
    state, importance = train_step.init(0), 0
    for task in range(2):
        state, _ = learn(train_step.begin_task(state, task, 4, 0), tiny.batch(task))
        each = [tiny.batch(0).replace(views=fisher_views * s) for s in (1, -2)]
        squares = [tiny.flat(objective_gradient(state, b)["encoder"]) ** 2 for b in each]
        importance = importance + np.mean(squares, axis=0)
        before = tiny.flat(state.replace(strategy=None))
        state = train_step.end_task(state, lambda: batches)
        np.testing.assert_array_equal(tiny.flat(state.replace(strategy=None)), before)
        np.testing.assert_allclose(tiny.flat(state.strategy["importance"]), importance, 1e-9, 1e-18)

    anchor = encoder(state)
    state, _ = learn(train_step.begin_task(state, 2, 4, 0), tiny.batch(3))
    moved, batch = encoder(state) - anchor, tiny.batch(4)
    penalty = learn(state, batch)[1]["loss/penalty"]
    assert penalty > 0
    np.testing.assert_allclose(penalty, 7 * np.sum(importance * moved**2))
    whole, own = (
        tiny.flat(g(state, batch)["encoder"]) for g in (gradient_of(train_step), objective_gradient)
    )
    np.testing.assert_allclose(whole - own, 14 * importance * moved, 1e-6, 1e-12)


@pytest.mark.parametrize("rule", ["path", "clipped"])
def test_si_accumulates_its_path_and_sums_importances(rule):
    settings = {"strategy.rule": rule, "strategy.weight": 30, "strategy.damping": 0.01}
    train_step = tiny.train_step("vicreg,si", settings | {"optimizer.learning_rate": 0.02})
    learn, objective_gradient = tiny.on_devices(train_step.apply), gradient_of(plain(train_step))
    state, importance = train_step.init(0), 0
    for task in range(3):
        state = train_step.begin_task(state, task, 4, 0)
        anchor, path = encoder(state), 0
        for step in range(2):
            batch, before = tiny.batch(2 * task + step), encoder(state)
            g = tiny.flat(objective_gradient(state, batch)["encoder"])
            state, metrics = learn(state, batch)
            penalty = 30 * np.sum(importance * (before - anchor) ** 2)
            np.testing.assert_allclose(metrics["loss/penalty"], penalty)
            if rule == "path":
                path = path - g * (encoder(state) - before)
            else:
                whole = g + 60 * importance * (before - anchor)
                assert abs(whole).max() > 1
                path = path + float(metrics["learning_rate"]) * whole.clip(-1, 1) ** 2
        importance = importance + np.maximum(path, 0) / ((encoder(state) - anchor) ** 2 + 0.01)
        state = train_step.end_task(state, list)
        np.testing.assert_allclose(tiny.flat(state.strategy["importance"]), importance, 1e-7, 1e-12)
    assert penalty > 0


# With these a square image's view is the image itself.
UNCHANGED = {
    "augment.crop_scale_from": 1,
    "augment.grey_probability": 0,
    "augment.solarize_probability": "0,0",
    "augment.flip_probability": 0,
    "data.mean": "0,0,0",
    "data.std": "1,1,1",
}


def test_der_matches_stored_features_and_leaves_the_statistics_alone():
    train_step = tiny.train_step("simclr,der", UNCHANGED | {"strategy.reservoir_size": 1})
    learn, first = tiny.on_devices(train_step.apply), tiny.batch(0)
    start = train_step.begin_task(train_step.init(0), 0, 4, 0)
    state, metrics = learn(start, first)
    assert metrics["loss/replay"] == 0

    [canvas] = np.asarray(state.strategy["reservoir"].items["batch"].canvases)
    [index] = np.flatnonzero((first.canvases == canvas).all(axis=(1, 2, 3)))
    stored = features(start.model, first.views, train=True)[0, index]
    now = features(state.model, np.broadcast_to(canvas / 255, first.views.shape), train=True)[0]
    after, metrics = learn(state, tiny.batch(1))
    np.testing.assert_allclose(metrics["loss/replay"], 0.1 * np.mean((now - stored) ** 2))

    without, _ = tiny.on_devices(plain(train_step).apply)(state, tiny.batch(1))
    np.testing.assert_allclose(*(tiny.flat(s.model.batch_stats) for s in (after, without)))


def test_lump_mixes_each_step_with_one_beta_distributed_weight():
    train_step = tiny.train_step("simclr,lump", UNCHANGED | {"strategy.reservoir_size": 1})
    empty = train_step.begin_task(train_step.init(0), 0, 4, 0)
    filled, _ = tiny.on_devices(train_step.apply)(empty, tiny.batch(0))

    def mixtures(state, batch):
        def one(key):
            step = Step(
                batch, state.strategy, train_step.objective, key, train_step.views.augment, 8, ()
            )
            return train_step.strategy.prepare(step).views

        return parallel.gather(jax.vmap(one)(jax.random.split(jax.random.key(0), 1000)), axis=2)

    mix, batch = tiny.on_devices(mixtures), tiny.batch(1)
    assert (mix(empty, batch) == batch.views).all()
    replayed = np.asarray(filled.strategy["reservoir"].items["batch"].canvases[0]) / 255
    weights = ((mix(filled, batch) - replayed) / (batch.views - replayed)).reshape(1000, -1)
    assert np.ptp(weights, axis=1).max() < 1e-6
    # Beta(α, α) has the mean 1/2 and the variance 1 / (8α + 4).
    assert weights.mean() == pytest.approx(0.5, abs=0.05)
    assert weights.var() == pytest.approx(1 / 4.8, abs=0.015)


@pytest.mark.parametrize("statistics", ["stored", "batch"])
def test_less_forget_is_the_cosine_distance_to_a_frozen_teacher(statistics):
    settings = {"strategy.weight": 3, "strategy.teacher_statistics": statistics}
    train_step = tiny.train_step("simclr,less_forget", settings)
    learn, batch = tiny.on_devices(train_step.apply), tiny.batch(3)
    previous, _ = learn(train_step.begin_task(train_step.init(0), 0, 4, 0), tiny.batch(0))
    state, _ = learn(train_step.begin_task(previous, 1, 4, 0), tiny.batch(1))

    old = features(previous.model, batch.views, train=statistics == "batch")
    new = features(state.model, batch.views, train=True)
    state, metrics = learn(state, batch)
    np.testing.assert_allclose(metrics["loss/less_forget"], 3 * (1 - cosine(new, old)))
    np.testing.assert_array_equal(
        tiny.flat(state.strategy["teacher"]), tiny.flat(previous.model.only("encoder"))
    )


def test_pfr_predicts_the_teachers_features_through_a_new_mlp():
    train_step = tiny.train_step("simclr,pfr", {"strategy.weight": 3})
    (state, learn), batch = in_second_task(train_step), tiny.batch(3)
    h = jax.device_get(state.model.params["feature_predictor"])
    x = features(state.model, batch.views, train=True) @ h["0"]["kernel"] + h["0"]["bias"]
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    x = np.maximum(x * h["1"]["scale"] + h["1"]["bias"], 0) @ h["3"]["kernel"] + h["3"]["bias"]
    old = features(state.strategy["teacher"], batch.views, train=False)
    np.testing.assert_allclose(learn(state, batch)[1]["loss/pfr"], -3 * cosine(x, old))

    renewed = train_step.begin_task(state, 2, 4, 0).model.params["feature_predictor"]
    assert abs(np.corrcoef(tiny.flat(h["0"]), tiny.flat(renewed["0"]))[0, 1]) < 0.5
