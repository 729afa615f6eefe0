"""`cssl-jax report`."""

from collections.abc import Sequence

from cssl_jax.cli import tables
from cssl_jax.errors import printable
from cssl_jax.system import paths, process


def report(runs: Sequence[str], out: str, figures: str = "png") -> str:
    from cssl_jax.report import files  # Matplotlib is slow to import.

    process.leave_accelerator()
    made, written = files.write([paths.locate(run) for run in runs], paths.locate(out), figures)
    lines = []
    for table in made.summaries:
        lines += [printable(table.title), *tables.lines(table.texts()), ""]
    return "\n".join([*lines, *map(printable, [*made.notes, written])])
