"""A run's curves: `metrics.jsonl`, which is what we read, and the same for TensorBoard."""

import contextlib
import json
import struct
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event

from cssl_jax.system import formats, paths, storage

Row = dict[str, Any]  # `step`, and metrics by name.
_REWRITTEN = 10  # Rows. TensorBoard's writer lags, so a kill may have cost it the last few.


def read(run: Path) -> list[Row]:
    if not (run / formats.METRICS).exists():
        return list(_from_event_files(run / formats.TENSORBOARD))
    rows = []
    for line in (run / formats.METRICS).read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # A kill may have cut it off.
            rows.append(json.loads(line))
    return rows


class MetricsLog:
    """Goes on from `step`, without what a stopped run logged after that. It opens on first use."""

    def __init__(self, run: Path, step: int) -> None:
        self._run, self._closing = run, contextlib.ExitStack()
        self._kept = [row for row in read(run) if row["step"] <= step]
        self._logged = {(step, name) for row in self._kept if row["step"] == step for name in row}
        self._local = run
        self._writer: Any = None

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        if new := {name: v for name, v in metrics.items() if (step, name) not in self._logged}:
            if not self._writer:
                self._open(step)
            with (self._local / formats.METRICS).open("a") as file:
                file.write(_line({"step": step, **new}))
            self._add_events({"step": step, **new})

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()
        if self._local != self._run:
            storage.copy_files(storage.files_below(self._local), self._local, self._run)

    def close(self) -> None:
        with self._closing:
            if self._writer:
                self._writer.close()
            self.flush()

    def _open(self, step: int) -> None:
        if paths.is_remote(self._run):  # An object cannot be appended to.
            self._local = Path(self._closing.enter_context(tempfile.TemporaryDirectory()))
        storage.write_bytes(self._local / formats.METRICS, "".join(map(_line, self._kept)).encode())
        purge_step = min((row["step"] for row in self._kept[-_REWRITTEN:]), default=step)
        self._writer = SummaryWriter(
            str(self._local.resolve() / formats.TENSORBOARD),
            purge_step=purge_step,
            max_queue=0,  # With a bound, a writer that has met a full disk would block training.
            flush_secs=5,
            # Otherwise a start in the same second would overwrite the last one's file.
            filename_suffix=f".{len(storage.names(self._run / formats.TENSORBOARD)):06}",
        )
        for row in (row for row in self._kept if row["step"] >= purge_step):
            self._add_events(row)

    def _add_events(self, row: Row) -> None:
        for name in row.keys() - {"step"}:
            self._writer.add_scalar(name, row[name], row["step"])


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"


def _from_event_files(folder: Path) -> Iterator[Row]:
    """The first release's runs have only these. A record is a length, an event and checksums."""
    for name in (name for name in storage.names(folder) if name.startswith("events.out.tfevents.")):
        content, end = (folder / name).read_bytes(), 0
        with contextlib.suppress(struct.error, DecodeError):  # The end, perhaps cut off.
            while size := struct.unpack_from("<Q", content, end)[0]:
                body, end = struct.unpack_from(f"12x{size}s4x", content, end)[0], end + size + 16
                if values := (event := Event.FromString(body)).summary.value:
                    yield {"step": event.step, **{v.tag: v.simple_value for v in values}}
