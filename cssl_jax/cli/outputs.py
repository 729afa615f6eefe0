"""What `--out` may replace: only what the same command wrote, and nobody has edited since."""

import contextlib
import csv
import dataclasses
import hashlib
import io
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from cssl_jax.errors import UserError, printable, some
from cssl_jax.report.escaping import path_for_csv
from cssl_jax.system import formats, locks, paths, storage

SHOWN_ROWS = 200  # On the terminal, where there is no `--out`.


@dataclasses.dataclass(frozen=True)
class Output:
    """A file or a folder. A hidden file has the checksums of what was written there."""

    path: Path
    command: str
    overwrite: bool
    place: Path  # The file, or a name in the folder. The hidden files lie beside it.

    def lock(self) -> contextlib.AbstractContextManager:
        """Commands with the same `--out` take turns."""
        return locks.lock(self.place.parent, self.place.name)

    def refuse(self, reason: str, remedy: str = "Choose another --out") -> None:
        if not self.overwrite:
            raise UserError(f"{reason}\n{remedy}, or pass --overwrite.")

    def check(self, *files: Path) -> None:
        if self.overwrite:
            return
        written = self._written()
        for file in files:
            if has_content(file) and self._line(file) not in written:
                self.refuse(
                    f"{printable(file)} has been edited, or is not known to be from `cssl-jax "
                    f"{self.command}`, so it is not replaced."
                )

    def check_csv(self, images: Iterable[str]) -> None:
        """Its first column has the images that it is about, and these are the next ones."""
        self.check(self.path)
        if has_content(self.path) and not self.overwrite:
            kept = {"path", "query", *map(path_for_csv, images)}
            with self.path.open("r") as text:
                others = {row[0] for row in csv.reader(text)} - kept
            self.check_rows([name for name in sorted(others) if not _is_there(name)])

    def check_rows(self, lost: Sequence[str], remedy: str = "Choose another --out") -> None:
        if lost:
            self.refuse(
                f"{printable(self.path)} has rows that could not be computed again, since their "
                f"images are gone or have changed: {some(lost, 3)}.",
                remedy,
            )

    def write(self, files: Mapping[Path, bytes]) -> None:
        with self.lock():
            self.check(*files)
            for file in [*files][1:]:  # If this is stopped, no new file stands beside an old one.
                file.unlink(missing_ok=True)
            for file, content in files.items():
                with self._writing(file) as stream:
                    stream.write(content)

    def write_csv(self, rows: Iterable[Sequence[str]]) -> None:
        with self.lock():
            self.check(self.path)
            with self._writing(self.path) as file:
                text = io.TextIOWrapper(file, "utf-8", newline="")
                csv.writer(text).writerows(rows)
                text.detach()

    @contextlib.contextmanager
    def _writing(self, file: Path) -> Iterator[IO[bytes]]:
        with storage.writing(file) as stream:
            yield stream
        line = self._line(file)
        others = [each for each in self._written() if each[64:] != line[64:]]
        storage.write_bytes(self._record, "\n".join([*others, line]).encode())

    @property
    def _record(self) -> Path:
        return self.place.parent / formats.written_name(self.place.name)

    def _written(self) -> list[str]:
        return self._record.read_bytes().decode().split("\n") if self._record.exists() else []

    def _line(self, file: Path) -> str:
        with file.open("rb") as stream:
            checksum = hashlib.file_digest(stream, "sha256").hexdigest()
        return f"{checksum} {self.command} {printable(file.name)}"


def has_content(file: Path) -> bool:
    return file.is_file() and paths.stamp(file)[0] > 0


def _is_there(image: str) -> bool:
    """Whether its file is, or its shard."""
    path = paths.locate(image)
    return any(each.is_file() for each in [path, *path.parents])


def open_out(
    path: str | Path, command: str, overwrite: bool, *suffixes: str, inputs: Sequence[str] = ()
) -> Output:
    """What `--out` names, if it can be written. Without `suffixes` it is a folder."""
    out = paths.locate(path)
    if paths.absolute(out) in map(paths.absolute, inputs):
        raise UserError(f"--out is {printable(out)}, which is also to be read. Choose another.")
    if suffixes and (out.is_dir() or out.suffix.lower() not in suffixes):
        ends = " or ".join(suffixes)
        raise UserError(f"--out is {printable(out)}. Give a file whose name ends in {ends}.")
    place = out if suffixes else out / "files"
    trial = place.parent / f".{place.name}.{secrets.token_hex(4)}"
    for folder in paths.absolute(trial).parents:
        if folder.name in formats.RUN_CONTENTS and (folder.parent / formats.CONFIG).exists():
            raise UserError(
                f"--out is in {printable(folder)}, among a run's own files. Choose another place."
            )
    try:
        storage.write_bytes(trial, b"")
        trial.unlink()
    except OSError as error:
        raise UserError(
            f"Cannot write {printable(out)}: {error.strerror or error}. Choose another --out."
        ) from error
    return Output(out, command, overwrite, place)
