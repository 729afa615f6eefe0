"""The names under which things are stored. docs/reference.md says what each holds.

Users' runs carry these names, so changing one needs a migration. Code may be renamed freely.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

VERSION = 3

CONFIG, TASKS, RESULTS = "config.json", "tasks.json", "results.json"
PROVENANCE, METRICS, REPORT = "provenance.json", "metrics.jsonl", "report.html"
ENCODERS, HEADS, CHECKPOINTS, TENSORBOARD = "encoders", "heads", "checkpoints", "tensorboard"
HISTORY, MEMBERS, TURNED_DOWN, SET_ASIDE = "history.json", "members", "turned-down", "set-aside"
TRANSFORMS = "transforms"  # The state of the transform after each task, where no weight trains.
CENTRES = "centres"  # Of each judged task's images, in the first encoder's features.
SCORING = "scoring"  # Checkpoints of evaluations that train, while they are under way.
TASK_FOLDERS = (ENCODERS, HEADS, TRANSFORMS, CENTRES, TURNED_DOWN)  # Each has `weights_name`s.
OUTPUTS = (*TASK_FOLDERS, TENSORBOARD, METRICS, PROVENANCE, REPORT, HISTORY, MEMBERS)
RUN_CONTENTS = (CONFIG, TASKS, RESULTS, CHECKPOINTS, *OUTPUTS)
LOCK, LEASE = ".lock", ".lease"
LOGS = "logs"  # In a sweep's directory, beside its runs.
WHITENING = "whitening"  # The layer of a stored encoder that is its linear map.
CHECKSUM = "checksum"  # Among the tensors of a transform's state, which nothing else can restore.
TRIANGLE, ROOT = ".triangle", ".root"  # They end the names of that state's matrices.
TOKEN_SCALE = "token_scale"  # In an export for timm: a factor in the layers that write to tokens.

# In a checkpoint: Orbax's item, and JSON with its place in the run and its `files`' checksums.
STATE, POSITION = "state", "position/metadata"
POSITION_KEYS = ("task", "run_step", "ended")
HISTORY_KEYS = ("verdicts", "changes", "skipped", "rollbacks", "waiting", "passed_over", "declined")
PREPROCESSING_KEYS = ("resize", "crop", "mean", "std")  # In exports and files of features.
INTERPOLATION = "interpolation"  # Beside those, unless it is bicubic.
LICENSE_KEYS = ("license", "license_name", "license_link")  # As in a model's card.
# What the terminal and the reports call these stored outcomes of a verdict.
OUTCOME_WORDS = {"turned down": "rejected", "pulled back": "interpolated"}
READING_KEYS = ("bands", "pixel_range")  # Beside the preprocessing, where a run has them.
# The fields of an encoder's module that change its features. A fingerprint has them in this order.
UNSEEN_IN_WEIGHTS = ("heads", "mean_pooling", "epsilon", "small_stem_padding", "window")

# A checkpoint's array is named by its path in the state, as in `model.params.encoder.conv1.kernel`.
# Keys of dicts stand as they are. These stand for each class's fields, in the order of the fields.
CHECKPOINT_KEYS = {
    "TrainState": "model opt_state objective strategy seed task step steps steps_per_epoch",
    "Model": "params batch_stats",
    "Queue": "entries pointer",
    "Reservoir": "items seen",
    "Memory": "items ranks",
    "Batch": "canvases aspects labels views features contents counted",
}


def weights_name(task: int | None) -> str:
    """The file in one of `TASK_FOLDERS` from after a task, or from before any."""
    return "untrained.safetensors" if task is None else f"task-{task}.safetensors"


def written_name(out: str) -> str:
    """The file beside an `--out` with a line for each file written: SHA-256, command and name."""
    return f".{out[:200]}.cssl-jax"


def checksum(tensors: Mapping[str, Any]) -> int:
    return zlib.crc32(b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors)))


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
    asked: str  # A digest of the keys as they were before the model filled them in.
    license: NotRequired[str]  # These are as its model card states them.
    license_name: NotRequired[str]
    license_link: NotRequired[str]


class Comparison(TypedDict):
    """k-NN accuracies on one of the guard's sets."""

    name: str
    images: int
    start: float
    current: float
    candidate: float
    harmed: list[str]  # Against `current`, `start`, both or neither.
    too_small: bool


class Novelty(TypedDict):
    """How a task's images compare with those of the tasks before it."""

    nearer_to_own: float  # The percentage that is nearer to its own centre than to any other.
    is_unlike: bool


class Verdict(TypedDict):
    """In `history.json`, and copied to `results.json`."""

    task: int
    outcome: str
    fraction: float  # Of the update, that was kept.
    cause: str | None  # Why not all: `harm`, `diverged` or `collapsed`.
    words: str
    sets: list[Comparison]
    novelty: NotRequired[Novelty | None]


class Rollback(TypedDict):
    kept: int  # Stages.
    fingerprints: list[str]  # Of those that were set aside.
    time: str
    is_done: bool


class Evaluation(TypedDict):
    """An evaluation in `results.json`."""

    settings: dict[str, Any]  # The method, and the keys that bear on its scores.
    tasks: NotRequired[list[dict[str, Any]]]  # Only for transfer: the other data set.
    rows: list[list[int]]  # The tasks trained by each row. A joint run has one row.
    untrained: list[Any]
    accuracy: list[list[Any]]
    final: float | None
    also: dict[str, dict[str, list[Any]]]
    backward_transfer: NotRequired[float | None]
    stability: NotRequired[float | None]
    plasticity: NotRequired[dict[str, Any]]  # By the path of each baseline run.
