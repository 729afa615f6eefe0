"""What a report holds, and in which order."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from cssl_jax.report import drawing, figures, groups, markup, measures, samples
from cssl_jax.report.drawing import Plot
from cssl_jax.report.escaping import for_file_name
from cssl_jax.report.groups import Group, Run
from cssl_jax.report.markup import note, tag
from cssl_jax.report.measures import Matrix

GROUPS_WITH_IMAGES = 6

_MEANINGS = {
    "n": "the finished runs in the row. ± is the sample deviation over their seeds.",
    "before": "the accuracy in percent before any training, as a mean over the trained tasks "
    "that the last encoder was scored on.",
    "final": "the same after all training.",
    "backward transfer": "how earlier tasks changed after their training. Below 0 is forgetting.",
    "stability": "how far earlier tasks end below their best. Lower is better.",
    "plasticity": "accuracy on tasks still to come, less what fine-tuning has after them. "
    "Higher is better.",
    "loss": "the training loss at the end. It compares only runs of the same methods.",
    "spread": "1 where the features are spread evenly, and 0 where they have collapsed.",
    "effective rank": "about how many dimensions the features use.",
}
_SHEETS = {"views": "Augmented views", "neighbours": "Nearest neighbours"}


class Report:
    """`html` also fills `files` with each figure by name, if a `kind` of file is given."""

    def __init__(self, runs: Sequence[Run], kind: str | None = None) -> None:
        self._runs, self._kind = runs, kind
        self._groups, self._evaluations = groups.group(runs), groups.evaluations(runs)
        self._matrices = [self._matrices_of(group) for group in self._groups]
        compared = [measures.comparison(self._groups, *each) for each in self._evaluations.items()]
        self.summaries = list(filter(None, [*compared, measures.last_features(self._groups)]))
        self.by_task = list(filter(None, map(measures.by_task, self._groups, self._matrices)))
        self.notes = measures.omissions(self._groups, self._evaluations)
        if not any(self._matrices):
            self.notes.append("There are no accuracies: no labelled images have been scored.")
        self.files: dict[str, bytes] = {}

    def html(self, data: samples.Data | None = None) -> bytes:
        """`data` are those of the only run, if they are open."""
        first = self._runs[0]
        title = f"{len(self._runs)} runs" if self._runs[1:] else f"{first.name}: {first.title}"
        parts = list(self._overview())
        for index in range(len(self._groups)):
            parts += self._group(index, data)
        return markup.document(title, parts)

    def _matrices_of(self, group: Group) -> dict[str, Matrix]:
        made = {name: measures.matrix(group, each) for name, each in self._evaluations.items()}
        return {name: matrix for name, matrix in made.items() if matrix}

    def _overview(self) -> Iterator[str]:
        is_comparison = len(self._groups) > 1
        if is_comparison:
            links = (tag("a", g.label, f'href="#group-{i}"') for i, g in enumerate(self._groups))
            yield f"<ol>{''.join(f'<li>{link}</li>' for link in links)}</ol>"
        yield from map(note, self.notes)
        if not self.summaries:
            return
        yield tag("h2", "Summary")
        for table in self.summaries:
            yield tag("h3", table.name) + markup.table(table.texts())
            pairs = zip(self._groups, (own.get(table.name) for own in self._matrices), strict=True)
            final = {g.label: m for g, m in pairs if m and m.is_final and any(m.means)}
            if len(final) > 1:
                about = "The mean accuracy over all of a run's trained tasks, as training goes on."
                draw = functools.partial(figures.comparison, final, [g.label for g in self._groups])
                yield self._figure(Plot(f"comparison {table.name}", about, draw))
        shown = {"n", *(column for table in self.summaries for column in table.columns)}
        yield tag("h3", "What the columns mean")
        for word in filter(shown.__contains__, _MEANINGS):
            yield f"<p>{tag('b', word)}: {tag('span', _MEANINGS[word])}</p>"
        if is_comparison and (lines := self._differences()):
            heading = ["", *(group.label for group in self._groups)]
            yield markup.folded("All keys that differ", markup.table([heading, *lines]))

    def _differences(self) -> list[list[str]]:
        runs = [group.example for group in self._groups]
        pairs = itertools.combinations(runs, 2)
        differing = sorted(set().union(*itertools.starmap(groups.differing_keys, pairs)))
        return [[key, *(str(run.config.get(key, "-")) for run in runs)] for key in differing]

    def _group(self, index: int, data: samples.Data | None) -> Iterator[str]:
        group = self._groups[index]
        run = group.example
        prefix = f"{index + 1} {run.title} " if self._groups[1:] else ""
        whose = f" These are of {run.name}." if group.runs[1:] else ""
        yield tag("h2", group.label, f'id="group-{index}"')
        yield tag("p", "; ".join(map(_describe, group.runs)) + ".")
        if baselines := measures.baselines(group, self._runs):
            yield tag("p", f"Plasticity is against {', '.join(baselines)}.")
        yield _tasks(group)
        for name, matrix in self._matrices[index].items():
            yield from self._accuracy(prefix, name, matrix)
        if table := measures.features_over_time(group):
            yield tag("h3", "Features") + markup.table(table.texts())
            yield tag("p", f"The spread is {_MEANINGS['spread']}")
        if figures.panels(curves := run.directory.curves()):
            about = f"What training logged. Grey lines part the tasks.{whose}"
            draw = functools.partial(figures.losses, run, curves)
            yield tag("h3", "Losses") + self._figure(Plot(f"{prefix}losses", about, draw))
        yield from self._attention(prefix, group)
        if index < GROUPS_WITH_IMAGES:
            sheets, notes = samples.sheets(run, data)
            yield from map(note, notes)
            for name, sheet in sheets.items():
                self._keep(Plot(prefix + name, "", functools.partial(figures.sheet, sheet)))
                about = sheet.about + whose
                yield tag("h3", _SHEETS[name]) + markup.sheet(sheet._replace(about=about))
        else:
            yield tag("p", f"Only the first {GROUPS_WITH_IMAGES} groups have sheets of images.")
        config = [["key", "value"], *([key, str(value)] for key, value in run.config.items())]
        yield markup.folded(f"The config of {run.name}", markup.table(config, "words"))

    def _accuracy(self, prefix: str, name: str, matrix: Matrix) -> Iterator[str]:
        yield tag("h3", f"Accuracy{' so far' * (not matrix.is_final)}: {name}")
        settings = ", ".join(f"{key}={value}" for key, value in self._evaluations[name].items())
        about = "Top-1 accuracy in percent. Each row is the encoder at one time."
        about += f" Means of {matrix.n} seeds." * (matrix.n > 1)
        about += " The mean is over the trained tasks that the last row scores." * (
            not matrix.is_transfer
        )
        marks = " Bold is the task just trained, and italics are tasks not trained by then."
        table = markup.matrix(matrix) + tag("p", about + marks * (not matrix.is_transfer))
        draw = functools.partial(figures.accuracy_matrix, matrix)
        plot = Plot(f"{prefix}matrix {name}", about, draw)
        if len(matrix.names) > figures.NAMED_TASKS:
            yield self._figure(plot) + markup.folded("The numbers", table)
        else:
            self._keep(plot)
            yield table
        if sum(map(any, matrix.cells)) > 1:
            about = "The accuracy as training goes on."
            about += " A task's line is dotted until it is trained." * (not matrix.is_transfer)
            draw = functools.partial(figures.task_curves, matrix)
            yield self._figure(Plot(f"{prefix}curves {name}", about, draw))
        yield markup.folded("Settings", tag("p", settings))

    def _attention(self, prefix: str, group: Group) -> Iterator[str]:
        """Of one run, since the heads of two seeds have nothing to do with each other."""
        for name, settings in self._evaluations.items():
            entries = [(run, run.entry(settings)) for run in [*group.finished, *group.runs]]
            measured = [(run, e) for run, e in entries if e and "distance" in e["also"]]
            for run, entry in measured[:1]:
                about = (
                    f"Attention in {run.name}, over the scored tasks. Lines are means over the "
                    "heads, and dots the heads of the last encoder."
                )
                draw = functools.partial(figures.attention, run, entry)
                yield tag("h3", name.replace("attention", "Attention", 1))
                yield self._figure(Plot(prefix + name, about, draw))

    def _figure(self, plot: Plot) -> str:
        png = drawing.render(plot, "png")
        self._keep(plot, png if self._kind == "png" else None)
        return markup.figure(png, plot.about)

    def _keep(self, plot: Plot, content: bytes | None = None) -> None:
        if self._kind:
            stem = for_file_name(plot.name)
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            name = next(n for each in stems if (n := f"{each}.{self._kind}") not in self.files)
            self.files[name] = content or drawing.render(plot, self._kind)


def _describe(run: Run) -> str:
    state = "" if run.stages else ", no training"
    return f"{run.name} (seed {run.plan.seed}{state if run.is_finished else ', unfinished'})"


def _tasks(group: Group) -> str:
    lines = [["task", "training images", "scored images"]]
    for i, (name, task) in enumerate(zip(group.task_names, group.example.tasks, strict=True)):
        label = f"{i}: {name}{' (held out)' * task['held_out']}"
        lines.append([label, f"{task['train_images']:,}", f"{task['test_images']:,}"])
    table, count = markup.table(lines), len(lines) - 1
    return markup.folded(f"The {count} tasks", table) if count > figures.NAMED_TASKS else table
