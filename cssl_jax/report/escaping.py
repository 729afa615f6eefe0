"""Users' text, such as class names, kept as text in each format."""

import re

from cssl_jax.errors import printable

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


def for_csv(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking the cell for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def path_for_csv(path: object) -> str:
    """With ./ in the apostrophe's place, so that it still opens the file."""
    text = printable(path)
    return text if for_csv(text) == text else f"./{text}"


def for_markdown(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$:@]", lambda sign: f"&#{ord(sign[0])};", printable(text))


def for_latex(text: str) -> str:
    # A hyphen between two letters or digits forms no ligature.
    return re.sub(r"(?<=\w)\{-\}(?=\w)", "-", printable(text).translate(str.maketrans(_LATEX)))


def for_file_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-")
