"""The card of an exported model: where it came from, under which licence, and how it scored."""

import json
from collections.abc import Iterator
from pathlib import PurePath

import jinja2

from cssl_jax.report import captions
from cssl_jax.report.escaping import for_markdown
from cssl_jax.runs import provenance
from cssl_jax.runs.encoders import StoredEncoder, when
from cssl_jax.runs.features.embedding import Embedder


def markdown(stored: StoredEncoder, embedder: Embedder, token_scale: float) -> bytes:
    """It may be published, so of a path it gives only the last name."""
    plan, start = stored.run.plan, provenance.start(stored.run.files)
    revision, licence = start and start["revision"], start and start.get("license")
    given = plan.encoder.init_from
    source = given.partition("@")[0] if revision else PurePath(given).name
    header = {"library_name": "timm", "pipeline_tag": "image-feature-extraction"}
    header |= {"base_model": source if revision else "", "license": licence or ""}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cssl_jax.report"), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["text"] = for_markdown
    page = environment.get_template("model_card.md").render(
        header={key: json.dumps(value) for key, value in header.items() if value},
        plan=plan,
        when=when(stored.task),
        source=source,
        revision=revision,
        licence=licence,
        model=embedder.model,
        record=embedder.as_stored(),
        token_scale=token_scale,
        scores=[*_scores(stored)],
    )
    return page.encode()


def _scores(stored: StoredEncoder) -> Iterator[tuple[str, str, str, str]]:
    """The images, the probe, and the accuracies of the starting encoder and of this one."""
    run = stored.run
    row = run.encoder_tasks.index(stored.task)
    for name, entry in () if stored.is_turned_down else run.results().evaluations.items():
        lines, settings = [entry["untrained"], *entry["accuracy"]], entry["settings"]
        if row >= len(lines) or settings["method"] in ("attention", "head"):
            continue
        is_plain = name == settings["method"] or ("tasks" in entry and "," not in name)
        probe = captions.probe(settings) if is_plain else name
        tasks = entry.get("tasks", run.tasks)
        for task, start, own in zip(tasks, lines[0], lines[row], strict=True):
            if own is not None:
                data = run.plan.data.path or run.plan.data.name
                is_all = len(run.tasks) == 1 and not run.plan.scenario.is_open_ended
                title = data if is_all and "tasks" not in entry else task["name"]
                title = PurePath(title).name if title.startswith(("/", "gs://")) else title
                images = f"{title} ({settings['split']})"
                yield images, probe, "" if start is None else f"{start:.1f}", f"{own:.1f}"
