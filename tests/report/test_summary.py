"""The closing summary, of runs with made-up scores."""

import re

import numpy as np
from scored_runs import FORGETS, make

from cssl_jax.report.summary import summarise
from cssl_jax.runs.run import Run

COMPARING = {"evaluation.compare": True}


def summary(path, rows=FORGETS, also=None, **options):
    """Its lines, with single spaces."""
    also = {"top5": rows, **(also or {})}
    stored = {name: {"untrained": own[0], "trained": own[1:]} for name, own in also.items()}
    entry = {"also": stored, **options.pop("entry", {})}
    run = Run.open(make(path / "run", rows, entry=entry, **options))
    text = summarise(run, run.results(), ["linear"], [path / "results.json"])
    return [" ".join(line.split()) for line in text.splitlines()]


def numbers(lines):
    """Those that sum up a matrix, by name."""
    return dict(re.findall(r"^([A-Z][a-z ]+) (-?[\d.]+):", "\n".join(lines), re.MULTILINE))


def test_a_matrix_is_followed_by_the_numbers_that_sum_it_up(tmp_path):
    lines = summary(tmp_path, names=["a\x1b", "b", "c"], entry={"plasticity": {"tuned": 1.5}})
    assert {"0: a\\x1b 16 4", "task 0 task 1 task 2 mean"} <= set(lines)
    assert {"untrained 10.0 20.0 30.0 20.0", "after task 2 40.0 60.0 80.0 60.0"} <= set(lines)
    expected = {"Final accuracy": "60.0", "Backward transfer": "-20.0", "Stability": "25.0"}
    assert numbers(lines) == expected | {"Plasticity": "1.5"}
    assert "+40.0 points" in " ".join(lines) and "tuned (1.5)" in " ".join(lines)


def test_many_tasks_take_several_tables_without_what_was_not_scored(tmp_path):
    rows = [[None] * 10] * 10 + [[None, *range(1, 10)]]
    lines = summary(tmp_path, rows)
    first = lines.index(" ".join(f"task {i}" for i in range(1, 9)))
    assert lines[first + 1 : first + 4] == [
        "after task 9 1.0 2.0 3.0 4.0 5.0 6.0 7.0 8.0",
        "task 9 mean",
        "after task 9 9.0 5.0",
    ]


def test_a_run_that_compares_ends_with_each_gain_and_its_interval(tmp_path):
    earlier = [[None] * 3] * 3
    gains = {
        "gain": [*earlier, [30, 2, -5]],
        "gain_interval": [*earlier, [[26, 34], [-2, 6], [-9, -1]]],
    }
    lines = summary(tmp_path, also=gains, changes=COMPARING)
    assert [line for line in lines if line.startswith("linear probe")] == [
        "linear probe 10.0 40.0 +30.0 +26.0 to +34.0 better",
        "linear probe 58.0 60.0 +2.0 -2.0 to +6.0 no clear change",
        "linear probe 85.0 80.0 -5.0 -9.0 to -1.0 worse",
    ]
    assert "Accuracy on 4 test images of class2:" in lines and not numbers(lines)


def test_a_run_that_cannot_compare_gives_the_command_that_would(tmp_path):
    lines = summary(tmp_path, [[None]] * 2, changes=COMPARING)
    assert f"cssl-jax evaluate {tmp_path}/run --config.evaluation.transfer.path=held-out/" in lines


def test_a_run_that_logged_no_loss_speaks_of_none(tmp_path):
    features = {"untrained": {"spread": 0.5}, "trained": [{"spread": 0.75, "effective_rank": 3}]}
    lines = summary(tmp_path, [[5], [15]], features=features)
    assert {"spread effective rank", "untrained 0.500 -", "after task 0 0.750 3.0"} <= set(lines)
    assert not any("loss" in line for line in lines[:-1])


def test_fine_tunings_losses_are_those_of_each_tasks_end(tmp_path):
    trained = [[None, None], [1, None], [None, 2]]
    also = {"train_loss": trained, "loss": [[None, None], [3, 90], [90, 4]]}
    text = " ".join(summary(tmp_path, [[5, 5]] * 3, also))
    assert "Loss 1.5 on the training images and 3.5 on the scored ones" in text


def test_attention_is_averaged_over_the_tasks_of_the_last_encoder(tmp_path):
    blocks = np.array([[1.0, 3.0], [2.0, 8.0]])
    rows = [[blocks.tolist()] * 2] * 2 + [[blocks.tolist(), (3 * blocks).tolist()]]
    lines = summary(tmp_path, [[None] * 2] * 3, {"distance": rows, "entropy": rows})
    assert {"block 0 4.00 4.00 2.00", "block 1 10.00 10.00 6.00"} <= set(lines)
