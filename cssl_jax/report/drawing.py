"""Turns a figure into a file's bytes, whatever the caller's own matplotlib settings are."""

import functools
import io
from collections.abc import Callable

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure

from cssl_jax.errors import printable

CREATOR = "cssl-jax report"
DPI = 200

_METADATA: dict = {"pdf": {"Creator": CREATOR, "CreationDate": None}, "png": {"Software": CREATOR}}
_STYLE = {
    "text.parse_math": False,  # A class may be named "$5".
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "figure.constrained_layout.use": True,
}
_CJK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Source Han Sans", "WenQuanYi Micro Hei"),
    *("Droid Sans Fallback", "Hiragino Sans", "Microsoft YaHei", "Arial Unicode MS"),
)


def render(draw: Callable[[], Figure], kind: str) -> bytes:
    content = io.BytesIO()
    with matplotlib.style.context(["default", {**_STYLE, "font.family": list(_fonts())}]):
        draw().savefig(content, format=kind, dpi=DPI, metadata=_METADATA[kind])
    return content.getvalue()


def label(text: str, limit: int) -> str:
    """A user's text, cut to `limit`. A character that no font has is spelt out, and not a box."""
    known = _fonts().values()
    text = "".join(
        char if any(ord(char) in codes for codes in known) else ascii(char)[1:-1]
        for char in printable(text)
    )
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


@functools.cache
def _fonts() -> dict[str, frozenset[int]]:
    """The characters of matplotlib's own font, and of those installed that stand in for it."""
    installed = font_manager.get_font_names()
    names = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    files = {n: font_manager.findfont(font_manager.FontProperties(family=[n])) for n in names}
    return {name: frozenset(font_manager.get_font(f).get_charmap()) for name, f in files.items()}
