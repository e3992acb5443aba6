"""An objective's name may have a label, as in `contreg@wide`, so that a study can list it twice."""

import re

LABEL_SEPARATOR = "@"
# A name becomes a file name, so labels that differ only in case could collide.
LABEL_PATTERN = re.compile(r"[a-z0-9_-]{1,40}")


def strip_label(name: str) -> str:
    return name.partition(LABEL_SEPARATOR)[0]


def get_label(name: str) -> str:
    return name.partition(LABEL_SEPARATOR)[2]


def has_valid_label(name: str) -> bool:
    return LABEL_SEPARATOR not in name or bool(LABEL_PATTERN.fullmatch(get_label(name)))


def format_title(name: str, class_title: str) -> str:
    label = get_label(name)
    return f"{class_title} ({label})" if label else class_title
