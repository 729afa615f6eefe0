"""Scalars in TensorBoard's file format: a series of checksummed protocol buffers."""

import itertools
import math
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboardX.proto import event_pb2, summary_pb2

from cssl_jax import paths, storage

_PREFIX = "events.out.tfevents."
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def opening(step: int) -> bytes:
    """A file's start. It has a TensorBoard that is watching drop what it has from `step` on."""
    start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
    return _record(file_version="brain.Event:2") + _record(step=step, session_log=start)


def scalars(step: int, numbers: Mapping[str, float]) -> bytes:
    values = [summary_pb2.Summary.Value(tag=tag, simple_value=v) for tag, v in numbers.items()]
    return _record(step=step, summary=summary_pb2.Summary(value=values))


def read(content: bytes) -> Iterator[tuple[int, dict[str, float], int]]:
    """Each whole record's step and numbers, and the offset at which it ends."""
    end = 0
    while end + _LENGTH.size <= len(content):
        start = end + _LENGTH.size + _CHECKSUM.size
        stop = start + _LENGTH.unpack_from(content, end)[0]
        end = stop + _CHECKSUM.size
        if end > len(content) or content[stop:end] != _checksum(content[start:stop]):
            return
        event = event_pb2.Event.FromString(content[start:stop])
        yield event.step, {value.tag: value.simple_value for value in event.summary.value}, end


def _record(**fields: Any) -> bytes:
    body = event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()
    length = _LENGTH.pack(len(body))
    return length + _checksum(length) + body + _checksum(body)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return _CHECKSUM.pack((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def read_all(directory: Path) -> bytes:
    """The whole records of every file, oldest first."""
    return b"".join(_up_to(file.read_bytes(), math.inf) for file in _files(directory))


def curves(content: bytes) -> dict[str, dict[int, float]]:
    found: dict[str, dict[int, float]] = {}
    for step, numbers, _ in read(content):
        for name, value in numbers.items():
            found.setdefault(name, {})[step] = value
    return found


class Log:
    """Goes on from `step`. What an interrupted run logged after that is cut from its files."""

    def __init__(self, directory: Path, step: int) -> None:
        self._logged = set[tuple[int, str]]()  # At `step` itself.
        for file in _files(directory):
            if (kept := _up_to(content := file.read_bytes(), step)) != content:
                storage.write_bytes(file, kept)
            self._logged |= {
                (at, n) for at, numbers, _ in read(kept) if at == step for n in numbers
            }
        self._directory, self._step, self._content = directory, step, bytearray()
        self._file, self._written = self._new_file(), 0

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        if new := {name: v for name, v in numbers.items() if (step, name) not in self._logged}:
            if not self._content and not self._written:
                self._content += opening(self._step + 1)
            self._content += scalars(step, new)
            if not paths.is_remote(self._file):
                self.flush()

    def flush(self) -> None:
        if paths.is_remote(self._file):  # An object cannot be appended to.
            if len(self._content) > self._written:
                storage.write_bytes(self._file, bytes(self._content))
                self._written = len(self._content)
        elif self._content:
            self._directory.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as stream:
                self._written += stream.write(self._content)
            self._content.clear()

    def _new_file(self) -> Path:
        """TensorBoard reads files in the order of their names, and hosts' clocks may differ."""
        stamps = [int(file.name.split(".")[3]) + 1 for file in _files(self._directory)]
        return self._directory / f"{_PREFIX}{max([int(time.time()), *stamps])}.cssl-jax"


def _files(directory: Path) -> list[Path]:
    return [directory / name for name in storage.names(directory) if name.startswith(_PREFIX)]


def _up_to(content: bytes, last: float) -> bytes:
    kept = itertools.takewhile(lambda found: not found[1] or found[0] <= last, read(content))
    return content[: max((end for _, _, end in kept), default=0)]
