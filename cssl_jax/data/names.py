"""What people mean by the name of a folder or a file: a split, a copy, a date, an order."""

import datetime
import itertools
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from cssl_jax.errors import UserError, some

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")

_SPLITS = {name: name for name in TEST_NAMES} | dict.fromkeys((*TRAIN_NAMES, "trainval"), "train")
_SPLITS |= {"eval": "val", "evaluation": "val", "dev": "val", "holdout": "test"}
_BESIDE_A_CLASS = {"valid": "invalid", "test": "control"}  # With this sibling, it is no split.
IMAGES = {"image", "images", "img", "imgs", "jpegimages", "jpeg", "jpg", "png", "dcim", "rgb"}
FILLERS = {"set", "sets", "data", "dataset", "split", "dir", "folder", "files", "list", "input"}
_DECATHLON = {"Tr": "Train", "Ts": "Test"}  # As in imagesTr.
_CAMERA = re.compile(r"[1-9]\d\d[A-Z_][A-Z0-9_]{4}")  # 100APPLE, by the DCF standard.
_PART = re.compile(r"(?i)(.*[_ -])?(part|batch|chunk|shard|train|images?|imgs?)[_ -]?\d+")

# Roboflow's hash, and the endings of augmented copies and of frames. Any may follow another.
_COPY_ENDINGS = re.compile(
    r"(?<=[^/])(?:(?:_[a-z]{3,4})?\.rf\.[0-9a-f]{4,}"
    r"|[ _-]+(?:aug(?:mented|mentation)?|copy|flip(?:ped)?|rot(?:ated)?|frame)[ _-]*\(?\d*\)?)+$",
    re.IGNORECASE,
)
_COPY_START = re.compile(r"(?<![^/])aug(?:mented)?[_-](?:\d+[_-](?=.))?", re.IGNORECASE)
_FILM = re.compile(r"(?<=[^/])/frame[ _-]*\d+$", re.IGNORECASE)  # A folder for each film.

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
_SIX_DIGITS = re.compile(r"(?<!\d)(\d\d)(\d\d)(\d\d)(?!\d)")
_SERIAL = re.compile(r"[34]\d{4}")  # A spreadsheet's number for a day.
_DAY_ZERO = datetime.date(1899, 12, 30)
_ORDERS = {"day_first": "dmy", "month_first": "mdy", "year_first": "ymd"}
Time = tuple[int, ...]  # The year, or 0 for none; the month; the day; any more.
_Date = tuple[str, Sequence[str], str]  # Which of y, m and d some numbers are; those; the rest.


def composed(name: str) -> str:
    """A name that can be printed, with one spelling for accents, which macOS stores apart."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def plain(name: str) -> str:
    """The same for `Red_fox` and `red fox `, or `1` and `1.0`. `A` and `a` are two letters."""
    text = unicodedata.normalize("NFKC", name).strip()
    text = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", re.sub(r"(?<=.)[.,]0{0,2}$", "", text))
    return text.casefold() if text[1:] else text


def spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name, the first of those that are the same but for their spelling."""
    firsts: dict[str, str] = {}
    return {name: firsts.setdefault(plain(name), name.strip()) for name in names}


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `day2` before `Day10`."""
    parts = re.split(r"([0-9]{1,99})", composed(name).casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def words(name: str) -> list[str]:
    """`Train2017`, `seg_train` and `trainSet` are two each."""
    if name[:-2] in ("images", "labels"):
        name = name[:-2] + _DECATHLON.get(name[-2:], name[-2:])
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]+", name)]


def split(name: str) -> tuple[str, tuple[str, ...]]:
    """The split that a name speaks of, if any, and its other words."""
    found = words(name)
    for i, word in enumerate(found):
        if word in _SPLITS:
            rest = (*found[:i], *found[i + 1 :])
            if word == "train" and rest[i : i + 1] == ("val",):
                rest = rest[:i] + rest[i + 1 :]
            return _SPLITS[word], rest
    return "", tuple(found)


def split_in(path: str) -> str:
    """The split that a shard's path speaks of, if any."""
    return next(filter(None, (split(part)[0] for part in reversed(path.split("/")))), "")


def splits(names: list[str]) -> dict[str, str]:
    """Those of some siblings that are splits. `bullet_train` is one only beside `bullet_test`."""
    lower = {*map(str.lower, names)}
    found = {name: split(name) for name in names if _BESIDE_A_CLASS.get(name.lower()) not in lower}
    found = {name: parts for name, parts in found.items() if parts[0]}
    if len(found) > 1 and all(own == "train" and rest for own, rest in found.values()):
        return {}  # `train1` and `train2` are parts or tasks.
    sides = {(own == "train", telling(rest)) for own, rest in found.values()}
    return {
        name: own
        for name, (own, rest) in found.items()
        if not telling(rest) or (own != "train", telling(rest)) in sides
    }


def holds_images(name: str) -> bool:
    """Whether it says only that images are inside, and so is no class."""
    found = {word for word in words(name) if not word.isdecimal()}
    return bool(found & IMAGES) and found <= IMAGES | FILLERS


def is_no_class(name: str) -> bool:
    return holds_images(name) or bool(_CAMERA.fullmatch(name) or _PART.fullmatch(name))


def telling(rest: tuple[str, ...]) -> tuple[str, ...]:
    """Without numbers, and words such as `set` or `images`."""
    return tuple(w for w in rest if not w.isdecimal() and w not in FILLERS | IMAGES)


def original(path: str) -> str:
    """What the paths of a photo's copies, or of a film's frames, have in common."""
    stem = posixpath.splitext(path)[0]
    if len([part for part in stem.split("/")[:-1] if not split(part)[0]]) > 1:
        stem = _FILM.sub("", stem)  # Not a class's own folder.
    return _COPY_START.sub("", _COPY_ENDINGS.sub("", stem))


def are_only_dates(names: Sequence[str]) -> bool:
    """Unlike `Jan_Ullrich` and `April_Smith`, or the ages `01-05` and `06-10`."""
    if any(re.fullmatch(r"\d\d.\d\d", name) for name in names):
        return False
    return all(map(_is_date, names)) and len(set(map(_other_words, names))) == 1


def in_order(tasks: Iterable[str], dates: str, notes: list[str]) -> list[str]:
    """By time where the names are dates, and otherwise by name. `dates` is that key's value."""
    by_name = sorted(set(tasks), key=natural)
    if dates == "none":
        return by_name
    dated = {name: text for name, text in _spelt_out(by_name).items() if _is_date(text)}
    if len(dated) < 2:
        if len({re.sub(r"\d+", "", name) for name in by_name}) > 1:
            notes.append(
                f"The tasks are sorted by name: {some(by_name, 4)}. For another order, start each "
                "name with a number or a date."
            )
        return by_name

    order = _by_time(dated, dates)
    if order == list(dated):
        return by_name
    if others := [name for name in by_name if name not in dated]:
        raise UserError(
            f"The tasks {some(dated, 3)} are dates, and {some(others, 3)} is not, so their order "
            "is unknown. Give it a date too, or pass --config.data.dates=none to go by name. If "
            "a folder of a stream is not a task, name it in --config.data.ignore."
        )
    notes.append(
        f"The tasks are sorted by date: {some(order, 4)}. With --config.data.dates=none they go "
        "by name."
    )
    return order


def _spelt_out(names: Sequence[str]) -> dict[str, str]:
    """Each name, with the numbers that only the other names show to be dates written as such."""
    spelt = {name: name for name in names}
    if any(map(_is_date, names)):
        days = filter(_SERIAL.fullmatch, names)
        return spelt | {day: str(_DAY_ZERO + datetime.timedelta(int(day))) for day in days}
    if all(map(_SIX_DIGITS.search, names)):
        for form in r"\1\2-\3", r"\1-\2\3", r"\1-\2-\3":  # 202512, 122025 and 281225.
            cut = {name: _SIX_DIGITS.sub(form, name, count=1) for name in names}
            if any(all(_time(text, order) for text in cut.values()) for order in _ORDERS.values()):
                return cut
    return spelt


def _by_time(spelt: Mapping[str, str], dates: str) -> list[str]:
    """All ways to read the dates must agree on the order."""
    readings = {}
    for way in _ORDERS if dates == "auto" else [dates]:
        times = {name: _time(text, _ORDERS[way]) for name, text in spelt.items()}
        if all(times.values()):
            readings[way] = times
    orders = {tuple(sorted(times, key=times.__getitem__)) for times in readings.values()}
    if len(orders) != 1:
        flags = " or ".join(f"--config.data.dates={way}" for way in readings or _ORDERS)
        raise UserError(
            f"The order of the tasks {some(spelt, 3)} depends on which number is the day, the "
            f"month or the year.\nPass {flags}, or name them all like 2026-01-31. With "
            "--config.data.dates=none they go by name."
        )
    order, times = list(orders.pop()), next(iter(readings.values()))
    for first, second in itertools.pairwise(order):
        if times[first] == times[second] and _other_words(first) == _other_words(second):
            raise UserError(f"The tasks {some([first, second])} are one date. Spell them alike.")
    months = sorted({times[name][1] for name in order if not times[name][0]})
    gaps = [later - earlier for earlier, later in itertools.pairwise(months)]
    is_mixed = months and any(times[name][0] for name in order)
    if is_mixed or (gaps and max(gaps) > months[0] + 12 - months[-1]):
        raise UserError(
            f"The tasks {some(order, 4)} may span a new year, and not all name their year. Add it, "
            "as in 2026-01, or pass --config.data.dates=none to go by name."
        )
    return order


def _time(name: str, order: str) -> Time:
    """Empty if it is no date, with its numbers in that order."""
    text, clock = _bare(name), [0, 0, 0]
    if found := _CLOCK.search(text):
        hour = int(found[1]) % 12 + 12 * (found[4] == "pm") if found[4] else int(found[1])
        text, clock = text.replace(found[0], " "), [hour, int(found[2]), int(found[3] or 0)]
    keys, numbers, rest = _with_a_word(text, order) or _in_numbers(text, order)
    fields = dict(zip(keys, numbers, strict=False))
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


def _is_date(name: str) -> bool:
    return any(_time(name, order) for order in _ORDERS.values())


def _other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in re.findall("[a-z]+", _bare(name)) if word not in _MONTHS)


def _bare(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.casefold())
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|[\u0300-\u036f]", "", letters)
    return re.sub(r"(?<=\d\.) (?=\d)|\.$", "", text)  # As in `28. 12. 2025` and `28.12.`.


def _with_a_word(text: str, order: str) -> _Date | None:
    """A month's name, a quarter or a week."""
    months = [word for word in re.findall("[a-z]+", text) if word in _MONTHS]
    if not _ONLY_A_DATE.fullmatch(text):
        months = [word for word in months if word not in _ALSO_WORDS]
    if months:
        month, numbers = str(_MONTHS[months[0]]), re.findall(r"\d+", text)
        years, short = [n for n in numbers if len(n) == 4], [n for n in numbers if len(n) < 3]
        if years:
            return "myd", [month, years[0], *short], " ".join(short[1:])
        # `Mar-25` is a day to some spreadsheets, and a year to others.
        is_year = order == "ymd" and short and len(short[0]) == 2
        return "myd" if is_year else "mdy", [month, *short], ""
    if found := _QUARTER.search(text):
        return "ym", [found[2], str(3 * int(found[1]))], ""
    if found := _WEEK.search(text):
        return "ym", [found[2], "1"], found[1]  # Enough to order weeks among themselves.
    return None


def _in_numbers(text: str, order: str) -> _Date:
    if found := _NUMBERS.search(text):
        numbers = [number for number in found.group(1, 3, 4) if number]
        return _keys(found, numbers, order), numbers, text.replace(found[0], " ")
    if found := _COMPACT.search(text):
        digits, (a, b) = found[0], (4, 6) if order == "ymd" else (2, 4)
        return order, [digits[:a], digits[a:b], digits[b:]], text.replace(digits, " ")
    return "", [], ""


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
