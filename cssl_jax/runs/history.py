"""`history.json`: what was decided about a run's tasks. Unlike the scores it cannot be rebuilt."""

import dataclasses
from typing import Any, Self

from cssl_jax.config import keys
from cssl_jax.config.plan import Plan
from cssl_jax.system import formats
from cssl_jax.system.formats import Rollback, Verdict
from cssl_jax.system.shared_folder import SharedFolder


@dataclasses.dataclass
class History:
    """Stages are counted from 0. A stage is a task, unless a run trains all at once."""

    files: SharedFolder
    verdicts: dict[int, Verdict] = dataclasses.field(default_factory=dict)
    changes: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # Keys, from then.
    skipped: list[int] = dataclasses.field(default_factory=list)
    rollbacks: list[Rollback] = dataclasses.field(default_factory=list)
    # Of a stream: why some folders are no tasks, and the images that the user has declined.
    waiting: dict[str, str] = dataclasses.field(default_factory=dict)
    passed_over: dict[str, str] = dataclasses.field(default_factory=dict)
    declined: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, files: SharedFolder) -> Self:
        stored = files.read_json(formats.HISTORY) if files.has(formats.HISTORY) else {}
        for key in "verdicts", "changes":
            stored[key] = {int(stage): value for stage, value in stored.get(key, {}).items()}
        return cls(files, **{key: stored[key] for key in formats.HISTORY_KEYS if key in stored})

    def write(self) -> None:
        content = {key: getattr(self, key) for key in formats.HISTORY_KEYS}
        if any(content.values()) or self.files.has(formats.HISTORY):
            self.files.write_json(formats.HISTORY, content)

    def record(self, stage: int, verdict: Verdict) -> None:
        self.verdicts[stage] = verdict
        self.write()

    def forget_from(self, stage: int) -> None:
        self.verdicts = {i: verdict for i, verdict in self.verdicts.items() if i < stage}
        self.write()

    def fraction(self, stage: int) -> float:
        """How much of a stage's training was kept."""
        return self.verdicts[stage]["fraction"] if stage in self.verdicts else 1.0

    def last_kept(self, stages: int) -> int:
        """The last of the first `stages` that changed the encoder, or -1."""
        return max((stage for stage in range(stages) if self.fraction(stage)), default=-1)

    @property
    def unfinished_rollback(self) -> Rollback | None:
        return next((each for each in self.rollbacks if not each["is_done"]), None)

    def plans(self, first: Plan, stages: int) -> list[Plan]:
        """Each stage's. Between changes they are one object, and so share their compiled step."""
        plans = [first]
        for stage in range(stages):
            own = {k: v for k, v in self.changes.get(stage, {}).items() if not keys.is_free(k)}
            plans.append(keys.changed(plans[-1], own))
        return plans[1:]

    def latest(self, first: Plan) -> Plan:
        """With every change."""
        return self.plans(first, max(self.changes, default=0) + 1)[-1]
