"""A table whose cells refer to their runs, and its Markdown and CSV forms."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.core.run import Run
from tuner.reports.analysis.sample import Sample
from tuner.reports.spreadsheet import to_csv

NO_RUN = "no run"
BELOW_FLOOR_LEGEND = "‡ the winner is below the baseline's floor."
# A column with a longer text is left-aligned and wrapped.
MAX_UNWRAPPED_LENGTH = 24
SUPERSCRIPTS = str.maketrans("()0123456789", "⁽⁾⁰¹²³⁴⁵⁶⁷⁸⁹")
CSV_FIELDS = ("column", "mean", "std", "seeds", "gain_percent", "published", "note", "runs")


@dataclass(frozen=True)
class Cell:
    """A sample over seeds, or else `text`. `gain` is in percent of the baseline's mean."""

    text: str = NO_RUN
    sample: Sample = Sample()
    gain: float | None = None
    is_within_noise: bool = False
    is_below_floor: bool = False
    # The best of its column, or tied with it.
    is_best: bool = False
    published: float | None = None
    # The runs that `text` refers to.
    source_runs: Sequence[Run] = ()

    @property
    def runs(self) -> Sequence[Run]:
        return self.sample.runs or self.source_runs

    @property
    def mean_text(self) -> str:
        return f"{self.sample.mean:.2f}" if self.sample else self.text

    @property
    def deviation_text(self) -> str:
        deviation = self.sample.standard_deviation
        return "" if deviation is None else f" ± {deviation:.2f}"

    @property
    def floor_mark(self) -> str:
        return "‡" if self.sample and self.is_below_floor else ""

    @property
    def main_text(self) -> str:
        return self.mean_text + self.deviation_text + self.floor_mark

    @property
    def details(self) -> list[str]:
        details = []
        if self.gain is not None:
            gain = format_gain(self.gain)
            details.append(f"{gain} ≈" if self.is_within_noise else gain)
        if self.published is not None:
            details.append(f"published {self.published:.2f}")
        return details

    def format_seed_mark(self, common_seed_count: int | None) -> str:
        """Return its seed count as a superscript, if the caption gives another."""
        if not self.sample or len(self.sample) == common_seed_count:
            return ""
        return f"({len(self.sample)})".translate(SUPERSCRIPTS)


class Row(NamedTuple):
    labels: list[str]
    cells: list[Cell]


@dataclass
class Table:
    """Each row has a label for each of `label_columns`, then a cell for each of `columns`."""

    name: str
    title: str
    caption: str
    label_columns: list[str]
    columns: list[str]
    rows: list[Row] = field(default_factory=list)
    # The indices of the rows that have a rule above them, besides those that start a group.
    section_starts: set[int] = field(default_factory=set)
    # Counted from the last, each this many columns stay together if the table is split.
    column_group_size: int = 1

    def add_row(self, labels: list[str], cells: list[Cell]) -> None:
        self.rows.append(Row(labels, cells))

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells]

    @property
    def seed_count(self) -> int | None:
        """The most common one, which the caption gives. None if no cell has a sample."""
        counts = Counter(len(cell.sample) for cell in self.cells if cell.sample)
        return max(counts, key=lambda count: (counts[count], count), default=None)

    @property
    def legend(self) -> str:
        """The caption, followed by the meaning of each mark that the table uses."""
        cells = self.cells
        labels = [*self.columns, *(label for row in self.rows for label in row.labels)]
        words = [word for label in labels for word in label.split()]
        entries = {
            self._describe_seeds(): any(cell.sample for cell in cells),
            "* supplied the training outliers.": any(x.endswith(("*", "*†")) for x in words),
            "† was tuned on.": any(word.endswith("†") for word in words),
            BELOW_FLOOR_LEGEND: any("‡" in cell.main_text for cell in cells),
            "≈ within seed noise of the baseline.": any(cell.is_within_noise for cell in cells),
            "Published figures are from Mitros and Mac Namee, whose training differs from this.": (
                self.has_published_values
            ),
        }
        return " ".join([self.caption, *(entry for entry, is_used in entries.items() if is_used)])

    @property
    def has_published_values(self) -> bool:
        return any(cell.published is not None for cell in self.cells)

    @property
    def text_column_indices(self) -> set[int]:
        return {
            index
            for row in self.rows
            for index, cell in enumerate(row.cells)
            if not cell.sample and len(cell.text) > MAX_UNWRAPPED_LENGTH
        }

    def get_display_rows(self) -> list[Row]:
        """Return the rows with their leading labels blank where they repeat the previous row's."""
        display_rows, previous_labels = [], list[str]()
        for labels, cells in self.rows:
            display_labels = list(labels)
            for index in range(len(labels) - 1):
                if labels[: index + 1] == previous_labels[: index + 1]:
                    display_labels[index] = ""
            display_rows.append(Row(display_labels, cells))
            previous_labels = labels
        return display_rows

    def starts_group(self, index: int) -> bool:
        """Whether row `index` starts a section, or differs from the previous in a leading label."""
        if index == 0:
            return False
        labels, previous_labels = self.rows[index].labels, self.rows[index - 1].labels
        return index in self.section_starts or labels[:-1] != previous_labels[:-1]

    def to_markdown(self) -> str:
        seed_count = self.seed_count
        body = []
        for labels, cells in self.rows:
            texts = [_format_markdown_cell(cell, seed_count) for cell in cells]
            body.append(_join_markdown_row([*map(_escape_markdown, labels), *texts]))
        lines = [
            f"### {_escape_markdown(self.title)}",
            "",
            _join_markdown_row(map(_escape_markdown, [*self.label_columns, *self.columns])),
            "|" + "---|" * len(self.label_columns) + "--:|" * len(self.columns),
            *body,
            "",
            _escape_markdown(self.legend),
        ]
        return "\n".join(lines) + "\n"

    def to_csv(self) -> str:
        """Return one line per cell, with plain numbers."""
        lines: list[list[object]] = [[*self.label_columns, *CSV_FIELDS]]
        for labels, cells in self.rows:
            for column, cell in zip(self.columns, cells, strict=True):
                lines.append([*labels, column, *_get_csv_values(cell)])
        return to_csv(lines)

    def _describe_seeds(self) -> str:
        seed_count = self.seed_count
        description = f"Mean ± standard deviation over {seed_count} seeds"
        if seed_count == 1:
            description = "From 1 seed"
        if any(cell.format_seed_mark(seed_count) for cell in self.cells):
            description += ", or as many as a superscript gives"
        return f"{description}."


def format_gain(gain: float) -> str:
    arrow = "↓" if gain < 0 else "↑"
    return f"{arrow}{abs(gain):.2f}%"


def _get_csv_values(cell: Cell) -> list[object]:
    sample = cell.sample
    statistics: list[float | None] = [None, None, None]
    notes = []
    if not sample:
        notes.append(cell.text)
    else:
        statistics = [sample.mean, sample.standard_deviation, len(sample)]
        if cell.is_below_floor:
            notes.append("below the baseline's floor")
    if cell.is_within_noise:
        notes.append("within seed noise")
    if cell.is_best:
        notes.append("best or tied")
    numbers = [*statistics, cell.gain, cell.published]
    rounded = [None if number is None else round(number, 6) for number in numbers]
    return [*rounded, "; ".join(notes), " ".join(str(run.run_id) for run in cell.runs)]


def _format_markdown_cell(cell: Cell, common_seed_count: int | None) -> str:
    text = _escape_markdown(cell.main_text)
    if cell.is_best:
        text = f"**{text}**"
    text += cell.format_seed_mark(common_seed_count)
    if cell.details:
        text += f" ({_escape_markdown(', '.join(cell.details))})"
    return text


def _join_markdown_row(texts: Iterable[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", text)
