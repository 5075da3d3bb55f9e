"""A self-contained HTML page of paragraphs, tables and figures. All text is escaped."""

import base64
import warnings
from collections.abc import Iterable
from html import escape

from matplotlib.figure import Figure

from edgecal.runtime.common import kinds
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import as_output
from edgecal.runtime.common.reports import Table
from edgecal.sdk.reports.plots import as_svg

Block = str | Table | tuple[str, Figure]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2126;
  max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #dde1e5 }
th:first-child, td:first-child { text-align: left }
"""


def write_page(path: PathLike, title: str, blocks: Iterable[Block]) -> None:
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>"
    )
    as_output(path, kinds.REPORT).write(
        "\n".join([head, *map(_html, blocks), "</html>"]).encode(errors="replace")
    )


def _html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    if isinstance(block, Table):
        rows = [("th", block.columns), *(("td", row) for row in block.rows)]
        lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) for tag, cells in rows)
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"<h2>{escape(block.title)}</h2><div><table>{body}</table></div>"
    title, figure = block
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture = base64.b64encode(as_svg(figure)).decode()
    return f'<h2>{escape(title)}</h2><img alt="{escape(title)}" src="data:image/svg+xml;base64,{picture}">'
