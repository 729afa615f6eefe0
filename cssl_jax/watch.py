"""Watches the steps' numbers for divergence and collapse, and reads many steps' at a time."""

import logging
import math

import jax
from jax import Array

from cssl_jax.errors import ANEW, UserError

log = logging.getLogger(__name__)

COLLAPSED = 0.01  # A spread below this is a collapse.
_MOST_UNREAD = 100


def warn_of_collapse(when: str, spread: float) -> None:
    log.warning(
        "The features have collapsed: %s their spread is %.2g, so all images look alike to the "
        "model. If it stays so, check the images, or lower optimizer.learning_rate.",
        *(when, spread),
    )


class Watch:
    def __init__(self, task: int, rate_key: str) -> None:
        self._task, self._rate_key, self._has_warned = task, rate_key, False
        self._unread: dict[int, dict[str, Array]] = {}

    @property
    def is_full(self) -> bool:
        return len(self._unread) >= _MOST_UNREAD

    def add(self, step: int, numbers: dict[str, Array]) -> None:
        self._unread[step] = numbers

    def check(self) -> dict[str, float]:
        """Waits for the steps so far, checks each, and returns the last one's numbers."""
        steps, self._unread = jax.device_get(self._unread), {}
        for step, numbers in steps.items():
            values = {name: float(value) for name, value in numbers.items()}
            when = f"at step {step} of task {self._task}"
            broken = [name for name, value in values.items() if not math.isfinite(value)]
            if broken:
                # A term is the cause of a broken sum, and usually of a broken gradient.
                name = next((each for each in broken if each.startswith("loss/")), broken[0])
                raise UserError(
                    f"Training diverged: {name} is {values[name]} {when}. Nothing from then on is "
                    f"saved.\nTry again with a lower {self._rate_key}.learning_rate, or a lower "
                    f"weight of that term.\n{ANEW}"
                )
        if values.get("spread", 1) < COLLAPSED and not self._has_warned:
            warn_of_collapse(when, values["spread"])
            self._has_warned = True
        return values
