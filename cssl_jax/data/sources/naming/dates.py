"""The month or the date that a name gives."""

import datetime
import re
import unicodedata
from collections.abc import Sequence

_LANGUAGES = (
    "january february march april may june july august september october november december",
    "januar februar marz april mai juni juli august september oktober november dezember",
    "janvier fevrier mars avril mai juin juillet aout septembre octobre novembre decembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "janeiro fevereiro marco abril maio junho julho agosto setembro outubro novembro dezembro",
    "januari februari maart april mei juni juli augustus september oktober november december",
)
_MONTHS = {
    name[:length]: number
    for language in _LANGUAGES
    for number, name in enumerate(language.split(), start=1)
    for length in (3, 4, None)
    if name[:length] != "jui"
} | {"mrz": 3, "mrt": 3}
_ALSO_WORDS = ("set", "out", "ago", "gen", "mag", "marc")  # Months only as in `set 2025`.
_ONLY_A_DATE = re.compile(r"[a-z]+[-./ ]20\d\d|\d\d?[-./ ][a-z]+[-./ ]\d{2,4}")
_CLOCK = re.compile(r"[ t_]*(\d{1,2}):(\d\d)(?::(\d\d))?(?:\.\d+)?\s*([ap]m)?")
_NUMBERS = re.compile(r"(?<![\d.])(\d{1,4})([-./_ ])(\d{1,4})(?:\2(\d{1,4}))?(?!\d)")
_COMPACT = re.compile(r"(?<!\d)\d{8}(?!\d)")
_QUARTER = re.compile(r"(?<![a-z])q([1-4])[-_ ]*(\d{4}|\d\d)(?!\d)")
_WEEK = re.compile(r"(?<![a-z])(?:w|wk|week|[ck]w)[-_ ]*([0-4]?\d|5[0-3])[-_/, ]+(20\d\d)(?!\d)")

ORDERS = {"day_first": "dmy", "month_first": "mdy", "year_first": "ymd"}
Time = tuple[int, ...]  # The year, or 0 for none; the month; the day; any more.
_Fields = tuple[dict[str, str], str]  # The text of `y`, `m` and `d`, and what is left.


def time(name: str, order: str) -> Time:
    """Empty if it is no date, with its numbers in that order."""
    text, clock = _plain(name), [0, 0, 0]
    if found := _CLOCK.search(text):
        hour = int(found[1]) % 12 + 12 * (found[4] == "pm") if found[4] else int(found[1])
        text, clock = text.replace(found[0], " "), [hour, int(found[2]), int(found[3] or 0)]
    fields, rest = _with_a_word(text, order) or _in_numbers(text, order) or ({}, "")
    if "m" not in fields:
        return ()
    year = int(fields.get("y", 0))
    if len(fields.get("y", "")) == 2:
        year += 2000 if year < 70 else 1900
    try:
        date = datetime.date(year or 2000, int(fields["m"]), int(fields.get("d", 1)))
    except ValueError:
        return ()
    more = map(int, re.findall(r"\d{1,9}", rest))
    return (year, date.month, date.day, *clock, *more) if 1900 <= date.year < 2100 else ()


def is_date(name: str) -> bool:
    return any(time(name, order) for order in ORDERS.values())


def are_only_dates(names: Sequence[str]) -> bool:
    """Unlike `Jan_Ullrich` and `April_Smith`, or the ages `01-05` and `06-10`."""
    if any(re.fullmatch(r"\d\d.\d\d", name) for name in names):
        return False
    return all(map(is_date, names)) and len({*map(other_words, names)}) == 1


def other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall("[a-z]+", _plain(name)) if word not in _MONTHS)


def _plain(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.casefold())
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|[\u0300-\u036f]", "", letters)
    return re.sub(r"(?<=\d\.) (?=\d)|\.$", "", text)  # As in `28. 12. 2025` and `28.12.`.


def _with_a_word(text: str, order: str) -> _Fields | None:
    """A month's name, a quarter or a week."""
    words = [word for word in re.findall("[a-z]+", text) if word in _MONTHS]
    if not _ONLY_A_DATE.fullmatch(text):
        words = [word for word in words if word not in _ALSO_WORDS]
    if words:
        fields, numbers = {"m": str(_MONTHS[words[0]])}, re.findall(r"\d+", text)
        years, short = [n for n in numbers if len(n) == 4], [n for n in numbers if len(n) < 3]
        if years:
            return fields | _keyed("yd", [years[0], *short]), " ".join(short[1:])
        # `Mar-25` is a day to some spreadsheets, and a year to others.
        is_year = order == "ymd" and short and len(short[0]) == 2
        return fields | _keyed("yd" if is_year else "dy", short), ""
    if found := _QUARTER.search(text):
        return {"y": found[2], "m": str(3 * int(found[1]))}, ""
    if found := _WEEK.search(text):
        return {"y": found[2], "m": "1"}, found[1]  # Enough to order weeks among themselves.
    return None


def _in_numbers(text: str, order: str) -> _Fields | None:
    if found := _NUMBERS.search(text):
        numbers = [number for number in found.group(1, 3, 4) if number]
        return _keyed(_keys(found, numbers, order), numbers), text.replace(found[0], " ")
    if found := _COMPACT.search(text):
        digits, (a, b) = found[0], (4, 6) if order == "ymd" else (2, 4)
        return _keyed(order, [digits[:a], digits[a:b], digits[b:]]), text.replace(digits, " ")
    return None


def _keys(found: re.Match[str], numbers: Sequence[str], order: str) -> str:
    """What each of two or three numbers is. Empty if they are no date in that order."""
    lengths = [*map(len, numbers)]
    if lengths[0] == 4:
        return "ymd"
    if len(numbers) == 3:
        return order if lengths[order.index("y")] in (2, 4) else ""
    if lengths[1] == 4:
        return "my"
    # `1-2` may be a batch and its part. `01-02` and `1/2` are days.
    if found[0] != found.string or (lengths != [2, 2] and found[2] != "/"):
        return ""
    return "" if order == "ymd" and lengths[0] != 2 else order[:2]


def _keyed(keys: str, values: Sequence[str]) -> dict[str, str]:
    return dict(zip(keys, values, strict=False))
