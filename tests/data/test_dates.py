"""Tasks that are named by month or by date."""

import pytest
from pictures import numbered, read, told, write

from cssl_jax.data import names as naming
from cssl_jax.errors import UserError
from cssl_jax.runs.stream import History


def in_order(names, dates="auto"):
    return naming.in_order(reversed(names), dates, [])


@pytest.mark.parametrize(
    "names",
    [
        "January|February|March",
        "Nov 2025|Dec 2025|Jan 2026",
        "cam_2025_Sept|cam_2025_Oct|cam_2026_Feb",
        "Januar|März|April",
        "28-12-2025|03-01-2026|15-01-2026",
        "12/28/2025|1/3/2026|1/15/2026",
        "1/1/2025|2/1/2025|1/1/2026",  # Either way round.
        "28.12.2025|2026-01-03|15 Jan 2026",
        "1st March 2025|April 2nd, 2025",
        "12/31/2025 9:30 AM|12/31/2025 1:00 PM|1/1/2026 0:00",
        "2025-12-31 00:00:00|2026-01-01T08:00",
        "12-2025|01-2026",
        "Jan-25|Feb-25|Mar-25",
        "31122025|01012026",
        "20251231|20260101",
        "Q4 2025|Q1 2026",
        "45658|45689",  # A spreadsheet's numbers for days.
        "45658|2025-02-01|45717",
        "28. 12. 2025|3. 1. 2026",
        "ago 2025|set 2025|out 2025",
        "W52-2025|W01-2026",
        "202512|202601",
        "122025|012026",
        "000001|000002",
        "v1.2.10|v1.10.10",
        "day2|day10",
        "1-2|1-10|2-1",
        "gen1|set1|set2",
    ],
)
def test_tasks_are_in_times_order(names):
    assert in_order(names.split("|")) == names.split("|")


@pytest.mark.parametrize(
    ("names", "words", "way"),
    [
        (
            "02-01-2026|01-02-2026",
            "dates=day_first or --config.data.dates=month_first",
            "day_first",
        ),
        ("1/2/26|2/1/26", "dates=month_first", "month_first"),
        ("Dec-25|Jan-26", "dates=year_first", "year_first"),
        ("281225|030126", "dates=day_first or --config.data.dates=year_first", "day_first"),
        ("28.12.|03.01.", "may span a new year", None),
        ("December|January", "may span a new year", "none"),
        ("February|January|misc", "misc is not", "none"),
        ("1/3/2025|2025-03-01|28/3/2025", "are one date", None),
    ],
)
def test_an_unclear_order_is_refused_with_a_remedy(names, words, way):
    with pytest.raises(UserError, match=words):
        in_order(names := names.split("|"))
    assert not way or in_order(names, dates=way) == names


def test_a_stream_takes_months_in_turn_and_an_earlier_one_as_it_comes(tmp_path):
    write(tmp_path, *numbered("March", "April"))
    assert read(tmp_path, History(["March"])).domain_names == ("March", "April")
    assert "sorted by date: March, April" in told(read(tmp_path, History()))
    assert read(tmp_path, History(), dates="none").domain_names == ("April", "March")
    late = read(write(tmp_path, *numbered("February")), History(["March", "April"]))
    assert late.domain_names == ("March", "April", "February")


def test_a_manifests_tasks_are_in_times_order(tmp_path):
    rows = "path,task\n0.png,1/15/2026\n1.png,12/28/2025\n"
    (write(tmp_path, "0.png", "1.png") / "m.csv").write_text(rows)
    assert read(tmp_path / "m.csv").domain_names == ("12/28/2025", "1/15/2026")


@pytest.mark.parametrize(("names", "count"), [(["spring", "autumn"], 1), (["day10", "day2"], 0)])
def test_an_order_by_the_alphabet_is_told(names, count):
    assert naming.in_order(names, "auto", notes := []) == names[::-1]
    assert sum("sorted by name: autumn, spring" in note for note in notes) == len(notes) == count
