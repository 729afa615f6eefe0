import numpy as np
import pytest
from stored_runs import noise

from cssl_jax.data import readers
from cssl_jax.data.dataset import from_arrays
from cssl_jax.data.layouts import public
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.settings import DataSettings


def numbered(classes, train=10, test=2):
    labels = np.repeat(np.arange(classes), train + test)
    is_test = np.tile(np.arange(train + test) >= train, classes)
    images = np.zeros((len(labels), 4, 4, 3), np.uint8)
    images[..., 0] = np.arange(len(labels))[:, None, None] % 256
    return from_arrays([f"c{i}" for i in range(classes)], images, labels, is_test, "numbers")


def classes_of(scenario, dataset, seed=0):
    tasks = scenario.tasks(dataset, seed)
    for task in tasks:
        assert not dataset.is_test[task.train].any()
        assert dataset.is_test[task.test].all()
        assert set(dataset.labels[task.train]) == set(dataset.labels[task.test])
    return [set(dataset.labels[task.train]) for task in tasks]


def test_classes_that_do_not_divide_evenly():
    assert classes_of(Scenario(num_tasks=3), numbered(8)) == [{0, 1, 2}, {3, 4, 5}, {6, 7}]


def test_the_papers_class_order():
    found = classes_of(Scenario(num_tasks=20, class_order="paper"), numbered(100))
    assert (found[0], found[-1]) == ({11, 22, 39, 23, 42}, {10, 9, 56, 24, 41})
    assert set.union(*found) == set(range(100))


def test_a_seeded_class_order():
    scenario, data = Scenario(class_order="seeded"), numbered(20)
    assert classes_of(scenario, data, 1) == classes_of(scenario, data, 1)
    assert classes_of(scenario, data, 1) != classes_of(scenario, data, 2)
    assert set.union(*classes_of(scenario, data, 1)) == set(range(20))


def test_the_users_own_choice_of_classes():
    scenario = Scenario(num_tasks=2, classes=("c5", "c0", "c3"))
    assert classes_of(scenario, numbered(8)) == [{5, 0}, {3}]


def test_data_incremental_tasks_share_out_the_images_and_all_score_the_whole_test_set():
    data = numbered(5)
    tasks = Scenario("data", num_tasks=3).tasks(data, 0)
    assert [len(task.train) for task in tasks] == [17, 17, 16]
    assert (
        sorted(np.concatenate([t.train for t in tasks])) == np.flatnonzero(~data.is_test).tolist()
    )
    for task in tasks:
        assert task.test.tolist() == np.flatnonzero(data.is_test).tolist()
        assert len(set(data.labels[task.train])) > 3


def test_a_fraction_is_taken_of_each_class_and_probes_keep_all():
    data = numbered(4)
    first, last = Scenario(num_tasks=2, fraction=0.3, held_out=1).tasks(data, 0)
    assert data.labels[first.train].tolist() == [0, 0, 0, 1, 1, 1]
    assert len(first.labelled) == 20
    assert (first.held_out, last.held_out) == (False, True)


def test_validation_touches_no_test_image_and_is_not_trained_on():
    data = numbered(4)
    for task in Scenario(num_tasks=2).tasks(data, 0, validation=0.2):
        assert (len(task.train), len(task.test)) == (16, 4)
        assert not data.is_test[task.test].any()
        assert not set(task.test) & set(task.labelled)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_batch_depends_only_on_the_seeds_and_the_step(workers):
    def batches(images, seeds, steps):
        with Loader(
            numbered(4), DataSettings(image_size=4, canvas_scale=1, workers=workers)
        ) as loader:
            return [
                b.canvases[:, 0, 0, 0].tolist() for b in loader.shuffled(images, 4, seeds, steps)
            ]

    images = np.arange(10, 24)
    whole = batches(images, (0, 1), range(6))
    assert batches(images, (0, 1), range(4, 6)) == whole[4:]
    assert batches(images, (0, 2), range(6)) != whole
    assert whole[:3] != whole[3:]
    for epoch in whole[:3], whole[3:]:
        assert len(set(np.ravel(epoch)) & set(images)) == 12
    assert set(batches(images[:3], (0, 1), range(1))[0]) == {10, 11, 12}


def test_the_bundled_digits():
    data = public.digits()
    assert np.bincount(data.labels[~data.is_test]).tolist() == [400] * 10
    assert np.bincount(data.labels[data.is_test]).tolist() == [100] * 10
    assert len({data.identify(i) for i in range(5000)}) == 5000


@pytest.mark.parametrize("folders", [[""], ["may", "june"]])
def test_a_stream_is_suggested_only_for_subfolders(folders, tmp_path):
    for i, name in enumerate(folders * 6):
        (tmp_path / name).mkdir(exist_ok=True)
        noise(8, 8, i).save(tmp_path / name / f"{i}.png")
    dataset = readers.read(DataSettings(name="folder", path=str(tmp_path)))
    assert ("adapt_stream" in Scenario(num_tasks=1).describe(dataset)) == (len(folders) > 1)
