"""A report's page, which `templates/page.html` lays out, and the files that go with it."""

import base64
import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from cssl_jax.data.scenarios import Data
from cssl_jax.errors import UserError, number_of, printable
from cssl_jax.evaluation.results import agreeing
from cssl_jax.report import escaping, figures, groups, measures, sheets, summary, tables
from cssl_jax.report.groups import Group, Snapshot
from cssl_jax.runs.run import Run
from cssl_jax.system import paths

_BRIEF_BEYOND = 8  # Tasks. A stream writes its report after each.
_PIXELS_PER_INCH = 120


class Report:
    """The tables of some runs. With a `kind` of file, `html` keeps each figure in `figures`."""

    def __init__(self, runs: Sequence[Snapshot], kind: str | None = None) -> None:
        self.runs, self.kind, self.figures = runs, kind, dict[str, bytes]()
        self.groups, self.evaluations = groups.group(runs), groups.evaluations(runs)
        self.matrices = {g: measures.matrices(g, self.evaluations, runs) for g in self.groups}
        summaries = []
        for name in filter(self.finals, self.evaluations):
            summaries += measures.of_evaluation(name, self.groups, self.finals(name))
        summaries += measures.of_training(self.groups)
        self.summaries = [table for table in summaries if table.means]
        self.notes = list(self._notes())

    def html(self, data: Data | None = None, is_brief: bool = False) -> bytes:
        """`data` are those of the only run, if they are open. A brief page has no matrices."""
        names = {"figures": figures, "measures": measures, "sheets": sheets, "summary": summary}
        values = {"report": self, "data": data, "is_brief": is_brief, "words": tables.words}
        return escaping.render("page.html", **names, **values)

    def finals(self, evaluation: str) -> dict[Group, measures.Matrix]:
        """The matrices of the groups that have got to the end."""
        found = {group: own.get(evaluation) for group, own in self.matrices.items()}
        return {group: matrix for group, matrix in found.items() if matrix and matrix.is_final}

    def baselines(self, group: Group) -> list[str]:
        """For each seed and evaluation, the run that its plasticity is measured against."""
        seeds = [s for m in self.matrices[group].values() if m.is_final for s in m.seeds]
        return [name for scores in seeds for name in list(scores.plasticity())[:1]]

    def differing_keys(self) -> list[str]:
        pairs = itertools.combinations(self.groups, 2)
        return sorted({key for a, b in pairs for key in a.example.differing_keys(b.example)})

    def keep(self, name: str, figure: Callable[..., Figure], *arguments: Any) -> bytes:
        """Draws a figure for its file, if the report has such files."""
        content = figures.render(self.kind, figure, *arguments) if self.kind else b""
        self.figures[escaping.slug(name, self.figures)] = content
        return content

    def show(self, name: str, figure: Callable[..., Figure], *arguments: Any) -> tuple[str, int]:
        """Keeps a figure, and returns its address and its width for the page."""
        kept = self.keep(name, figure, *arguments)
        png = kept if self.kind == "png" else figures.render("png", figure, *arguments)
        width = Image.open(io.BytesIO(png)).width * _PIXELS_PER_INCH // figures.DPI
        return f"data:image/png;base64,{base64.b64encode(png).decode()}", width

    def _notes(self) -> Iterator[str]:
        """What the tables leave out."""
        for run in self.runs:
            scored = {name: own for name, own in self.evaluations.items() if run.entry(own)}
            if not run.is_finished:
                yield f"{run.name} is unfinished, and is left out of the means."
            elif late := [name for name, own in scored.items() if not run.final_entry(own)]:
                cause = "its last encoder lacks those scores. `evaluate` adds them"
                yield f"{run.name} is left out of the means of {', '.join(late)}, since {cause}."
        if not any(self.matrices.values()):
            yield "There are no accuracies: no labelled images have been scored."


def of_run(run: Run, data: Data | None) -> bytes:
    """One run's HTML. Without `data`, the run's own are opened."""
    is_brief = bool(run.plan.evaluation.recent_tasks) and len(run.tasks) > _BRIEF_BEYOND
    return Report([Snapshot(run)]).html(data, is_brief)


def files(workdirs: Sequence[Path], out: Path, kind: str) -> tuple[dict[Path, bytes], str]:
    """The page `out`, with its tables and figures beside it, and the text to print."""
    csv, tex = out.with_suffix(".csv"), out.with_suffix(".tex")
    folder = out.with_name(f"{out.stem}-figures")
    runs = _open(workdirs)
    for run in runs:
        data = run.plan.data
        if data.name == "folder" and paths.absolute(data.path) in paths.absolute(out).parents:
            raise UserError(
                f"--out is inside {printable(data.path)}, where the figures would be taken for "
                f"images of {printable(run.name)}. Choose an --out outside the data."
            )

    report = Report(runs, kind)
    by_task = [measures.by_task(group, matrices) for group, matrices in report.matrices.items()]
    every = report.summaries + [table for table in by_task if table.means]
    labelled, single = tables.by_label(every), out.with_name(f"{out.stem}-tables")
    texts = {out: report.html(), csv: tables.as_csv(every), tex: tables.as_latex(labelled)}
    for label, table in labelled.items():
        texts[single / f"tab-{label}.tex"] = tables.as_latex({label: table})
    drawn = {folder / f"{name}.{kind}": content for name, content in report.figures.items()}
    lines = []
    for table in report.summaries:
        lines += [table.title, *tables.lines(table.texts()), ""]
    also = f", and {number_of(len(drawn), 'figure')} in {folder}" if drawn else ""
    lines += [*report.notes, f"Wrote {out}, {csv} and {tex}, each table in {single}{also}"]
    return texts | drawn, "\n".join(map(printable, lines))


def _open(workdirs: Sequence[Path]) -> list[Snapshot]:
    """Each run is named after its directory, or by more of its path where that is not enough."""
    places = [paths.absolute(workdir) for workdir in workdirs]
    for i, place in enumerate(places):
        if place in places[:i]:
            both = f"{workdirs[places.index(place)]} and {workdirs[i]}"
            raise UserError(f"{printable(both)} are the same run. Give each run once.")
    names = [place.name for place in places]
    shared = functools.reduce(lambda a, b: a[: agreeing(a, b)], (place.parts for place in places))
    longer = {p: "/".join(p.parts[len(shared) :]) for p in places if names.count(p.name) > 1}
    return [Snapshot(Run.open(place), longer.get(place, "")) for place in places]
