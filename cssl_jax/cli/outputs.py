"""Where `--out` may write."""

import os
from pathlib import Path

from cssl_jax.errors import UserError, printable
from cssl_jax.system import formats, paths, storage


def check_out(path: str | Path, suffix: str) -> Path:
    """The file that `--out` names, once it is known that it can and may be written."""
    out = paths.locate(path)
    if out.is_dir():
        raise UserError(
            f"--out is the folder {printable(out)}. Give a file, such as "
            f"{printable(out / f'x{suffix}')}."
        )
    if out.suffix != suffix:
        raise UserError(f"--out is {printable(out)}. Give a name that ends in {suffix}.")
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
