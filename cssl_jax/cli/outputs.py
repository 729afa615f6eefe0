"""Where `--out` may write, and tables that go there."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from cssl_jax.errors import UserError, printable
from cssl_jax.system import formats, paths, storage

SHOWN_ROWS = 200  # On the terminal.


def check_out(path: str | Path, *suffixes: str, inputs: Sequence[str] = ()) -> Path:
    """The file that `--out` names, once it is known that it can and may be written."""
    out, suffix = paths.locate(path), suffixes[0]
    if paths.absolute(out) in map(paths.absolute, inputs):
        raise UserError(f"--out is {printable(out)}, which is also to be read. Choose another.")
    if out.is_dir():
        raise UserError(
            f"--out is the folder {printable(out)}. Give a file, such as "
            f"{printable(out / f'x{suffix}')}."
        )
    if out.suffix not in suffixes:
        ends = " or ".join(suffixes)
        raise UserError(f"--out is {printable(out)}. Give a name that ends in {ends}.")
    for folder in paths.absolute(out).parents:
        if folder.name in formats.RUN_CONTENTS and (folder.parent / formats.CONFIG).exists():
            raise UserError(
                f"--out is in {printable(folder)}, among a run's own files. Choose another place."
            )
    trial = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        storage.write_bytes(trial, b"")
        trial.unlink()
    except OSError as error:
        raise UserError(
            f"Cannot write {printable(out)}: {error.strerror or error}. Choose another --out."
        ) from error
    return out


def write_csv(out: Path, rows: Iterable[Sequence[str]]) -> None:
    with storage.writing(out) as file:
        csv.writer(text := io.TextIOWrapper(file, "utf-8", newline="")).writerows(rows)
        text.detach()
