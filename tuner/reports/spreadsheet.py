"""CSV in which no text is evaluated as a spreadsheet formula."""

import csv
import io
import re
from collections.abc import Iterable

FORMULA_PREFIXES = ("=", "+", "-", "@")
NEGATIVE_NUMBER = re.compile(r"-[\d.]+(e[-+]?\d+)?")


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that would start a formula. Numbers are unchanged."""
    if not isinstance(cell, str) or NEGATIVE_NUMBER.fullmatch(cell):
        return cell
    if cell.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
