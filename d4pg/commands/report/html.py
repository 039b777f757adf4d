"""The report's building blocks. Every text that goes in is escaped, so a user's names stay text."""

import base64
import io
import warnings
from collections.abc import Iterable
from html import escape

from matplotlib.figure import Figure

from d4pg.control.signoff.tables import Table
from d4pg.control.signoff.verdict import Verdict

SIGNATURE = '<meta name="generator" content="d4pg report">'  # tells a report from a file that must not be replaced
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem; margin: 1.6rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h1 { margin: 0; font-size: 1.7rem }
h2 { margin: 1.5rem 0 .1rem; font-size: 1.2rem; break-after: avoid }
img { width: 100%; display: block; break-inside: avoid }
.quiet { color: #556070; margin: .2rem 0 .5rem; font-size: .88rem }
h2 + .quiet { break-after: avoid }
.good, .plain, .caution, .bad { border-left: 6px solid; padding: .5rem .9rem; margin: .5rem 0; break-inside: avoid;
                                print-color-adjust: exact }
.good { border-color: #00875f; background: #e8f6f0 }
.plain { border-color: #7a8594; background: #f2f4f7 }
.caution { border-color: #d99400; background: #fff6e0 }
.bad { border-color: #c43d00; background: #fdeee6 }
.verdict p { font-size: 1.2rem; padding: .8rem 1rem }
.table { overflow-x: auto; margin: .4rem 0 .9rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td, th { text-align: left; padding: .2rem 1rem .2rem 0; border-bottom: 1px solid #e0e4ea; vertical-align: top }
th { border-color: #7a8594; vertical-align: bottom }
tr { break-inside: avoid }
.figures :is(td, th):not(:first-child) { text-align: right; padding: .2rem 0 .2rem 1.2rem }
.figures td:not(:first-child) { white-space: nowrap }
.figures { break-inside: avoid }
.settings td { overflow-wrap: anywhere } .settings td:first-child { width: 18rem }
summary { cursor: pointer }
@page { margin: 15mm }
@media print { html { font-size: 12px } body { font-size: 1rem; margin: 0; padding: 0 } details { display: none }
               .table { overflow: visible } .figures td:not(:first-child) { white-space: normal } }
"""


def page(title: str, parts: Iterable[str]) -> str:
    body = "\n".join(parts)
    return (
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">{SIGNATURE}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>\n{body}\n</body></html>\n"
    )


def heading(title: str, explanation: str) -> str:
    return f"<h2>{escape(title)}</h2>{paragraph(explanation, 'quiet')}"


def paragraph(text: str, style: str) -> str:
    """`style` is "quiet", or the grade of a verdict."""
    return f'<p class="{style}">{escape(text)}</p>'


def verdict_box(verdict: Verdict) -> str:
    text = f"<strong>{escape(verdict.headline)}:</strong> {_typeset(verdict.reasons)}"
    return f'<section class="verdict" aria-label="Verdict"><p class="{verdict.grade}">{text}</p></section>'


def table(content: Table, style: str = "figures") -> str:
    show = _typeset if style == "figures" else escape

    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{show(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(row("td", cells) for cells in content.rows)
    return f'<div class="table {style}"><table><thead>{row("th", content.header)}</thead>{rows}</table></div>'


def _typeset(text: str) -> str:
    return escape(text).replace("+/-", "\N{PLUS-MINUS SIGN}")


def folded(title: str, html: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{html}</details>"


def image(figure: Figure, description: str) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Matplotlib warns of letters that the font lacks
        figure.savefig(picture, format="png", dpi=150)
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'
