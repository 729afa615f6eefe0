"""A path in a bucket, whose calls either tell the truth or raise an `OSError`.

gcsfs takes any failure for "no folder", which would make good checkpoints look damaged, and its
`HttpError` is no `OSError`.
"""

import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, cast

from etils.epath import backend, gpath

from cssl_jax.errors import first_line

F = TypeVar("F", bound=Callable[..., Any])
PAUSES = (1.0, 5.0)  # Seconds between tries. gcsfs has by then repeated what it thinks is passing.


def _patient(call: F) -> F:
    @functools.wraps(call)
    def tried(path: os.PathLike, *arguments: Any, **named: Any) -> Any:
        for pause in [*PAUSES, None]:
            try:
                return call(path, *arguments, **named)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                raise
            except Exception as error:  # The client's errors have no common base.
                if pause is None:
                    raise OSError(f"Cannot reach {path}: {first_line(error)}") from error
                time.sleep(pause)

    return cast(F, tried)


class BucketPath(gpath.PosixGPath):
    stat = _patient(gpath.PosixGPath.stat)
    read_bytes = _patient(gpath.PosixGPath.read_bytes)
    write_bytes = _patient(gpath.PosixGPath.write_bytes)
    unlink = _patient(gpath.PosixGPath.unlink)
    rmtree = _patient(gpath.PosixGPath.rmtree)

    def exists(self) -> bool:
        return self._is_directory() is not None

    def is_dir(self) -> bool:
        return self._is_directory() is True

    def is_file(self) -> bool:
        return self._is_directory() is False

    @_patient
    def iterdir(self) -> Iterator[Self]:
        return iter([*super().iterdir()])

    def refresh(self) -> None:
        """Forgets the client's listings, which never expire, and so hide what others have done."""
        backend.fsspec_backend.fs(self).invalidate_cache()

    def _is_directory(self) -> bool | None:
        try:
            return bool(self.stat().is_directory)
        except FileNotFoundError:
            return None
