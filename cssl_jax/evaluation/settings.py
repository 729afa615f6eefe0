"""The config's `evaluation` section."""

import dataclasses
from typing import Annotated, Final, Literal

from cssl_jax.errors import UserError
from cssl_jax.evaluation.finetune import FineTuning
from cssl_jax.evaluation.paper_probe import PaperProbe
from cssl_jax.features.store import CENTRE, CROP, View
from cssl_jax.fields import CONSTANT, Count, Fraction, Natural, ProperFraction, Range, SizeOrZero

TaskOrNone = Annotated[int, Range(lambda v: v >= -1, "a task's number, or -1 for none")]
Method = Literal["linear", "knn", "five_shot", "finetune", "head", "attention"]
PROBES: Final = ("linear", "knn", "five_shot")


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Another data set to score on, in place of the run's tasks."""

    name: str = ""  # A public data set to score on.
    path: str = ""  # Other labelled images to score on.
    domain: str = ""  # One of their domains.

    def __bool__(self) -> bool:
        return bool(self.name or self.path)

    def __post_init__(self) -> None:
        if self.domain and not self:
            raise UserError("Name the data to transfer to: set evaluation.transfer.name or .path.")


@dataclasses.dataclass(frozen=True)
class EvaluationSettings:
    methods: tuple[Method, ...] = ("linear", "knn")  # The scores to compute.
    encoders: Literal["all", "first_and_last", "last"] = "all"  # Which stored encoders are scored.
    tasks: tuple[Natural, ...] = ()  # The tasks to score. Empty means all.
    recent_tasks: Natural = 0  # Scores only this many latest tasks. 0 means all.
    split: Literal["test", "validation"] = "test"  # The images to score. Tune on `validation`.
    validation_fraction: ProperFraction = 0.2  # The fraction held out for validation.
    scope: Literal["shared", "per_task"] = "shared"  # One classifier overall, or one per task.
    label_fraction: Fraction = 1.0  # The fraction of labels that probes get.
    image_size: SizeOrZero = 0  # 0 means the run's own.
    adapters_from: TaskOrNone = -1  # The task whose GLAD adapters are attached.
    protocol: Literal["fast", "paper"] = "fast"  # The linear probe's protocol.
    paper: PaperProbe = dataclasses.field(default_factory=PaperProbe)
    finetune: FineTuning = dataclasses.field(default_factory=FineTuning)
    knn_neighbors: Count = 20  # The k of k-NN.
    knn_temperature: Annotated[float, CONSTANT] = 0.07
    transfer: Transfer = dataclasses.field(default_factory=Transfer)
    batch_size: Count = 256  # Images encoded at a time.
    report: bool = True  # Whether a run writes `report.html`.
    pixels: Literal["canvas", "embed"] = "canvas"  # Scores the cached images, or those of `embed`.
    compare: bool = False  # Whether gains over the baseline are reported.

    @property
    def validation(self) -> float:
        return self.validation_fraction if self.split == "validation" else 0

    @property
    def view(self) -> View:
        return CROP if self.pixels == "embed" else CENTRE

    @property
    def knn(self) -> tuple[int, float]:
        return self.knn_neighbors, self.knn_temperature

    def bearing_on(self, method: str) -> tuple[str, ...]:
        """The keys, or starts of keys, that can change a method's scores, apart from transfer."""
        probe = ("tasks", "scope", "label_fraction", "adapters_from")
        paper = ["paper."] if self.protocol == "paper" else []
        own = {
            "linear": (*probe, "protocol", *paper),
            "knn": (*probe, "knn_"),
            "five_shot": probe,
            "finetune": ("tasks", "label_fraction", "finetune."),
            "attention": ("tasks", "adapters_from"),
            "head": (),
        }
        held = ["validation_fraction"] if self.split == "validation" else []
        pixels = ["pixels"] if self.pixels == "embed" and method != "attention" else []
        return "split", *held, "image_size", *pixels, *own[method]
