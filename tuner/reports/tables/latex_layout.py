"""A table's font size, column widths and page breaks, for a text width of 5.5 inches.

Lengths are in TeX points. The layout is computed here so that the LaTeX needs only `booktabs`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.reports.tables.latex_text import count_lines, measure_longest_fragment, measure_text
from tuner.reports.tables.table import Cell, Table

TEXT_WIDTH = 5.5 * 72.27
# The text height of the class `article` is 550 pt.
PAGE_HEIGHT = 535
COLUMN_GAP = 7
LINE_SPACING = 1.2
# The size of deviations and details, relative to the table's font size.
DETAIL_SCALE = 0.8
# Computer Modern's digits are wider by this factor in bold, and at the size of details.
BOLD_SCALE, DETAIL_WIDTH_SCALE = 1.16, 1.15 * DETAIL_SCALE
# A line of details is raised by this much.
DETAIL_RAISE = 2
SUPERSCRIPT_WIDTH = 0.5
RULE_HEIGHT = 6
# A tabular's three rules, and the space below it.
FRAME_HEIGHT = 28
CAPTION_FONT_SIZE, CAPTION_MARGIN = 11, 25
# A text wraps to about this many lines, within these widths in em, before columns are split off.
MAX_LINE_COUNT = 5
MIN_WRAPPED_WIDTH, MAX_WRAPPED_WIDTH = 7.5, 20


class Style(NamedTuple):
    font_size: int
    # Whether all labels but the last are headings above their rows, instead of columns.
    has_headings: bool = False
    # Whether a standard deviation is below its mean.
    is_stacked: bool = False


# The first that fits is used. If none does, the columns are split over several tabulars.
STYLES = (Style(9), Style(8), Style(8, has_headings=True), Style(8, True, is_stacked=True))
SPLIT_STYLE = Style(8, has_headings=True)


@dataclass(frozen=True)
class Column:
    """A label column has text cells. `cells` has one for each row of the table."""

    header: str
    cells: Sequence[Cell]
    is_left_aligned: bool
    min_width: float
    # The width at which no cell wraps, and that at which the header does not either.
    cell_width: float
    full_width: float


class Block(NamedTuple):
    """One tabular."""

    columns: Sequence[Column]
    widths: Sequence[float]
    row_indices: range


class Layout:
    def __init__(self, table: Table) -> None:
        self.table, self.seed_count = table, table.seed_count
        # A leading label that all rows share, such as the study's name, moves to the caption.
        has_one_label = len({row.labels[0] for row in table.rows}) == 1
        self._first_label_index = int(has_one_label and len(table.label_columns) > 1)
        for style in (*STYLES, SPLIT_STYLE):
            self.style = style
            self._label_columns, self._value_columns = self._create_columns()
            if _sum_min_widths([*self._label_columns, *self._value_columns]) <= TEXT_WIDTH:
                break

    @property
    def caption(self) -> str:
        table = self.table
        title = table.title.rpartition(": ")[2]
        if self._first_label_index and f"{table.rows[0].labels[0]}: " not in table.legend:
            title += f" ({table.rows[0].labels[0]})"
        return f"{title}. {table.legend}"

    def get_heading(self, block: Block, row_index: int) -> str:
        """Return the heading above a row, or "" if it has none."""
        starts_group = row_index == block.row_indices.start or self.table.starts_group(row_index)
        if not self.style.has_headings or not starts_group:
            return ""
        return ", ".join(self.table.rows[row_index].labels[self._first_label_index : -1])

    def get_cells(self, block: Block, row_index: int) -> list[Cell]:
        """A label is blank where it repeats the previous row's, except at the top of `block`."""
        cells = [column.cells[row_index] for column in block.columns]
        if row_index == block.row_indices.start:
            return cells
        for index, column in enumerate(self._label_columns[:-1]):
            if column.cells[row_index] != column.cells[row_index - 1]:
                break
            cells[index] = Cell("")
        return cells

    def is_wrapped(self, text: str, width: float) -> bool:
        return self.style.font_size * measure_text(text) > width

    def create_pages(self) -> list[list[Block]]:
        """Return the tabulars of each float."""
        caption_lines = count_lines(self.caption, TEXT_WIDTH / CAPTION_FONT_SIZE)
        free_height = (
            PAGE_HEIGHT - CAPTION_MARGIN - LINE_SPACING * CAPTION_FONT_SIZE * caption_lines
        )
        pages: list[list[Block]] = [[]]
        for columns in self._split_columns():
            remaining = Block(columns, _distribute_widths(columns), range(len(self.table.rows)))
            while remaining.row_indices:
                rows = remaining.row_indices
                row_count, height = self._fit_rows(remaining, free_height)
                # A tabular that would break starts on a new page.
                is_complete = row_count == len(rows) and height <= free_height
                if is_complete or not pages[-1]:
                    pages[-1].append(remaining._replace(row_indices=rows[:row_count]))
                    remaining = remaining._replace(row_indices=rows[row_count:])
                    free_height -= height
                else:
                    pages.append([])
                    free_height = PAGE_HEIGHT - CAPTION_MARGIN
        return pages

    def _fit_rows(self, block: Block, max_height: float) -> tuple[int, float]:
        """Return how many rows fit, at least one, and their height. Prefers to end at a group."""
        headers = [Cell(column.header) for column in block.columns]
        height = FRAME_HEIGHT + self._measure_row_height(headers, block.widths)
        group_end = None
        for row_count, row_index in enumerate(block.row_indices):
            row_height = self._measure_row_height(self.get_cells(block, row_index), block.widths)
            if heading := self.get_heading(block, row_index):
                row_height += self._measure_row_height([Cell(heading)], [TEXT_WIDTH])
            if self.table.starts_group(row_index):
                row_height += RULE_HEIGHT
                if row_count and height > max_height / 2:
                    group_end = row_count, height
            if row_count and height + row_height > max_height:
                return group_end or (row_count, height)
            height += row_height
        return len(block.row_indices), height

    def _measure_row_height(self, cells: Sequence[Cell], widths: Sequence[float]) -> float:
        line_height, heights = LINE_SPACING * self.style.font_size, []
        for cell, width in zip(cells, widths, strict=True):
            line_count, detail_count = 1, len(cell.details)
            if not cell.sample and self.is_wrapped(cell.text, width):
                line_count = count_lines(cell.text, width / self.style.font_size)
            if self.style.is_stacked and cell.deviation_text:
                detail_count += 1
            heights.append(line_count * line_height + detail_count * (line_height - DETAIL_RAISE))
        return max(heights)

    def _create_columns(self) -> tuple[list[Column], list[Column]]:
        table = self.table
        label_indices = range(self._first_label_index, len(table.label_columns))
        label_columns = []
        for index in label_indices[-1:] if self.style.has_headings else label_indices:
            cells = [Cell(row.labels[index]) for row in table.rows]
            label_columns.append(self._create_column(table.label_columns[index], cells, True))
        value_columns, text_indices = [], table.text_column_indices
        for index, header in enumerate(table.columns):
            cells = [row.cells[index] for row in table.rows]
            value_columns.append(self._create_column(header, cells, index in text_indices))
        return label_columns, value_columns

    def _create_column(self, header: str, cells: list[Cell], is_left_aligned: bool) -> Column:
        min_width = cell_width = measure_longest_fragment(header)
        for cell in cells:
            width = self._measure_cell(cell)
            cell_width = max(cell_width, width)
            if not cell.sample and width > MIN_WRAPPED_WIDTH:
                wrapped_width = min(width / MAX_LINE_COUNT, MAX_WRAPPED_WIDTH)
                width = max(wrapped_width, MIN_WRAPPED_WIDTH, measure_longest_fragment(cell.text))
            min_width = max(min_width, width)
        widths = min_width, cell_width, max(cell_width, measure_text(header))
        return Column(header, cells, is_left_aligned, *(self.style.font_size * x for x in widths))

    def _measure_cell(self, cell: Cell) -> float:
        """Return its width in em, if no text wraps."""
        width = measure_text(cell.mean_text) * (BOLD_SCALE if cell.is_best else 1)
        width += measure_text(cell.floor_mark)
        width += SUPERSCRIPT_WIDTH * len(cell.format_seed_mark(self.seed_count))
        deviation_width = DETAIL_WIDTH_SCALE * measure_text(cell.deviation_text.replace(" ", ""))
        width = max(width, deviation_width) if self.style.is_stacked else width + deviation_width
        return max([width, *(DETAIL_WIDTH_SCALE * measure_text(text) for text in cell.details)])

    def _split_columns(self) -> list[list[Column]]:
        """Return the fewest parts of equal length that fit. Each repeats the label columns."""
        units = list(itertools.batched(self._value_columns[::-1], self.table.column_group_size))
        units = [unit[::-1] for unit in reversed(units)]
        for part_count in range(1, len(units) + 1):
            batches = itertools.batched(units, math.ceil(len(units) / part_count))
            parts = [[*self._label_columns, *itertools.chain(*batch)] for batch in batches]
            if all(_sum_min_widths(part) <= TEXT_WIDTH for part in parts):
                break
        return parts


def _sum_min_widths(columns: Sequence[Column]) -> float:
    return sum(column.min_width for column in columns) + COLUMN_GAP * (len(columns) - 1)


def _distribute_widths(columns: Sequence[Column]) -> list[float]:
    """Spare width goes first to wrapped cells, in proportion to their need, and then to headers."""
    widths = [column.min_width for column in columns]
    spare_width = max(0, TEXT_WIDTH - _sum_min_widths(columns))
    for targets in [each.cell_width for each in columns], [each.full_width for each in columns]:
        deficits = [target - width for target, width in zip(targets, widths, strict=True)]
        if sum(deficits) > spare_width:
            share = spare_width / sum(deficits)
            return [width + share * each for width, each in zip(widths, deficits, strict=True)]
        widths, spare_width = targets, spare_width - sum(deficits)
    return widths
