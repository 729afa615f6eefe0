"""The order of tasks: by time where their names are months or dates, and otherwise by name."""

import datetime
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.sources.listing import natural
from cssl_jax.data.sources.naming import dates
from cssl_jax.data.sources.naming.dates import ORDERS, Time
from cssl_jax.errors import UserError, some

_SIX_DIGITS = re.compile(r"(?<!\d)(\d\d)(\d\d)(\d\d)(?!\d)")
_SERIAL = re.compile(r"[34]\d{4}")  # A spreadsheet's number for a day.
_DAY_ZERO = datetime.date(1899, 12, 30)


def in_order(names: Iterable[str], settings: DataSettings, notes: list[str]) -> list[str]:
    """In time's order, where all ways to read the dates agree on it. Otherwise in natural order."""
    by_name = sorted(set(names), key=natural)
    if settings.is_first_release or settings.dates == "none":
        return by_name
    spelt = _spelt_out(by_name)
    dated = [name for name in by_name if dates.is_date(spelt[name])]
    if len(dated) < 2:
        if len({re.sub(r"\d+", "", name) for name in by_name}) > 1:
            notes.append(
                f"The tasks go by name: {some(by_name, 4)}. For another order, start each name "
                "with a number or a date."
            )
        return by_name

    order = _by_time({name: spelt[name] for name in dated}, settings)
    if order == dated:
        return by_name
    if others := [name for name in by_name if name not in dated]:
        raise UserError(
            f"The tasks {some(dated, 3)} are dates, and {some(others, 3)} is none, so their order "
            "is unknown. Give it a date too, or pass --config.data.dates=none to go by name. A "
            "stream's folder that is no task belongs in --config.data.ignore."
        )
    notes.append(
        f"The tasks are in time's order: {some(order, 4)}. With --config.data.dates=none they go "
        "by name."
    )
    return order


def _spelt_out(names: Sequence[str]) -> dict[str, str]:
    """Each name, with the numbers that only the other names show to be dates written as such."""
    if any(map(dates.is_date, names)):
        return {name: _from_serial(name) for name in names}
    if all(map(_SIX_DIGITS.search, names)):
        for form in r"\1\2-\3", r"\1-\2\3", r"\1-\2-\3":  # 202512, 122025 and 281225.
            spelt = {name: _SIX_DIGITS.sub(form, name, count=1) for name in names}
            if any(all(dates.time(s, order) for s in spelt.values()) for order in ORDERS.values()):
                return spelt
    return {name: name for name in names}


def _from_serial(name: str) -> str:
    return str(_DAY_ZERO + datetime.timedelta(int(name))) if _SERIAL.fullmatch(name) else name


def _by_time(spelt: Mapping[str, str], settings: DataSettings) -> list[str]:
    readings = {}
    for way in ORDERS if settings.dates == "auto" else [settings.dates]:
        times = {name: dates.time(text, ORDERS[way]) for name, text in spelt.items()}
        if all(times.values()):
            readings[way] = times
    orders = {tuple(sorted(times, key=times.__getitem__)) for times in readings.values()}
    if len(orders) != 1:
        flags = " or ".join(f"--config.data.dates={way}" for way in readings or ORDERS)
        raise UserError(
            f"The order of the tasks {some(spelt, 3)} depends on which number is the day, the "
            f"month or the year.\nPass {flags}, or name them all like 2026-01-31. With "
            "--config.data.dates=none they go by name."
        )
    _check(order := [*orders.pop()], next(iter(readings.values())))
    return order


def _check(order: list[str], times: Mapping[str, Time]) -> None:
    for first, second in itertools.pairwise(order):
        if times[first] == times[second] and dates.other_words(first) == dates.other_words(second):
            raise UserError(f"The tasks {some([first, second])} are one date. Spell them alike.")
    months = sorted({times[name][1] for name in order if not times[name][0]})
    gaps = [later - earlier for earlier, later in itertools.pairwise(months)]
    is_mixed = months and any(times[name][0] for name in order)
    if is_mixed or (gaps and max(gaps) > months[0] + 12 - months[-1]):
        raise UserError(
            f"The tasks {some(order, 4)} may span a new year, and not all name their year. Add it, "
            "as in 2026-01, or pass --config.data.dates=none to go by name."
        )
