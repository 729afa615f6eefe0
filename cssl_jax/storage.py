"""Files that are written whole or not at all, and that carry a format version."""

import json
import os
from pathlib import Path
from typing import Any

from cssl_jax.errors import UserError

FORMAT_VERSION = 1


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged, or was not written by cssl-jax. "
            "Restore it from a copy, or choose another run directory."
        ) from error
    check_version(version, path)
    return content


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this cssl-jax reads up to "
            f"{FORMAT_VERSION}. Upgrade cssl-jax to open it."
        )
