"""The order of tasks whose names are months or dates."""

import datetime
import itertools
import re
import unicodedata
from collections.abc import Iterable

from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.sources.listing import natural
from cssl_jax.errors import UserError, some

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
    if name[:length] not in ("jui", "set", "out", "ago", "gen", "mag", "marc")
} | {"mrz": 3, "mrt": 3}
_ORDERS = {"day_first": "dmy", "month_first": "mdy", "year_first": "ymd"}
_CLOCK = re.compile(r"[ t_]*(\d{1,2}):(\d\d)(?::(\d\d))?(?:\.\d+)?\s*([ap]m)?")
_NUMBERS = re.compile(r"(?<![\d.])(\d{1,4})([-./_ ])(\d{1,4})(?:\2(\d{1,4}))?(?!\d)")
_COMPACT = re.compile(r"(?<!\d)\d{8}(?!\d)")
_QUARTER = re.compile(r"(?<![a-z])q([1-4])[-_ ]*(\d{4}|\d\d)(?!\d)")
Time = tuple[int, ...]  # The year, or 0 for none; the month; the day; any more.


def in_order(names: Iterable[str], settings: DataSettings, notes: list[str]) -> list[str]:
    """In time's order, where all ways to read the dates agree on it. Otherwise in natural order."""
    plain = sorted(set(names), key=natural)
    if settings.is_first_release or settings.dates == "none":
        return plain
    ways = _ORDERS if settings.dates == "auto" else [settings.dates]
    readings = {way: {name: _time(name, _ORDERS[way]) for name in plain} for way in ways}
    dated = [name for name in plain if is_date(name)]
    whole = {way: times for way, times in readings.items() if all(map(times.get, dated))}
    if len(dated) < 2:
        return plain
    orders = {way: sorted(dated, key=lambda name: times[name]) for way, times in whole.items()}
    if orders and all(order == dated for order in orders.values()):
        _check(dated, next(iter(whole.values())))
        return plain
    if len({*map(tuple, orders.values())}) != 1:
        flags = " or ".join(f"--config.data.dates={way}" for way in orders or _ORDERS)
        raise UserError(
            f"The order of the tasks {some(dated, 3)} depends on which number is the day, the "
            f"month or the year.\nPass {flags}, or name them all like 2026-01-31. With "
            "--config.data.dates=none they go by name."
        )
    if others := [name for name in plain if name not in dated]:
        raise UserError(
            f"The tasks {some(dated, 3)} are dates, and {some(others, 3)} is none, so their order "
            "is unknown. Give it a date too, or pass --config.data.dates=none to go by name."
        )
    way, order = next(iter(orders.items()))
    _check(order, whole[way])
    notes.append(
        f"The tasks are in time's order: {some(order, 4)}. With --config.data.dates=none they go "
        "by name."
    )
    return order


def is_date(name: str) -> bool:
    return any(_time(name, order) for order in _ORDERS.values())


def _check(order: list[str], times: dict[str, Time]) -> None:
    for first, second in itertools.pairwise(order):
        if times[first] == times[second] and _rest(first) == _rest(second):
            raise UserError(f"The tasks {some([first, second])} are one date. Spell them alike.")
    months = sorted({times[name][1] for name in order if not times[name][0]})
    gaps = [later - earlier for earlier, later in itertools.pairwise(months)]
    is_mixed = months and any(times[name][0] for name in order)
    if is_mixed or (gaps and max(gaps) > months[0] + 12 - months[-1]):
        raise UserError(
            f"The tasks {some(order, 4)} may span a new year, and not all name their year. Add it, "
            "as in 2026-01, or pass --config.data.dates=none to go by name."
        )


def _rest(name: str) -> list[str]:
    return [word for word in re.findall("[a-z]+", _plain(name)) if word not in _MONTHS]


def _plain(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.casefold())
    return re.sub(r"(?<=\d)(st|nd|rd|th)\b|[\u0300-\u036f]", "", letters)


def _time(name: str, order: str) -> Time:
    """Empty if it is no date, with its numbers in that order."""
    text, clock = _plain(name), [0, 0, 0]
    if found := _CLOCK.search(text):
        hour = int(found[1]) % 12 + 12 * (found[4] == "pm") if found[4] else int(found[1])
        text, clock = text.replace(found[0], " "), [hour, int(found[2]), int(found[3] or 0)]
    fields, rest = _fields(text, order)
    if "m" not in fields:
        return ()
    year = int(fields.get("y", 0))
    year += 0 if len(fields.get("y", "")) != 2 else 2000 if year < 70 else 1900
    try:
        date = datetime.date(year or 2000, int(fields["m"]), int(fields.get("d", 1)))
    except ValueError:
        return ()
    more = map(int, re.findall(r"\d{1,9}", rest))
    return (year, date.month, date.day, *clock, *more) if 1900 <= date.year < 2100 else ()


def _fields(text: str, order: str) -> tuple[dict[str, str], str]:
    """The text of `y`, `m` and `d`, and what is left."""
    if months := [_MONTHS[word] for word in re.findall("[a-z]+", text) if word in _MONTHS]:
        numbers = re.findall(r"\d+", text)
        years, short = [n for n in numbers if len(n) == 4], [n for n in numbers if len(n) < 3]
        if years:
            return dict(zip("ymd", [years[0], str(months[0]), *short], strict=False)), " ".join(
                short[1:]
            )
        # `Mar-25` is a day to some spreadsheets, and a year to others.
        keys = "yd" if order == "ymd" and short[:1] and len(short[0]) == 2 else "dy"
        return {"m": str(months[0]), **dict(zip(keys, short, strict=False))}, ""
    if found := _QUARTER.search(text):
        return {"y": found[2], "m": str(3 * int(found[1]))}, ""
    if found := _NUMBERS.search(text):
        numbers, rest = [n for n in found.group(1, 3, 4) if n], text.replace(found[0], " ")
        lengths = [*map(len, numbers)]
        if lengths[0] == 4:
            keys = "ymd"
        elif lengths[-1] == 4:
            keys = "my" if len(numbers) == 2 else order if order != "ymd" else ""
        elif len(numbers) == 3:
            keys = order if lengths[order.index("y")] == 2 else ""
        else:  # `1-2` may be a batch and its part. `01-02` and `1/2` are days.
            is_day = text == found[0] and (lengths == [2, 2] or found[2] == "/")
            keys = {"ymd": "ym" if lengths[0] == 2 else ""}.get(order, order[:2]) if is_day else ""
        return dict(zip(keys, numbers, strict=False)), rest
    if found := _COMPACT.search(text):
        digits, rest = found[0], text.replace(found[0], " ")
        if order == "ymd":
            return {"y": digits[:4], "m": digits[4:6], "d": digits[6:]}, rest
        return dict(zip(order, [digits[:2], digits[2:4], digits[4:]], strict=True)), rest
    return {}, ""
