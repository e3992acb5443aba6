"""The names of columns, shared by CSV and Parquet files."""

from collections.abc import Iterable, Sequence

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")


def find_column(columns: Iterable[str], names: Sequence[str]) -> str | None:
    """Return the column that has the earliest of `names`, in any case."""
    columns_by_name = {column.strip().lower(): column for column in columns}
    return next((columns_by_name[name] for name in names if name in columns_by_name), None)
