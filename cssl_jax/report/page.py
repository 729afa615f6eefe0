"""A report's numbers and figures, which `templates/page.html` lays out."""

import base64
import io
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cssl_jax.data import Data
from cssl_jax.errors import printable
from cssl_jax.report import columns, drawing, escaping, figures, groups, measures, samples, tables
from cssl_jax.report.groups import Snapshot
from cssl_jax.runs.directory import Run

_GROUPS_WITH_IMAGES = 6
_BRIEF_BEYOND = 8  # Tasks. A stream writes its report after each.
_PIXELS_PER_INCH = 120
_LARGEST_THUMBNAIL, _SMALL_THUMBNAIL = 176, 64


class _Image(NamedTuple):
    address: str
    width: int = 0
    is_small: bool = False


class Report:
    """`html` also fills `files` with each figure by name, if a `kind` of file is given."""

    def __init__(self, runs: Sequence[Snapshot], kind: str | None = None) -> None:
        self.runs, self._kind, self.files = runs, kind, dict[str, bytes]()
        self.groups, self.evaluations = groups.group(runs), groups.evaluations(runs)
        self.matrices = [measures.matrices(group, self.evaluations) for group in self.groups]
        self.summaries = measures.summaries(self.groups, self.evaluations)
        self.by_task = list(filter(None, map(measures.by_task, self.groups, self.matrices)))
        self.notes = measures.omissions(self.groups, self.evaluations)
        if not any(self.matrices):
            self.notes.append("There are no accuracies: no labelled images have been scored.")

    def html(self, data: Data | None = None, is_brief: bool = False) -> bytes:
        """`data` are those of the only run, if they are open. A brief page has no matrices."""
        names = {"figures": figures, "measures": measures, "samples": samples}
        others = {"columns": columns.ALL, "groups_with_images": _GROUPS_WITH_IMAGES}
        page = environment().get_template("page.html", globals=names | others)
        return page.render(report=self, data=data, is_brief=is_brief).encode()

    def final_matrices(self, evaluation: str) -> dict[str, measures.Matrix]:
        """By group, of those that have got to the end."""
        pairs = zip(self.groups, (own.get(evaluation) for own in self.matrices), strict=True)
        return {group.title: m for group, m in pairs if m and m.is_final and any(m.means)}

    def differences(self) -> list[list[str]]:
        """A heading, and a row for each key in which any two groups differ."""
        runs = [group.example for group in self.groups]
        pairs = itertools.combinations(runs, 2)
        differing = sorted(set().union(*itertools.starmap(groups.differing_keys, pairs)))
        rows = [[key, *(str(run.config.get(key, "-")) for run in runs)] for key in differing]
        return [["", *(group.label for group in self.groups)], *rows]

    def draw(
        self, name: str, figure: Callable[..., Figure], *arguments: Any, is_shown: bool = True
    ) -> _Image | None:
        """Keeps the figure's file, and gives its image for the page."""
        kinds = filter(None, {self._kind, "png" if is_shown else None})
        drawn = {kind: drawing.render(lambda: figure(*arguments), kind) for kind in kinds}
        if self._kind:
            stem = escaping.for_file_name(name)
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            file = next(n for each in stems if (n := f"{each}.{self._kind}") not in self.files)
            self.files[file] = drawn[self._kind]
        if not is_shown:
            return None
        width = Image.open(io.BytesIO(drawn["png"])).width * _PIXELS_PER_INCH // drawing.DPI
        return _Image(_address(drawn["png"], "png"), width)


def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.PackageLoader("cssl_jax.report"),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.tests["has"] = operator.contains
    made.globals.update(words=tables.words, thumbnail=_thumbnail)
    return made


def of_run(run: Run, data: Data | None) -> bytes:
    """One run's HTML. Without `data`, the run's own are opened."""
    is_brief = bool(run.plan.evaluation.recent_tasks) and len(run.tasks) > _BRIEF_BEYOND
    return Report(groups.read([run])).html(data, is_brief)


def _thumbnail(pixels: np.ndarray) -> _Image:
    image, content = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_LARGEST_THUMBNAIL, _LARGEST_THUMBNAIL))
    image.save(content, kind := "png" if image.width <= _SMALL_THUMBNAIL else "jpeg", quality=85)
    return _Image(_address(content.getvalue(), kind), is_small=kind == "png")


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
