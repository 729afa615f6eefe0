"""Whether one encoder is worse than another on the same images: what the guard decides by."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from cssl_jax.evaluation.metrics import interval, unit_sums
from cssl_jax.features import neighbours
from cssl_jax.fields import NonNegative
from cssl_jax.system import paths
from cssl_jax.system.formats import Comparison

VISIBLE_FALL = 3  # Points. A set should be large enough to show such a fall.
_VOTERS, _TEMPERATURE = 20, 0.07
_TAIL, _Z = 0.1, 1.2816  # One-sided, 90%.
FEWEST_IMAGES = 67  # Chance explains one lost image. In fewer, two are more than the visible fall.


@dataclasses.dataclass(frozen=True)
class GuardSettings:
    mode: Literal["auto", "on", "off"] = "auto"  # `auto` is on if there is a `path`.
    path: tuple[str, ...] = ()  # Folders of labelled images to protect.
    tolerance: NonNegative = 1.0  # The accuracy points that a set may lose.
    images: Annotated[int, Field(ge=400, le=20_000)] = 2000  # The most images used per set.

    def __post_init__(self) -> None:
        # A run goes on from any working directory.
        object.__setattr__(self, "path", tuple(str(paths.absolute(each)) for each in self.path))


class Hits(NamedTuple):
    """Whether each of three encoders gets each image of a set right."""

    name: str
    start: np.ndarray
    current: np.ndarray
    candidate: np.ndarray
    units: np.ndarray  # From `Dataset.units`.


def compare(given: Sequence[Hits], tasks: Sequence[Hits], tolerance: float) -> list[Comparison]:
    """No set may be harmed against the first encoder or the current one.

    Several tasks may trade gains, so only all together are held to the current encoder.
    """
    both = ["current", "start"]
    if len(tasks) < 2:
        return [_compare(each, both, tolerance) for each in [*given, *tasks]]
    joined = map(np.concatenate, zip(*(each[1:] for each in tasks), strict=True))
    together = Hits(f"those {len(tasks)} tasks together", *joined)
    return [
        *(_compare(each, both, tolerance) for each in given),
        *(_compare(each, ["start"], tolerance) for each in tasks),
        _compare(together, both, tolerance),
    ]


def _compare(found: Hits, against: list[str], tolerance: float) -> Comparison:
    """Harm is a fall of more than `tolerance` points, and than chance by McNemar's test.

    Its exact form would err towards keeping a harmful change. It decides what a set rules out.
    """
    count, harmed, is_too_small = len(found.units), [], False
    for key in against if count >= FEWEST_IMAGES else ():
        changes = found.candidate.astype(int) - getattr(found, key)
        by_chance = _Z * np.linalg.norm(unit_sums(changes, found.units))
        if -changes.sum() > max(by_chance, tolerance * count / 100):
            harmed.append(key)
        elif key == against[0]:
            is_too_small = interval(changes, found.units, _TAIL)[0] < -max(VISIBLE_FALL, tolerance)
    # The current encoder may be below the first already. To refuse a better one is no help.
    if "start" in harmed and found.candidate.sum() >= found.current.sum():
        harmed.remove("start")
    start, current, candidate = (round(100 * float(each.mean()), 2) for each in found[1:4])
    return Comparison(
        name=found.name,
        images=count,
        start=start,
        current=current,
        candidate=candidate,
        harmed=harmed,
        too_small=is_too_small or count < FEWEST_IMAGES,
    )


def hits(rows: np.ndarray, labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Whether k-NN gives each image its own label, by a vote of the other units."""
    classes, labels = np.unique(labels, return_inverse=True)
    cosines, index = neighbours.nearest_others(rows, _VOTERS, units)
    votes = neighbours.vote(cosines, labels[index], len(classes), _TEMPERATURE)
    return votes.argmax(axis=1) == labels
