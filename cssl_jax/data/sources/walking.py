"""Finds the image files in a folder, in natural order, and passes over the clutter."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Self

from cssl_jax.data.sources.listing import natural
from cssl_jax.errors import UserError, printable
from cssl_jax.system import paths

_READ = {"avif", "bmp", "gif", "png", "webp", "tif", "tiff"}
_READ |= {"jfif", "jpe", "jpeg", "jpg", "pbm", "pgm", "pnm", "ppm"}
_UNREAD = {"heic", "heif", "jp2", "jxl", "dng", "cr2", "cr3", "nef", "arw"}
# @eaDir holds a Synology's thumbnails.
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


@dataclasses.dataclass(frozen=True)
class Folder:
    """It is listed once, so all that is asked of it agrees, even while files arrive."""

    path: Path
    prefix: str = ""  # The path from where the walk began, with a closing slash.
    above: tuple[Path, ...] = ()

    @property
    def name(self) -> str:
        return self.path.name

    def as_root(self) -> Self:
        """The same folder, with paths that start at it."""
        return dataclasses.replace(self, prefix="")

    def folders(self) -> list[Self]:
        return list(self._folders.values())

    def filled(self) -> list[Self]:
        return [folder for folder in self.folders() if folder.has_images]

    def files(self, deep: bool = False) -> list[str]:
        found = []
        for name, is_folder in self._entries:
            if not is_folder and not _is_hidden(name):
                found.append(self.prefix + name)
            elif deep and name in self._folders:
                found += self._folders[name].files(deep)
        return found

    def others(self, deep: bool = True) -> list[str]:
        """All that is no image. A hidden folder counts as one."""
        found = []
        for name, _ in self._entries:
            if name in self._folders:
                found += self._folders[name].others() if deep else []
            elif _is_hidden(name) or not is_image(name):
                found.append(self.prefix + name)
        return found

    def images(self, deep: bool = False) -> list[str]:
        return [file for file in self.files(deep) if is_image(file)]

    @functools.cached_property
    def has_images(self) -> bool:
        return bool(self.images()) or any(folder.has_images for folder in self.folders())

    @functools.cached_property
    def _folders(self) -> dict[str, Self]:
        real, found = paths.absolute(self.path), {}
        if real in self.above:
            raise UserError(
                f"{printable(self.path)} is a link to a folder that holds it. Remove the link."
            )
        for name, is_folder in self._entries:
            if is_folder and not _is_hidden(name):
                prefix = f"{self.prefix}{name}/"
                found[name] = type(self)(self.path / name, prefix, (*self.above, real))
        return found

    @functools.cached_property
    def _entries(self) -> list[tuple[str, bool]]:
        try:
            if paths.is_remote(self.path):  # Asking about each image would take a request.
                found = [(e.name, not is_image(e.name) and e.is_dir()) for e in self.path.iterdir()]
            else:
                with os.scandir(self.path) as entries:
                    found = [(entry.name, entry.is_dir()) for entry in entries]
        except OSError as error:
            raise UserError(
                f"Cannot list {printable(self.path)}: {error}. Make it readable, or move it away."
            ) from error
        return sorted(found, key=lambda entry: natural(entry[0]))


def is_clutter(path: str) -> bool:
    """Whether a system or a tool left the file there. Users keep data under `.cache` too."""
    *above, name = path.split("/")
    return _is_hidden(name) or not {*_CLUTTER, ".ipynb_checkpoints"}.isdisjoint(above)


def is_image(name: str) -> bool:
    return suffix(name) in _READ


def is_unread_photo(name: str) -> bool:
    return suffix(name) in _UNREAD


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER
