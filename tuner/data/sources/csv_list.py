"""A data set from a CSV file of image paths, with optional labels and splits."""

import csv
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tuner.data.dataset import Dataset, ReadOptions
from tuner.data.sources.column_names import LABEL_COLUMNS, find_column
from tuner.data.sources.image_lists import ListedSplit, check_images_expected, decode_dataset
from tuner.data.sources.split_names import SPLITS_BY_NAME, assign_splits
from tuner.errors import BadInput, format_choices, prefix_errors, truncate_text

CSV_SUFFIX = ".csv"
PATH_COLUMNS = (
    "path",
    "image_path",
    "file_path",
    "filepath",
    "file_name",
    "filename",
    "file",
    "image",
)
HEADER_HINT = "Start the file with the header path,label or path,label,split."


class CsvRow(NamedTuple):
    """`label` and `split` are None if the file has no such column."""

    line_number: int
    file: str
    label: str | None
    split: str | None


class CsvList(NamedTuple):
    rows: list[CsvRow]
    unused_columns: list[str]


@dataclass(frozen=True)
class CsvReader:
    path: Path

    def read(self, options: ReadOptions) -> Dataset:
        check_images_expected(self.path, options)
        csv_list = read_csv_list(self.path)
        left_out = dict.fromkeys(csv_list.unused_columns, "not the path, label or split column")
        files, splits = [], {}
        with prefix_errors(self.path):
            rows_by_split = _group_by_split(csv_list.rows)
            for field, split in assign_splits(rows_by_split).items():
                rows = rows_by_split[split]
                files += [row.file for row in rows]
                splits[field] = ListedSplit(len(rows), _get_labels(rows, options))
        return replace(decode_dataset(self.path, files, splits, options), left_out=left_out)


def read_csv_list(path: Path) -> CsvList:
    """A relative path in the file is relative to its directory."""
    with prefix_errors(path):
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                return _parse_rows(csv.DictReader(file, skipinitialspace=True), path.parent)
        except OSError as error:
            raise BadInput(f"cannot be read ({error.strerror or error}).") from None
        except (UnicodeDecodeError, csv.Error) as error:
            raise BadInput(f"is not CSV in UTF-8 ({error}). Save it as such.") from None


def _parse_rows(reader: "csv.DictReader[str]", directory: Path) -> CsvList:
    columns = list(reader.fieldnames or ())
    path_column = find_column(columns, PATH_COLUMNS)
    if not path_column:
        header = truncate_text(",".join(columns))
        raise BadInput(f"has no column of image paths in its header '{header}'. {HEADER_HINT}")
    label_column, split_column = (
        find_column(columns, LABEL_COLUMNS),
        find_column(columns, ["split"]),
    )
    rows = []
    for values in reader:
        if None in values or None in values.values():
            raise BadInput(
                f"line {reader.line_num} does not have {len(columns)} fields, as the header has. "
                "Quote a field that contains a comma."
            )
        if not values[path_column] or "\0" in values[path_column]:
            raise BadInput(f"line {reader.line_num} has no valid path. Add one, or remove it.")
        label = values[label_column] if label_column else None
        split = values[split_column] if split_column else None
        rows.append(CsvRow(reader.line_num, str(directory / values[path_column]), label, split))
    if not rows:
        raise BadInput("lists no images. Add a line for each.")
    used_columns = path_column, label_column, split_column
    return CsvList(rows, [column for column in columns if column not in used_columns])


def _group_by_split(rows: list[CsvRow]) -> dict[str, list[CsvRow]]:
    rows_by_split = defaultdict(list)
    for row in rows:
        name = "train" if row.split is None else row.split.strip().lower()
        if name not in SPLITS_BY_NAME:
            raise BadInput(
                f"line {row.line_number} has the unknown split '{truncate_text(name)}'. "
                f"{format_choices(name, SPLITS_BY_NAME)}"
            )
        rows_by_split[SPLITS_BY_NAME[name]].append(row)
    return rows_by_split


def _get_labels(rows: list[CsvRow], options: ReadOptions) -> list[str] | None:
    """An OOD set needs no labels, so with any missing it has none."""
    unlabelled_rows = [row for row in rows if not row.label]
    if not unlabelled_rows:
        return [str(row.label) for row in rows]
    if not options.is_in_distribution:
        return None
    if unlabelled_rows[0].label is None:
        raise BadInput(f"has no column of labels. {HEADER_HINT}")
    raise BadInput(f"line {unlabelled_rows[0].line_number} has no label. Add one, or remove it.")
