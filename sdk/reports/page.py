"""A self-contained HTML page of paragraphs, tables and figures. All text is escaped."""

import base64
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from matplotlib.figure import Figure

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.common.reports import Table
from edgecal.sdk.reports.plots import as_svg


@dataclass(frozen=True)
class Callout:
    """The sentences that matter most."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Plots:
    """Small figures of one plot each, which stand side by side or, on a phone, one under another."""

    title: str
    caption: str
    figures: Sequence[Figure]


@dataclass(frozen=True)
class Glossary:
    terms: Mapping[str, str]


@dataclass(frozen=True)
class Section:
    title: str
    blocks: "Sequence[Block]"
    folded: bool = False


Block = str | Table | tuple[str, Figure] | Callout | Plots | Glossary | Section

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2126; background: #fff;
  max-width: 68rem; margin: 1.5rem auto; padding: 0 .8rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; line-height: 1.25 }
h2, summary { font-size: 1.2rem; font-weight: 700; margin: 2rem 0 .5rem }
h3 { font-size: 1rem; margin: 1.4rem 0 .4rem }
summary { cursor: pointer }
p, dl { max-width: 46rem }
dt { font-weight: 700; margin-top: .6rem }
dd { margin: 0 }
img { max-width: 100% }
.callout { background: #eef4fa; border-left: .3rem solid #1769aa; padding: .1rem .9rem; max-width: 46rem }
.callout p:first-child { font-weight: 700 }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); gap: .6rem }
.plots img { width: 100%; max-width: 26rem }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #dde1e5; vertical-align: top }
th:first-child, td:first-child { text-align: left; padding-left: 0;
  overflow-wrap: anywhere; min-width: 5.4rem }
@media (max-width: 32rem) { table { width: 100%; font-size: 14px }
  th { font-size: 12px } th, td { padding: .25rem 0 .25rem .25rem } }
"""


def write_page(path: PathLike, title: str, blocks: Iterable[Block]) -> None:
    head = f"{kinds.REPORT_START}><title>{escape(title)}</title><style>{_STYLE}</style>{_tag('h1', title)}"
    page = "\n".join([head, *(_html(block, "h2") for block in blocks), "</html>"])
    as_output(path, kinds.REPORT).write(page.encode(errors="replace"))


def _html(block: Block, heading: str) -> str:
    if isinstance(block, str):
        return _tag("p", block)
    if isinstance(block, Callout):
        return f'<div class="callout">{"".join(_tag("p", line) for line in block.lines)}</div>'
    if isinstance(block, Glossary):
        return (
            f"<dl>{''.join(_tag('dt', term) + _tag('dd', text) for term, text in block.terms.items())}</dl>"
        )
    if isinstance(block, Table):
        return _tag(heading, block.title) + _table(block)
    if isinstance(block, Section):
        body = "\n".join(_html(inner, "h3") for inner in block.blocks)
        if block.folded:
            return f"<details>{_tag('summary', block.title)}{body}</details>"
        return _tag(heading, block.title) + body
    if isinstance(block, Plots):
        pictures = "".join(_picture(figure, block.title) for figure in block.figures)
        return f'{_tag(heading, block.title)}{_tag("p", block.caption)}<div class="plots">{pictures}</div>'
    title, figure = block
    return _tag(heading, title) + _picture(figure, title)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _table(table: Table) -> str:
    def cell(text: str) -> str:
        # In a narrow column, a figure breaks before its interval and not within it.
        return _tag("td", text).replace("± ", "±&nbsp;").replace(" / ", "&nbsp;/&nbsp;")

    header = "".join(_tag("th", column) for column in table.columns)
    body = "".join(f"<tr>{_tag('td', row[0])}{''.join(map(cell, row[1:]))}</tr>" for row in table.rows)
    return f'<div class="table"><table><tr>{header}</tr>{body}</table></div>'


def _picture(figure: Figure, title: str) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture = base64.b64encode(as_svg(figure)).decode()
    return f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{picture}">'
