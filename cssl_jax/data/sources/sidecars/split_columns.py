"""A table's column that gives the split, though it is not headed `split`."""

import re
from collections.abc import Mapping, Sequence

from cssl_jax.data.sources.naming import names

TRUTH = dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True)
TRUTH |= dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False)
_HEADINGS = ("set", "subset", "dataset", "partition", "usage")
_FLAG = re.compile(r"(?:is|for|official)(train|test|val)(?:id|idation|ing)?(?:set|image|img)?")
CELEBA = {"0": "train", "1": "val", "2": "test"}


def find(
    columns: Mapping[str, Sequence[str]], notes: list[str]
) -> tuple[str, Sequence[str]] | None:
    """Of columns by their plain headings, the heading of that one, and each row's split."""
    for heading, values in columns.items():
        if splits := _as_splits(heading, [value.lower() for value in values]):
            notes.append(f"The column {heading} is read as the split. If it is none, remove it.")
            return heading, splits
    return None


def _as_splits(heading: str, values: list[str]) -> Sequence[str]:
    distinct = {*values} - {""}
    if (flag := _FLAG.fullmatch(heading)) and distinct and distinct <= TRUTH.keys():
        sides = {True: flag[1], False: "test" if flag[1] == "train" else "train"}
        splits = [sides[TRUTH[value]] if value else "" for value in values]
        # Where most rows are `is_valid`, it speaks of their quality.
        return splits if 2 * splits.count("val") <= len(splits) else ()
    if heading == "partition" and distinct == CELEBA.keys():
        return [CELEBA.get(value, "") for value in values]
    if len(distinct) > len(names.TEST_NAMES):
        return ()
    found = {names.split(value) for value in distinct}
    if not found or any(rest or not split for split, rest in found):
        return ()
    has_both_sides = len({split == "train" for split, _ in found}) == 2
    return values if has_both_sides or heading in _HEADINGS else ()
