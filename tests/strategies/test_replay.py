"""The strategies with a memory of images, and Anchor."""

import collections

import jax
import numpy as np
import pytest
import scipy.special
import tiny
from tiny import OFTEN, interrupt

from cssl_jax import experiment
from cssl_jax.config import plan
from cssl_jax.ops import parallel
from cssl_jax.ops.buffers import Memory
from cssl_jax.runs.run import Run
from cssl_jax.strategies import osiris
from cssl_jax.strategies.anchor import dead_leaves
from cssl_jax.strategies.base import Step, StepLoss
from cssl_jax.training.monitor import Monitor
from cssl_jax.training.optimizers import freeze


def numbered(task, count, batch=4):
    """Batches whose items are 100 · task + their number."""
    numbers = 100 * task + np.arange(count)
    return [numbers[i : i + batch] for i in range(0, count, batch)]


def filled(size, counts):
    memory = Memory.empty(size, np.zeros(1, np.int32))
    for task, count in enumerate(counts):
        memory = memory.with_task(numbered(task, count))
    return memory


@pytest.mark.parametrize(
    ("counts", "kept"),
    [([50], [12]), ([50, 99, 20], [4, 4, 4]), ([2, 50, 50], [2, 5, 5]), ([3, 0, 4], [3, 0, 4])],
)
def test_the_tasks_share_the_memory_evenly(counts, kept):
    memory = filled(12, counts)
    wanted = [100 * task + i for task, count in enumerate(kept) for i in range(count)]
    assert sorted(memory.items[: memory.count]) == wanted


def test_an_image_is_kept_once_and_a_late_task_gets_in():
    memory = Memory.empty(6, np.zeros(1, np.int32)).with_task([np.array([7, 8, 7, 8, 9, 7])])
    assert memory.items[: memory.count].tolist() == [7, 8, 9]
    assert max(filled(4, [1] * 30).items) >= 1000


def test_a_draw_repeats_no_item_before_it_must():
    memory = jax.device_put(filled(12, [5]))
    assert sorted(memory.sample(jax.random.key(0), 5).tolist()) == [0, 1, 2, 3, 4]
    assert set(collections.Counter(memory.sample(jax.random.key(0), 10).tolist()).values()) == {2}
    firsts = jax.vmap(lambda key: memory.sample(key, 1))(jax.random.split(jax.random.key(1), 1000))
    np.testing.assert_allclose(np.bincount(firsts.ravel()), [200] * 5, atol=45)


def second_task(train_step, first=(9,), classes=tiny.CLASSES):
    state = train_step.begin_task(train_step.init(0), 0, 4, 2, tiny.CLASSES)
    state = train_step.end_task(state, lambda: map(tiny.plain_batch, first))
    return train_step.begin_task(state, 1, 4, 2, classes)


def logged(train_step, prefix):
    """A step that gives only these metrics, so that the rest of it is not compiled."""

    def step(state, batch):
        _, metrics = train_step.apply(state, batch)
        return {name: value for name, value in metrics.items() if name.startswith(prefix)}

    return tiny.on_devices(step)


def moved(model):
    rng = np.random.default_rng(0)
    return model.replace(
        params=jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape), model.params)
    )


def prepared(train_step, state, batch):
    def prepare(state, batch):
        context = state.strategy, train_step.objective, state.key(0), train_step.views.augment, 8
        return train_step.strategy.prepare(Step(batch, *context, frozen=()))

    return jax.device_get(tiny.on_devices(prepare)(state, batch))


def test_replay_joins_images_of_earlier_tasks_with_their_labels():
    train_step = tiny.train_step("supervised,replay", {"strategy.replay_fraction": 0.5})
    state, new, old = second_task(train_step, classes=(3, 4)), tiny.batch(0, views=1), tiny.batch(9)
    joined = prepared(train_step, state, new)
    assert joined.views.shape[:2] == (1, 12)
    np.testing.assert_array_equal(joined.canvases[:8], new.canvases)
    places = [[*map(bytes, old.canvases)].index(bytes(each)) for each in joined.canvases[8:]]
    assert len(set(places)) == 4
    np.testing.assert_array_equal(joined.labels[8:], old.labels[places])
    assert state.objective["classes"].tolist() == [0, 1, 2, 3, 4]


def test_replayed_images_do_not_raise_the_learning_rate():
    train_step = tiny.train_step("simclr,replay")
    state = second_task(train_step).replace(step=np.int32(2))  # The warm-up's end.
    metrics = logged(train_step, "learning_rate")(state, tiny.batch(0))
    assert metrics["learning_rate"] == pytest.approx(train_step.optimizer.learning_rate * 8 / 16)


def nce(anchors, positives, negatives, temperature):
    """`negatives(i)` gives those of row i."""
    rows = [
        np.concatenate([[anchor @ positives[i]], negatives(i) @ anchor]) / temperature
        for i, anchor in enumerate(anchors)
    ]
    return np.mean([scipy.special.logsumexp(row) - row[0] for row in rows])


@pytest.mark.parametrize("past", ["replay", pytest.param("distill", marks=pytest.mark.slow)])
def test_osiris_takes_each_term_from_the_right_images_and_projector(past, float64):
    train_step = tiny.train_step("simclr,osiris", {"strategy.past": past})
    state = second_task(train_step)
    copied = [tiny.flat(state.model.params[part]) for part in ("projector", osiris.SECOND)]
    np.testing.assert_array_equal(*copied)
    state = state.replace(model=moved(state.model))  # The projectors and the teacher now differ.
    metrics = logged(train_step, "loss")(state, tiny.batch(2))

    def embed(state, batch):
        context = state.strategy, train_step.objective, state.key(2), train_step.views.augment, 8
        views = train_step.strategy.prepare(Step(batch, *context, frozen=())).views
        now, _ = state.model.apply("encoder", views, train=True)
        teacher = state.strategy.get("teacher", state.model)
        old, _ = teacher.apply("encoder", batch.views, train=False)
        pairs = ("projector", now), (osiris.SECOND, now), (osiris.SECOND, old)
        return [state.model.apply(part, x, train=True)[0] for part, x in pairs]

    g, h, t = map(np.asarray, tiny.on_devices(embed)(state, tiny.batch(2)))
    assert h.shape[1] == 8 + 6
    g, z, m, t = (
        (x / np.linalg.norm(x, axis=-1, keepdims=True)).reshape(-1, 4)
        for x in (g[:, :8], h[:, :8], h[:, 8:], t)
    )

    def twin(x):
        return np.roll(x, len(x) // 2, axis=0)

    def others(x):
        return lambda i: np.delete(x, [i, (i + len(x) // 2) % len(x)], axis=0)

    distill = (nce(z, t, others(t), 0.1) + nce(t, z, others(z), 0.1)) / 2
    expected = {
        "contrast": nce(g, twin(g), others(g), 0.1),
        "cross": (nce(z, twin(z), lambda i: m, 0.1) + nce(m, twin(m), lambda i: z, 0.1)) / 4,
        "past": (distill if past == "distill" else nce(m, twin(m), others(m), 0.1)) / 2,
    }
    assert {name: metrics[f"loss/{name}"] for name in expected} == pytest.approx(expected, 1e-9)
    assert metrics["loss"] == pytest.approx(sum(expected.values()), 1e-9)

    later = train_step.begin_task(train_step.end_task(state, list), 2, 4, 2)
    carried = [tiny.flat(each.model.params[osiris.SECOND]) for each in (state, later)]
    np.testing.assert_array_equal(*carried)


def test_after_a_task_that_left_nothing_osiris_has_only_its_first_term():
    train_step = tiny.train_step("simclr,osiris")
    metrics = logged(train_step, "loss")(second_task(train_step, first=()), tiny.batch(0))
    assert metrics["loss"] == metrics["loss/contrast"] > 0


@pytest.mark.slow
def test_anchor_holds_the_features_of_dead_leaves_to_the_tasks_start(float64):
    train_step = tiny.train_step(
        "simclr,anchor", {"strategy.weight": 7, "train.batch_norm": "frozen"}
    )
    losses, state = logged(train_step, "loss"), second_task(train_step)
    teacher = state.model
    assert losses(state, tiny.batch(1))["loss/anchor"] == pytest.approx(0, abs=1e-12)
    state = state.replace(model=moved(state.model))

    def views(state, batch):
        draw_key, augment_key = jax.random.split(state.key(3))
        leaves = jax.vmap(dead_leaves, (0, None))(parallel.example_keys(draw_key, 4), 8)
        batch = batch.replace(canvases=leaves, aspects=np.ones(4))
        return train_step.views.augment(batch, augment_key).views

    leaves = tiny.on_devices(views)(state, tiny.batch(2))
    metrics = losses(state, tiny.batch(2))
    now, then = (np.asarray(tiny.encode(model, leaves)) for model in (state.model, teacher))
    cosines = (now * then).sum(-1) / np.linalg.norm(now, axis=-1) / np.linalg.norm(then, axis=-1)
    assert cosines.mean() < 1 - 1e-6
    assert metrics["loss/anchor"] == pytest.approx(7 * (1 - cosines.mean()), 1e-6)
    later = train_step.begin_task(train_step.end_task(state, list), 2, 4, 2).strategy["teacher"]
    np.testing.assert_array_equal(tiny.flat(later), tiny.flat(state.model.only("encoder")))


@pytest.mark.parametrize("strategy", ["anchor", "less_forget"])
def test_a_teacher_that_shares_the_frozen_layers_gives_the_same_step(strategy, monkeypatch):
    changes = tiny.VIT | {"optimizer.train_last_blocks": 1}
    train_step = tiny.train_step(f"simclr,{strategy}", changes)
    state = second_task(train_step)
    params = freeze(state.frozen, state.model.params, moved(state.model).params)
    state = state.replace(model=state.model.replace(params=params))

    def step():
        return tiny.flat(tiny.on_devices(train_step.apply)(state, tiny.batch(1))[1])

    shared = step()
    monkeypatch.setattr(StepLoss, "sharing_frozen", lambda _, teacher: teacher)
    assert state.frozen
    np.testing.assert_allclose(shared, step(), rtol=1e-5)


def test_dead_leaves_have_the_spectrum_of_photographs():
    """Power falls with about the square of the frequency (Field, 1987). White noise's is flat."""
    keys = jax.random.split(jax.random.key(0), 16)
    images = np.asarray(jax.jit(jax.vmap(lambda key: dead_leaves(key, 64)))(keys)).mean(-1)
    power = (abs(np.fft.fft2(images)) ** 2).mean(0)
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(64, 1 / 64)] * 2))
    middle = (frequency >= 2) & (frequency <= 16)
    slope, _ = np.polyfit(np.log(frequency[middle]), np.log(power[middle]), 1)
    assert -3 < slope < -1.7
    assert len({*map(bytes, images)}) == 16


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["osiris", "anchor_replay"])
def test_a_stopped_run_ends_as_any_other(strategy, photos, command, tmp_path, monkeypatch):
    changes = OFTEN | {"scenario.num_tasks": 3, "train.average": 0.25, "evaluation.methods": ""}
    whole, stopped = (
        tiny.flags(photos, tmp_path / name, f"simclr,{strategy}", changes) for name in "ab"
    )
    command(*whole)
    interrupt(monkeypatch, Monitor, "advance", lambda monitor: monitor.run_step == 8)
    command(*stopped, status=130)
    command(*stopped)
    np.testing.assert_equal(tiny.outcome(tmp_path / "a"), tiny.outcome(tmp_path / "b"))
    labels = tiny.last_state(tmp_path / "a")["strategy.memory.items.labels"]
    assert [np.isin(labels, own).sum() for own in ([0, 1], [2], [3])] == [4, 4, 4]


@pytest.mark.parametrize("other", ["previous", pytest.param("start", marks=pytest.mark.slow)])
def test_averaging_mixes_a_tasks_end_with_another_encoder(other, finished, photos, tmp_path):
    config = tiny.config(
        changes={"data.path": photos, "train.average": 0.25, "evaluation.methods": ""}
    )
    experiment.train(plan.changed(plan.resolve(config), {"train.average_with": other}), tmp_path)
    plain, averaged = Run.open(finished), Run.open(tmp_path)
    start, first, second = (tiny.flat(plain.encoder(task).model) for task in (None, 0, 1))
    # Random weights are no past, so the first task is not averaged.
    np.testing.assert_array_equal(tiny.flat(averaged.encoder(0).model), first)
    wanted = 0.75 * second + 0.25 * (first if other == "previous" else start)
    np.testing.assert_allclose(tiny.flat(averaged.encoder(1).model), wanted, atol=1e-6)
