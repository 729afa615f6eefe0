"""The text of a file that a user wrote, whichever program saved it."""

from pathlib import Path

from bs4.dammit import UnicodeDammit

from cssl_jax.errors import UserError, printable
from cssl_jax.system import paths

MAX_BYTES = 500_000_000


def read(file: Path, notes: list[str] | None = None) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Given `notes` to say so in, also Windows-1252."""
    if paths.size_and_time(file)[0] > MAX_BYTES:
        raise UserError(
            f"{printable(file)} has more than {MAX_BYTES:,} bytes. List fewer images in it."
        )
    if not (content := file.read_bytes()):
        return ""
    # It tries them in order. A statistical detector takes some valid UTF-8 for Windows-1252.
    found = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding
    accepted = ("utf-8", "utf-16le", "utf-16be", *([] if notes is None else ["cp1252"]))
    if text and (encoding not in accepted or found.contains_replacement_characters or "\0" in text):
        raise UserError(f"The text encoding of {printable(file)} is unknown. Save it as UTF-8.")
    if notes is not None and encoding == "cp1252":
        notes.append(
            f"{file.name} is not UTF-8, and is read as Windows-1252. If the names look wrong, "
            "save it as UTF-8."
        )
    return text.replace("\ufeff", "")  # Files joined with `cat` can have a mark on any line.
