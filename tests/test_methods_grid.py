"""Every pair of objective and strategy, and every shipped config at its real size."""

import itertools

import jax
import numpy as np
import pytest
import tiny

import cssl_jax
from cssl_jax.config import files, names, plan
from cssl_jax.errors import UserError

REFUSED = {"supcon,lump": "a mixture of two images has no label"}
PAIRS = [",".join(pair) for pair in itertools.product(names.OBJECTIVES, names.STRATEGIES)]
PERMITTED = [pair for pair in PAIRS if pair not in REFUSED]
# Each objective and each strategy at least once. The command's own tests run moco,augneg.
COVERING = [
    *("moco,ewc", "simclr,pfr", "supcon,der", "byol,lump", "simsiam,si"),
    *("barlow,augneg", "vicreg,cassle", "byol,less_forget", "simclr,finetune"),
]


def trace_two_tasks(learner, batch_size, tasks=(0, 1)):
    """Checks that a step keeps the state's structure, as a loop over one compiled step needs."""
    batch = learner.views.batch_like(batch_size)
    step = jax.vmap(
        lambda state, batch: learner.learn(state, learner.augment(state, batch)),
        in_axes=(None, 0),
        axis_name="devices",
    )
    for task in tasks:
        state = learner.state_like(task, ended=False)
        after, numbers = jax.eval_shape(step, state, jax.tree.map(lambda x: x[None], batch))
        before = jax.tree.map(lambda x: (x.shape, x.dtype), state)
        assert jax.tree.map(lambda x: (x.shape[1:], x.dtype), after) == before
        assert numbers["loss"].shape == (1,)


@pytest.mark.parametrize("methods", [pair for pair in PERMITTED if "joint" not in pair])
def test_every_permitted_pair_traces(methods):
    trace_two_tasks(tiny.learner(methods), 8, tasks=[1])


@pytest.mark.parametrize(("methods", "reason"), REFUSED.items())
def test_every_other_pair_is_refused(methods, reason):
    with pytest.raises(UserError, match=reason):
        tiny.config(methods)


@pytest.mark.slow
@pytest.mark.parametrize("methods", PERMITTED)
def test_every_permitted_pair_trains_through_two_tasks(methods):
    learner = tiny.learner(methods)
    state = learner.init(0)
    for task in range(2):
        state = learner.begin_task(state, task, 2, 1)
        before = tiny.flat(state.model.params["encoder"])
        for step in range(2):
            state, numbers = learner.step(state, tiny.plain_batch(2 * task + step))
        state = learner.end_task(state, lambda: [tiny.plain_batch(9)])
        assert np.isfinite(tiny.flat((state, numbers))).all()
        assert (tiny.flat(state.model.params["encoder"]) != before).mean() > 0.9
        # A checkpoint of this state must find its place when a run resumes.
        assert jax.tree.structure(state) == jax.tree.structure(learner.state_like(task, True))


@pytest.mark.slow
@pytest.mark.parametrize("methods", COVERING)
def test_a_covering_subset_runs_from_the_command(methods, command, tmp_path):
    data = tiny.write_folders(tmp_path / "data")
    command(*tiny.flags(data, tmp_path / "run", methods))
    assert np.shape(tiny.results(tmp_path / "run")["evaluations"]["linear"]["accuracy"]) == (2, 2)


@pytest.mark.parametrize("name", files.shipped())
def test_every_shipped_config_traces_at_its_real_size(name):
    resolved = plan.resolve(cssl_jax.load_config(name))
    trace_two_tasks(resolved.learner, resolved.train.batch_size, tasks=[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar100", "imagenet100", "domainnet"])
@pytest.mark.parametrize("objective", names.OBJECTIVES)
def test_every_recipe_traces_at_its_real_size(name, objective):
    resolved = plan.resolve(cssl_jax.load_config(f"{name}:{objective},augneg"))
    trace_two_tasks(resolved.learner, resolved.train.batch_size)
