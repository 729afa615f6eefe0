"""A report's files, and which ones it may replace. docs/reports.md describes them."""

from collections.abc import Sequence
from pathlib import Path

from cssl_jax.errors import UserError, number_of, printable
from cssl_jax.report import groups, latex, tables
from cssl_jax.report.drawing import CREATOR
from cssl_jax.report.page import Report
from cssl_jax.runs.directory import Run
from cssl_jax.system import paths, storage

_STARTS = {  # By these a later report knows the files that it may replace.
    ".html": f'<!doctype html>\n<html lang="en"><head><meta name="generator" content="{CREATOR}">',
    ".csv": tables.CSV_START.strip(),
    ".tex": f"% Written by {CREATOR}.",
}


def write(runs: Sequence[Path], out: Path, figures: str) -> tuple[Report, str]:
    """Writes the page `out`, and its tables and figures beside it. The text names them."""
    if out.suffix.lower() != ".html":
        raise UserError(
            f"--out is {printable(out)}, but must end in .html, as in --out=report.html."
        )
    if figures not in ("png", "pdf"):
        raise UserError(f"--figures is {figures!r}, but must be png or pdf.")
    csv, tex = out.with_suffix(".csv"), out.with_suffix(".tex")
    folder = out.with_name(f"{out.stem}-figures")
    opened = groups.read(_directories(runs))
    _check_folder(folder, opened)
    for file in out, csv, tex:
        check_replaceable(file)

    report = Report(opened, figures)
    both = report.summaries + report.by_task
    files = {out: report.html(), csv: tables.as_csv(both), tex: latex.of(both)}
    drawn = {folder / name: content for name, content in report.files.items()}
    for file in drawn:
        check_replaceable(file)
    for file, content in (drawn | files).items():
        storage.write_bytes(file, content)

    written = printable(f"Wrote {out}, {csv} and {tex}")
    if drawn:
        written += f", and {number_of(len(drawn), 'figure')} in {printable(folder)}"
    return report, written


def _directories(runs: Sequence[Path]) -> list[Run]:
    if not runs:
        raise UserError("A report needs a run. Give at least one run's --workdir.")
    given: dict[Path, Path] = {}
    for run in runs:
        if (place := paths.absolute(run)) in given:
            raise UserError(
                f"{printable(given[place])} and {printable(run)} are the same run. Give each run "
                "once."
            )
        given[place] = run
    return [Run.open(place) for place in given]


def _check_folder(folder: Path, runs: Sequence[groups.Snapshot]) -> None:
    for place in [] if paths.is_remote(folder) else [folder, *folder.parents]:
        if place.exists() and not place.is_dir():
            raise UserError(
                f"{printable(place)} is a file, where a folder is needed. Choose another --out."
            )
    for run in runs:
        data = run.plan.data
        if data.name == "folder" and paths.absolute(data.path) in paths.absolute(folder).parents:
            raise UserError(
                f"--out is inside {printable(data.path)}, where the figures would be taken for "
                f"images of {printable(run.name)}. Choose an --out outside the data."
            )


def check_replaceable(file: Path) -> None:
    if not file.exists():
        return
    if file.is_file():
        start = _STARTS.get(file.suffix.lower(), "").encode()
        with file.open("rb") as stream:
            if stream.read(len(start)) == start if start else CREATOR.encode() in stream.read():
                return
    raise UserError(
        f"{printable(file)} exists, and is not from a report, so it is not overwritten. "
        "Choose another --out, or move it."
    )
