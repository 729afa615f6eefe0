"""The names under which things are stored. docs/runs.md says what each holds.

Users' runs carry these names, so changing one needs a migration. Code may be renamed freely.
"""

from typing import Any, NotRequired, TypedDict

VERSION = 1

CONFIG, TASKS, RESULTS = "config.json", "tasks.json", "results.json"
PROVENANCE, METRICS, REPORT = "provenance.json", "metrics.jsonl", "report.html"
ENCODERS, HEADS, CHECKPOINTS, TENSORBOARD = "encoders", "heads", "checkpoints", "tensorboard"
OUTPUTS = (ENCODERS, HEADS, TENSORBOARD, METRICS, PROVENANCE, REPORT)
RUN_CONTENTS = (CONFIG, TASKS, RESULTS, CHECKPOINTS, *OUTPUTS)
LOCK, LEASE = ".lock", ".lease"
WHITENING = "whitening"  # The map's part in a model, and its layer in a stored encoder.

# In a checkpoint: Orbax's item, and JSON with its place in the run and its `files`' checksums.
STATE, POSITION = "state", "position/metadata"
POSITION_KEYS = ("task", "run_step", "ended")
PREPROCESSING_KEYS = ("resize", "crop", "mean", "std")  # In exports and files of features.

# A checkpoint's array is named by its path in the state, as in `model.params.encoder.conv1.kernel`.
# Keys of dicts stand as they are. These stand for each class's fields, in the order of the fields.
CHECKPOINT_KEYS = {
    "TrainState": "model opt_state objective strategy seed task step steps steps_per_epoch",
    "Model": "params batch_stats",
    "Queue": "entries pointer",
    "Reservoir": "items seen",
    "Batch": "canvases aspects labels views features contents counted",
}


def weights_name(task: int | None) -> str:
    """The file in `encoders/` or `heads/` from after a task, or from before any."""
    return "untrained.safetensors" if task is None else f"task-{task}.safetensors"


class TaskRecord(TypedDict):
    """A task in `tasks.json`."""

    name: str
    classes: list[int]
    train_images: int
    test_images: int
    held_out: bool
    fingerprint: str


class StartRecord(TypedDict):
    """The weights that a run started from, in `provenance.json`."""

    name: str
    revision: str | None  # On Hugging Face.
    sha256: str
    network: str  # Its place in a file that wraps it.


class Evaluation(TypedDict):
    """An evaluation in `results.json`."""

    settings: dict[str, Any]
    tasks: NotRequired[list[dict[str, Any]]]
    rows: list[list[int]]
    untrained: list[Any]
    accuracy: list[list[Any]]
    final: float | None
    also: dict[str, dict[str, list[Any]]]
    backward_transfer: NotRequired[float | None]
    stability: NotRequired[float | None]
    plasticity: NotRequired[dict[str, Any]]
