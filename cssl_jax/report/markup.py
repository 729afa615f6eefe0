"""Pieces of HTML. Each function escapes the text that it is given."""

import base64
import io
from collections.abc import Iterable, Sequence

from PIL import Image

from cssl_jax.report.drawing import CREATOR, DPI
from cssl_jax.report.escaping import for_html
from cssl_jax.report.measures import Matrix
from cssl_jax.report.samples import Picture, Sheet
from cssl_jax.report.tables import Mean, words

START = f'<!doctype html>\n<html lang="en"><head><meta name="generator" content="{CREATOR}">'

_PIXELS_PER_INCH = 120
_LARGEST_PICTURE = 176
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem; margin-bottom: .3rem }
h2 { font-size: 1.3rem; margin-top: 2.8rem; padding-bottom: .2rem; border-bottom: 2px solid }
h3 { font-size: 1.05rem; margin: 1.8rem 0 .3rem }
p, figcaption { color: #55606e; margin: .4rem 0 }
a { color: #17609c }
.note { color: inherit; background: #fff6dd; border-left: 4px solid #e0a800; padding: .4rem .8rem }
figure { margin: 1rem 0 }
figure img { max-width: 100%; height: auto }
summary { cursor: pointer; margin: .8rem 0; color: #17609c }
.scroll { overflow-x: auto; margin: .6rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25rem .7rem; text-align: right; white-space: nowrap }
thead th { border-bottom: 1px solid #1c2430; vertical-align: bottom; white-space: normal }
tbody tr { border-bottom: 1px solid #e3e7ec }
tbody th { font-weight: normal; min-width: 7rem }
tbody th, .words td, .words th { text-align: left; white-space: normal; overflow-wrap: anywhere }
thead th:first-child { text-align: left }
.words thead th { white-space: nowrap }
.ahead { font-style: italic }
.own { font-weight: bold }
.sheet tr, .sheet thead th { border: 0; font-weight: normal }
.sheet td, .sheet thead th { padding: 2px 3px; text-align: center; font-size: 12px }
.sheet td { vertical-align: top }
.sheet td { max-width: 88px; overflow: hidden; text-overflow: ellipsis }
.sheet td:first-child, .sheet thead th:first-child { padding-right: 18px; text-align: center }
.sheet img { display: block; width: 88px; border-bottom: 5px solid transparent }
.sheet .small { image-rendering: pixelated }
.sheet .right { border-color: #1f77b4 }
"""


def document(title: str, parts: Iterable[str]) -> bytes:
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
    )
    lines = [START + head, tag("title", title), f"<style>{_STYLE}</style></head><body>"]
    return "\n".join([*lines, tag("h1", title), *parts, "</body></html>\n"]).encode()


def tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{f'{name} {attributes}'.strip()}>{for_html(text)}</{name}>"


def note(text: str) -> str:
    return tag("p", text, 'class="note"')


def folded(summary: str, content: str) -> str:
    return f"<details>{tag('summary', summary)}{content}</details>"


def table(lines: Sequence[Sequence[str]], kind: str = "numbers") -> str:
    rows = [[tag("th", first), *(tag("td", text) for text in rest)] for first, *rest in lines[1:]]
    return _table([tag("th", text) for text in lines[0]], rows, kind)


def matrix(matrix: Matrix) -> str:
    values = [cell.value for row in matrix.cells for cell in row if cell]
    low, span = min(values), max(values) - min(values)

    def cell(mean: Mean | None, t: int, i: int) -> str:
        kind = "own" if t and i in matrix.trained[t] and i not in matrix.trained[t - 1] else ""
        kind = "" if matrix.is_transfer else kind if i in matrix.trained[t] else "ahead"
        shade = 0.05 + 0.5 * (mean.value - low) / (span or 1) if mean else 0
        style = f'class="{kind}" style="background: rgba(49, 130, 189, {shade:.2f})"'
        return tag("td", words(mean, matrix.n), style)

    with_mean = len(matrix.names) > 1
    heading = [
        tag("th", name if matrix.is_transfer else f"task {i}", f'title="{for_html(name)}"')
        for i, name in enumerate(matrix.names)
    ]
    rows = [
        [tag("th", matrix.times[t]), *(cell(mean, t, i) for i, mean in enumerate(row))]
        + [tag("td", words(matrix.means[t], matrix.n))] * with_mean
        for t, row in enumerate(matrix.cells)
        if any(row)
    ]
    return _table([tag("th", ""), *heading] + [tag("th", "mean")] * with_mean, rows, "matrix")


def figure(png: bytes, about: str) -> str:
    width = Image.open(io.BytesIO(png)).width * _PIXELS_PER_INCH // DPI
    image = f'<img src="{_address(png, "png")}" width="{width}" alt="{for_html(about)}">'
    return f"<figure>{image}{tag('figcaption', about)}</figure>"


def sheet(sheet: Sheet) -> str:
    rows = [[_picture(picture) for picture in row] for row in sheet.rows]
    return tag("p", sheet.about) + _table([tag("th", c) for c in sheet.columns], rows, "sheet")


def _picture(picture: Picture) -> str:
    image, content = Image.fromarray(picture.pixels), io.BytesIO()
    image.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
    is_small, caption = image.width <= 64, for_html(picture.caption)
    kind = "png" if is_small else "jpeg"
    image.save(content, kind, quality=85)
    classes = " ".join(["small"] * is_small + ["right"] * bool(picture.is_right))
    source = _address(content.getvalue(), kind)
    return f'<td title="{caption}"><img class="{classes}" src="{source}" alt="">{caption}</td>'


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> str:
    body = "\n".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return (
        f'<div class="scroll"><table class="{kind}"><thead><tr>{"".join(heading)}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
