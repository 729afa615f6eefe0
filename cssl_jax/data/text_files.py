"""The text of a file that a user wrote, whichever program saved it."""

import codecs
from pathlib import Path

from cssl_jax import paths
from cssl_jax.errors import UserError

MAX_BYTES = 500_000_000


def read(file: Path, notes: list[str] | None = None) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Given `notes` to say so in, also Windows-1252."""
    if paths.size_and_time(file)[0] > MAX_BYTES:
        raise UserError(f"{file} has more than {MAX_BYTES:,} bytes. List fewer images in it.")
    try:
        content, text = file.read_bytes(), "\0"
    except OSError as error:
        raise UserError(f"Cannot open {file}: {error.strerror or error}.") from error
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError:
        if notes is not None and not is_utf16:
            text = content.decode("cp1252", "replace").replace("\ufffd", "\0")
            notes.append(
                f"{file.name} is not UTF-8, and is read as Windows-1252. If the names look wrong, "
                "save it as UTF-8."
            )
    if "\0" in text:
        raise UserError(f"The text encoding of {file} is unknown. Save it as UTF-8.")
    return text.replace("\ufeff", "")  # Files joined with `cat` can have a mark on any line.
