"""Finds the image files in a folder, in natural order, and passes over the clutter."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import Self

from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.images import formats
from cssl_jax.data.sources.listing import natural
from cssl_jax.data.sources.naming import companions
from cssl_jax.errors import UserError, printable
from cssl_jax.system import paths

_READ = {"avif", "bmp", "gif", "png", "webp", "tif", "tiff"}
_READ |= {"jfif", "jpe", "jpeg", "jpg", "pbm", "pgm", "pnm", "ppm"}
_READ_SINCE = {"heic", "heif", "hif", "dcm", "dicom", "ima"}  # Not by the first release.
_UNREAD = {"heic", "heif", "jp2", "jxl", "dng", "cr2", "cr3", "nef", "arw"}
# @eaDir holds a Synology's thumbnails.
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_CLUTTER_SINCE = {"#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "@__thumb", "RECYCLER"}
_CLUTTER_SINCE |= {"$Recycle.Bin", "Network Trash Folder", "Temporary Items", "@SynoResource"}
_USUAL = DataSettings()


@dataclasses.dataclass(frozen=True)
class Folder:
    """It is listed once, so all that is asked of it agrees, even while files arrive."""

    path: Path
    settings: DataSettings = _USUAL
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

    def files(self) -> list[str]:
        visible = (name for name, is_folder in self._entries if not is_folder)
        return [self.prefix + name for name in visible if not _is_hidden(name, self.settings)]

    def others(self, deep: bool = True) -> list[str]:
        """All that is no image. A hidden folder counts as one."""
        found = []
        for name, _ in self._entries:
            if name in self._all_folders:
                found += self._all_folders[name].others() if deep else []
            elif name not in self._images:
                found.append(self.prefix + name)
        return found

    def visible_others(self) -> list[str]:
        return [file for file in self.others() if not is_clutter(file, self.settings)]

    def images(self, deep: bool = False) -> list[str]:
        found = []
        for name, _ in self._entries:
            if name in self._images and name not in self._companions:
                found.append(self.prefix + name)
            elif deep and name in self._folders:
                found += self._folders[name].images(deep)
        return found

    def companions(self) -> list[str]:
        """The masks and their like below it, which `images` leaves out."""
        found = [self.prefix + name for name in self._images if name in self._companions]
        for name, folder in self._all_folders.items():
            found += folder.companions() + (folder.images(True) if name in self._companions else [])
        return found

    def companion_folders(self) -> list[str]:
        return [name for name in self._all_folders if name in self._companions]

    @functools.cached_property
    def has_images(self) -> bool:
        return bool(self.images()) or any(folder.has_images for folder in self.folders())

    @functools.cached_property
    def _images(self) -> dict[str, None]:
        names = (file.removeprefix(self.prefix) for file in self.files())
        return dict.fromkeys(n for n in names if is_image(n, self.settings) or self._is_dicom(n))

    def _is_dicom(self, name: str) -> bool:
        """Scanners write them without an extension, or named by numbers and dots."""
        if self.settings.is_first_release or paths.is_remote(self.path) or name == "DICOMDIR":
            return False
        if (suffix(name) or "0").isdecimal() and (self.path / name).is_file():
            with contextlib.suppress(OSError), (self.path / name).open("rb") as stream:
                return formats.is_dicom(stream.read(formats.HEAD))
        return False

    @functools.cached_property
    def _companions(self) -> set[str]:
        if self.settings.is_first_release or self.settings.companions == "keep":
            return set()
        found, folders = companions.among_files([*self._images]), self._all_folders

        def example(name: str) -> Path | None:
            first = folders[name].images(deep=True)[:1]
            return self.path / first[0].removeprefix(self.prefix) if first else None

        if self.settings.labels != "folders":
            filled = [name for name, folder in folders.items() if folder.has_images]
            found |= companions.among_folders(filled, bool(self._images), example)
        return found

    @functools.cached_property
    def _folders(self) -> dict[str, Self]:
        return {
            name: own for name, own in self._all_folders.items() if name not in self._companions
        }

    @functools.cached_property
    def _all_folders(self) -> dict[str, Self]:
        real, found = paths.absolute(self.path), {}
        if real in self.above:
            raise UserError(
                f"{printable(self.path)} is a link to a folder that holds it. Remove the link."
            )
        for name, is_folder in self._entries:
            if is_folder and not _is_hidden(name, self.settings):
                prefix, above = f"{self.prefix}{name}/", (*self.above, real)
                found[name] = type(self)(self.path / name, self.settings, prefix, above)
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


def is_clutter(path: str, settings: DataSettings = _USUAL) -> bool:
    """Whether a system or a tool left the file there. Users keep data under `.cache` too."""
    *above, name = path.split("/")
    kept = (part for part in above if part == ".ipynb_checkpoints" or not part.startswith("."))
    return any(_is_hidden(part, settings) for part in [*kept, name])


def is_image(name: str, settings: DataSettings = _USUAL) -> bool:
    return suffix(name) in _READ or (suffix(name) in _READ_SINCE and not settings.is_first_release)


def is_unread_photo(name: str) -> bool:
    return suffix(name) in _UNREAD


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _is_hidden(name: str, settings: DataSettings) -> bool:
    is_new = name in _CLUTTER_SINCE and not settings.is_first_release
    return name.startswith(".") or name in _CLUTTER or is_new
