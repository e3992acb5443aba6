"""A table as LaTeX that pdfLaTeX compiles with `booktabs` alone, whatever its text."""

from collections.abc import Iterator

from tuner.reports.tables.latex_layout import (
    COLUMN_GAP,
    DETAIL_RAISE,
    DETAIL_SCALE,
    LINE_SPACING,
    TEXT_WIDTH,
    Block,
    Layout,
)
from tuner.reports.tables.latex_text import UNICODE_ENGINE_TEST, escape_latex
from tuner.reports.tables.table import Cell, Table

PACKAGE_COMMENT = (
    r"% Needs \usepackage{booktabs}. Fits 5.5 in; with graphicx, it shrinks to a narrower line."
)
ENGINE_COMMENT = (
    "% Some characters need lualatex or xelatex, and a main font that has them (fontspec). "
    "pdflatex prints their code points."
)
FIT_TO_LINE_WIDTH = (
    r"\leavevmode\ifdefined\resizebox\ifdim\wd0>\linewidth"
    r"\setbox0=\hbox{\resizebox{\linewidth}{!}{\box0}}\fi\fi\box0\par"
)
# LaTeX holds only a few dozen floats that it has not placed.
MAX_PENDING_FLOATS = 8


def to_latex(table: Table) -> str:
    """A table that is longer than a page continues in further floats."""
    layout = Layout(table)
    pages = layout.create_pages()
    lines = []
    for number, blocks in enumerate(pages, 1):
        lines.append(r"\begin{table}[htbp]\centering\sloppy")
        if number == 1:
            lines.append(rf"\caption{{{escape_latex(layout.caption)}}}\label{{tab:{table.name}}}")
        else:
            lines.append(r"\tablename~\thetable{} (continued)\par")
        lines.append(_select_font(layout.style.font_size))
        lines.append(rf"\setlength{{\tabcolsep}}{{{COLUMN_GAP / 2:g}pt}}")
        for block in blocks:
            lines += _format_block(layout, block)
        lines.append(r"\end{table}")
        if number % MAX_PENDING_FLOATS == 0:
            lines.append(r"\clearpage")
    comments = [PACKAGE_COMMENT]
    if any(UNICODE_ENGINE_TEST in line for line in lines):
        comments.append(ENGINE_COMMENT)
    return "\n".join([*comments, *lines]) + "\n"


def _select_font(size: int) -> str:
    return rf"\fontsize{{{size}}}{{{LINE_SPACING * size:.1f}}}\selectfont"


def _format_block(layout: Layout, block: Block) -> Iterator[str]:
    alignments = ["l" if column.is_left_aligned else "r" for column in block.columns]
    formats = list(zip(block.widths, alignments, strict=True))
    yield rf"\medskip\setbox0=\hbox{{\begin{{tabular}}{{@{{}}{''.join(alignments)}@{{}}}}"
    yield r"\toprule"
    headers = [
        _format_text(layout, column.header, width, alignment, position="b")
        for column, (width, alignment) in zip(block.columns, formats, strict=True)
    ]
    yield " & ".join(headers) + r" \\"
    for row_index in block.row_indices:
        if row_index == block.row_indices.start or layout.table.starts_group(row_index):
            yield r"\midrule"
        if heading := layout.get_heading(block, row_index):
            text = _format_text(layout, heading, TEXT_WIDTH - COLUMN_GAP, "l")
            yield rf"\multicolumn{{{len(formats)}}}{{@{{}}l@{{}}}}{{\slshape {text}}} \\"
        texts = [
            _format_cell(layout, cell, width, alignment)
            for cell, (width, alignment) in zip(
                layout.get_cells(block, row_index), formats, strict=True
            )
        ]
        yield " & ".join(texts) + r" \\"
    yield r"\bottomrule"
    yield r"\end{tabular}}"
    yield FIT_TO_LINE_WIDTH


def _format_text(
    layout: Layout, text: str, width: float, alignment: str, position: str = "t"
) -> str:
    if not layout.is_wrapped(text, width):
        return escape_latex(text)
    ragged = r"\raggedright" if alignment == "l" else r"\raggedleft"
    return rf"\parbox[{position}]{{{width:.1f}pt}}{{{ragged}\strut {escape_latex(text)}\strut}}"


def _format_cell(layout: Layout, cell: Cell, width: float, alignment: str) -> str:
    detail_font = _select_font(round(DETAIL_SCALE * layout.style.font_size))
    text = _format_text(layout, cell.mean_text, width, alignment)
    if cell.is_best:
        text = rf"\textbf{{{text}}}"
    details = list(cell.details)
    deviation = cell.deviation_text.replace(" ", "")
    if deviation and layout.style.is_stacked:
        details.insert(0, deviation)
    elif deviation:
        text += f"{{{detail_font}{escape_latex(deviation)}}}"
    text += escape_latex(cell.floor_mark)
    if cell.format_seed_mark(layout.seed_count):
        text += f"$^{{({len(cell.sample)})}}$"
    if not details:
        return text
    lines = [text, *(f"{detail_font} {escape_latex(detail)}" for detail in details)]
    stack = rf"\\[-{DETAIL_RAISE}pt]".join(lines)
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{stack}\end{{tabular}}"
