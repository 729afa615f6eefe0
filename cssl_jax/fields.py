"""Types with a range, for the fields of dataclasses that are config keys.

A field declared as `temperature: Positive = 0.2` gets its config key, its flag and its range
check from that one line.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any


@dataclasses.dataclass(frozen=True)
class Range:
    holds: Callable[[Any], bool]
    words: str


Count = Annotated[int, Range(lambda v: 1 <= v < 2**31, "at least 1 and below 2^31")]
Plural = Annotated[int, Range(lambda v: 2 <= v < 2**31, "at least 2 and below 2^31")]
Natural = Annotated[int, Range(lambda v: 0 <= v < 2**31, "at least 0 and below 2^31")]
Positive = Annotated[float, Range(lambda v: v > 0, "above 0")]
NonNegative = Annotated[float, Range(lambda v: v >= 0, "at least 0")]
Probability = Annotated[float, Range(lambda v: 0 <= v <= 1, "between 0 and 1")]
Fraction = Annotated[float, Range(lambda v: 0 < v <= 1, "above 0 and at most 1")]
ProperFraction = Annotated[float, Range(lambda v: 0 < v < 1, "above 0 and below 1")]
BelowOne = Annotated[float, Range(lambda v: 0 <= v < 1, "at least 0 and below 1")]
SizeOrZero = Annotated[int, Range(lambda v: v == 0 or 4 <= v <= 1024, "between 4 and 1024, or 0")]
