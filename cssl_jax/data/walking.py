"""Finds the image files in a folder, in natural order, and passes over the clutter."""

import dataclasses
import os
from pathlib import Path
from typing import Self

from cssl_jax import paths
from cssl_jax.data.files import natural
from cssl_jax.errors import UserError

_READ = {"avif", "bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff"}
_READ |= {"webp"}
_UNREAD = {"heic", "heif", "jxl", "dng", "cr2", "cr3", "nef", "arw"}
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}  # @eaDir holds a Synology's thumbnails.


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path
    prefix: str = ""  # The path from where the walk began, with a closing slash.
    above: tuple[Path, ...] = ()

    @property
    def name(self) -> str:
        return self.path.name

    def folders(self) -> list[Self]:
        return [self._child(name) for name, is_folder in self._entries() if is_folder]

    def files(self, deep: bool = False) -> list[str]:
        found = []
        for name, is_folder in self._entries():
            if not is_folder:
                found.append(self.prefix + name)
            elif deep:
                found += self._child(name).files(deep)
        return found

    def images(self, deep: bool = False) -> list[str]:
        return [file for file in self.files(deep) if is_image(file)]

    def has_images(self) -> bool:
        return bool(self.images()) or any(folder.has_images() for folder in self.folders())

    def _child(self, name: str) -> Self:
        path, above = self.path / name, (*self.above, paths.absolute(self.path))
        if paths.absolute(path) in above:
            raise UserError(f"{path} is a link to a folder that holds it. Remove the link.")
        return type(self)(path, f"{self.prefix}{name}/", above)

    def _entries(self) -> list[tuple[str, bool]]:
        if paths.is_remote(self.path):  # Asking about each image would take a request.
            found = [(e.name, not is_image(e.name) and e.is_dir()) for e in self.path.iterdir()]
        else:
            with os.scandir(self.path) as entries:
                found = [(entry.name, entry.is_dir()) for entry in entries]
        visible = [e for e in found if not e[0].startswith(".") and e[0] not in _CLUTTER]
        return sorted(visible, key=lambda entry: natural(entry[0]))


def is_image(name: str) -> bool:
    return suffix(name) in _READ


def is_unread_photo(name: str) -> bool:
    return suffix(name) in _UNREAD


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""
