"""What a reporting call returns: figures for programs and the same as text for people."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(10), *range(11, 32), *range(127, 160))}


@dataclass(frozen=True)
class Table:
    """Plain text cells. Nothing in them is markup, so class and file names are safe."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


Block = Table | str


class Result(Protocol):
    """What a public call returns: a typed object, which a function of its own renders as blocks."""

    @property
    def data(self) -> dict[str, Any]:
        """What `--json` prints."""


def print_blocks(blocks: Iterable[Block]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as Grid

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200

    def plain(text: str) -> str:
        """A name may hold terminal codes, or letters that this terminal lacks."""
        return text.translate(_CONTROLS).encode(console.encoding, "backslashreplace").decode(console.encoding)

    for block in blocks:
        if isinstance(block, str):
            console.print(plain(block), soft_wrap=True)
            continue
        grid = Grid(box=box.SIMPLE_HEAD, show_header=any(block.columns), show_edge=False)
        for column in block.columns:
            grid.add_column(plain(column), overflow="fold")
        for row in block.rows:
            grid.add_row(*map(plain, row))
        console.print(plain(block.title), style="bold", soft_wrap=True)
        console.print(grid, "")


def with_progress(items: Iterable[Item], label: str, total: int | None, show: bool = True) -> Iterator[Item]:
    """Yield `items` under a progress bar on standard error, if that is a terminal."""
    if not (show and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=escape(label))
