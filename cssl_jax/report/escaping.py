"""Users' text, such as class names, kept as text in each format."""

import re
import unicodedata

_JOINERS = "\u200c\u200d"  # Invisible, but some scripts are spelt with them.
_LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    # Bare, these would form ligatures, or be read as an option of the `\\` before them.
    **{sign: f"{{{sign}}}" for sign in "[]*-`'"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
}


def printable(text: str) -> str:
    """With control characters, and the bytes of a file's name that are not UTF-8, spelt out."""

    def spell(char: str) -> str:
        if "\udc80" <= char <= "\udcff":
            return f"\\x{ord(char) - 0xDC00:02x}"
        is_shown = char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
        return char if is_shown else ascii(char)[1:-1]

    return "".join(map(spell, text))


def for_csv(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking the cell for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_latex(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def for_file_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-")
