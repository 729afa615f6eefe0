"""A folder that only the first host touches, and that looks the same to every host.

So the hosts need no common file system, and none acts on a stale view of one.
"""

import dataclasses
from pathlib import Path
from typing import Any

from cssl_jax.system import hosts, storage


@dataclasses.dataclass(frozen=True)
class SharedFolder:
    path: Path

    def has(self, name: str) -> bool:
        return hosts.from_first((self.path / name).exists)

    def names(self, folder: str) -> list[str]:
        return hosts.from_first(lambda: storage.names(self.path / folder))

    def read(self, name: str) -> bytes:
        return hosts.from_first((self.path / name).read_bytes)

    def write(self, name: str, content: bytes) -> None:
        hosts.from_first(lambda: storage.write_bytes(self.path / name, content))

    def remove(self, name: str) -> None:
        hosts.from_first(lambda: storage.remove(self.path / name))

    def move(self, name: str, to: str) -> None:
        hosts.from_first(lambda: storage.move(self.path / name, self.path / to))

    def read_json(self, name: str) -> dict[str, Any]:
        return storage.from_json(self.read(name), self.path / name)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        """Only if it changes, so that a finished run may lie on a read-only disk."""
        text, file = storage.to_json(content), self.path / name
        if not hosts.from_first(lambda: file.exists() and file.read_bytes() == text):
            self.write(name, text)
