"""The Rich console and the table style of all commands."""

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

LOG_LINE_WIDTH = 240


def create_console() -> Console:
    """Names and paths are never parsed as markup, and a log's lines are not wrapped."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = LOG_LINE_WIDTH
    return console


def print_message(message: str) -> None:
    create_console().print(message, soft_wrap=True)


def print_renderable(renderable: RenderableType) -> None:
    create_console().print(renderable)


def create_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table
