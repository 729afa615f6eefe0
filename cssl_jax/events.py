"""Scalars in TensorBoard's file format: a series of checksummed protocol buffers."""

import struct
import time
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
from tensorboardX.proto import event_pb2, summary_pb2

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
