"""What the recorded steps leave out: AugNeg's switches, the other forms, and changes of task."""

import numpy as np
import pytest
import tiny
from scipy.special import logsumexp

pytestmark = pytest.mark.usefixtures("float64")


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def later_pass(methods, changes=None):
    """The state, batch, terms and outputs of a pass whose teacher differs from its student."""
    train_step, batch = tiny.train_step(methods, changes), tiny.batch(0)
    state = train_step.begin_task(train_step.init(0), 1, 4, 0)
    state.strategy["teacher"] = train_step.init(1).model.only("encoder", "projector")

    def forward(state, batch):
        forward = train_step.gradient(state, batch)[1]
        return forward.terms, {k: v for k, v in forward.outputs.items() if k != "momentum"}

    terms, outputs = tiny.on_devices(forward)(state, batch)
    return state, batch, terms, {name: np.asarray(value) for name, value in outputs.items()}


@pytest.mark.parametrize(("in_l1", "in_l2"), [(True, False), (False, True)])
def test_the_switches_of_table_5(in_l1, in_l2):
    changes = {"strategy.teacher_negatives_in_l1": in_l1, "strategy.current_negatives_in_l2": in_l2}
    state, _, terms, outputs = later_pass("moco,augneg", changes)
    z, k, p, f = (unit(outputs[name]) for name in ("embeddings", "keys", "p", "f"))
    current, previous = state.objective["queue"].entries, state.strategy["queue"].entries

    def nce(anchor, positive, queues):
        logits = np.concatenate([[positive], *queues]) @ anchor / 0.2
        return logsumexp(logits) - logits[0]

    l1, l2 = [], []
    for a, b in (0, 1), (1, 0):
        for i in range(8):
            l1.append(nce(z[a, i], k[b, i], [current[b]] + [previous[b]] * in_l1))
            l2.append(nce(p[a, i], f[a, i], [previous[b]] + [current[b]] * in_l2))
    np.testing.assert_allclose([terms["contrast"], terms["distill"]], [np.mean(l1), np.mean(l2)])


def test_supcon_takes_same_label_positives_in_l1():
    _, batch, terms, outputs = later_pass("supcon,augneg")
    z, p, f = (unit(outputs[name]).reshape(16, -1) for name in ("embeddings", "p", "f"))
    labels, l1, l2 = np.tile(batch.labels, 2), [], []
    for i in range(16):
        others = np.arange(16) != i
        negatives = np.concatenate([z[others], f[others]])
        positives = z[others & (labels == labels[i])]
        l1.append(logsumexp(negatives @ z[i] / 0.1) - np.mean(positives @ z[i] / 0.1))
        l2.append(logsumexp(negatives @ p[i] / 0.2) - p[i] @ f[i] / 0.2)
    np.testing.assert_allclose([terms["contrast"], terms["distill"]], [np.mean(l1), np.mean(l2)])


def test_simsiam_is_pushed_from_the_teachers_other_view():
    _, _, terms, outputs = later_pass("simsiam,augneg")
    p, f = unit(outputs["p"]), unit(outputs["f"])
    cosines = [np.sum(p[0] * f[1], axis=1), np.sum(p[1] * f[0], axis=1)]
    np.testing.assert_allclose(terms["repel"], 0.5 * np.mean(cosines))


def test_the_appendix_form_for_barlow_twins():
    _, _, terms, outputs = later_pass("barlow,augneg", {"objective.augneg_form": "appendix"})
    z, p, f = (outputs[name] for name in ("embeddings", "p", "f"))

    def off_diagonal(x, y):
        x, y = ((v - v.mean(0)) / np.sqrt(v.var(0) + 1e-5) for v in (x, y))
        squares = (x.T @ y / len(x)) ** 2
        return 0.1 * 0.005 * (squares.sum() - squares.trace())

    both = [off_diagonal(z[a], f[1 - a]) + off_diagonal(p[a], z[1 - a]) for a in (0, 1)]
    np.testing.assert_allclose(terms["repel"], np.mean(both))


@pytest.mark.parametrize("carry_over", [False, True])
def test_what_outlives_a_task(carry_over):
    train_step = tiny.train_step("moco,augneg", {"strategy.carry_over": carry_over})
    first = train_step.begin_task(train_step.init(0), 0, 4, 0)
    assert first.strategy is None
    old, _ = tiny.on_devices(train_step.apply)(train_step.begin_task(first, 1, 4, 0), tiny.batch(0))
    new = train_step.begin_task(old, 2, 4, 0)

    def same(part):
        return np.array_equal(tiny.flat(part(old)), tiny.flat(part(new)))

    assert same(lambda state: (state.model.only("encoder", "projector"), state.objective))
    assert same(lambda state: state.model.params["distill_predictor"]) == carry_over
    assert same(lambda state: state.strategy["queue"]) == carry_over
    student = old.model.only("encoder", "projector")
    np.testing.assert_array_equal(tiny.flat(new.strategy["teacher"]), tiny.flat(student))
    assert tiny.flat(old.opt_state).any()
    assert not tiny.flat(new.opt_state).any()
