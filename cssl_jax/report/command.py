"""`cssl-jax report`, and the page that a finished run writes. docs/reports.md describes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cssl_jax import paths, storage
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.scenarios import Task
from cssl_jax.errors import UserError
from cssl_jax.report import drawing, groups, markup, tables
from cssl_jax.report.contents import Report
from cssl_jax.report.escaping import printable
from cssl_jax.run_directory import RunDirectory

_STARTS = {".html": markup.START, ".csv": tables.CSV_START.strip(), ".tex": tables.LATEX_START}


def write(runs: Sequence[Path], out: Path, figures: Literal["png", "pdf"] = "png") -> str:
    """Writes the page `out`, and its tables and figures beside it. Returns what to print."""
    out = paths.locate(out)
    if out.suffix.lower() != ".html":
        raise UserError(f"--out is {out}, but must end in .html, as in --out=report.html.")
    if figures not in ("png", "pdf"):
        raise UserError(f"--figures is {figures!r}, but must be png or pdf.")
    csv, latex = out.with_suffix(".csv"), out.with_suffix(".tex")
    folder = out.with_name(f"{out.stem}-figures")
    opened = groups.read(_directories(runs))
    _check_folder(folder, opened)
    for file in out, csv, latex:
        _check_replaceable(file)

    report = Report(opened, figures)
    every_table = report.summaries + report.by_task
    files = {
        out: report.html(),
        csv: tables.as_csv(every_table),
        latex: tables.as_latex(every_table),
    }
    drawn = {folder / name: content for name, content in report.files.items()}
    for file in drawn:
        _check_replaceable(file)
    for file, content in (drawn | files).items():
        storage.write_bytes(file, content)

    written = f"Wrote {out}, {csv} and {latex}"
    written += f", and {len(drawn)} figure{'s' * (len(drawn) > 1)} in {folder}" * bool(drawn)
    closing = "\n".join(map(printable, [*report.notes, written]))
    return "\n\n".join([*map(tables.as_text, report.summaries), closing])


def page(run: RunDirectory, data: tuple[Dataset, list[Task]] | None) -> bytes:
    """One run's HTML. Without `data`, the run's own are opened."""
    return Report(groups.read([run])).html(data)


def _directories(runs: Sequence[Path]) -> list[RunDirectory]:
    if not runs:
        raise UserError("A report needs a run. Give at least one run's --workdir.")
    given: dict[Path, Path] = {}
    for run in runs:
        if (place := paths.absolute(run)) in given:
            raise UserError(f"{given[place]} and {run} are the same run. Give each run once.")
        given[place] = run
    return [RunDirectory(place) for place in given]


def _check_folder(folder: Path, runs: Sequence[groups.Run]) -> None:
    for place in [] if paths.is_remote(folder) else [folder, *folder.parents]:
        if place.exists() and not place.is_dir():
            raise UserError(f"{place} is a file, where a folder is needed. Choose another --out.")
    for run in runs:
        data = run.plan.data
        if data.name == "folder" and paths.absolute(data.path) in paths.absolute(folder).parents:
            raise UserError(
                f"--out is inside {data.path}, where the figures would be taken for images of "
                f"{run.name}. Choose an --out outside the data."
            )


def _check_replaceable(file: Path) -> None:
    if not file.exists():
        return
    if file.is_file():
        start = _STARTS.get(file.suffix.lower(), "").encode()
        with file.open("rb") as stream:
            if stream.read(len(start)) == start if start else _is_figure(stream.read()):
                return
    raise UserError(
        f"{file} exists, and is not from a report, so it is not overwritten. "
        "Choose another --out, or move it."
    )


def _is_figure(content: bytes) -> bool:
    return drawing.CREATOR.encode() in content
