"""The groups of OOD test sets, such as near and far, that tables average over."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tuner.config.data import Source

NEAR, FAR = "near", "far"
# The group of a set that no rule assigns.
UNGROUPED = "other"
OUTLIER_MARK = "*"
# Built-in image sets of one domain are near each other, and far from the rest.
DOMAINS = {
    "cifar10": "objects",
    "cifar100": "objects",
    "openood-cifar10": "objects",
    "openood-cifar100": "objects",
    "mnist": "mnist",
    "fashion-mnist": "mnist",
    "svhn": "house numbers",
    "lsun-crop": "scenes",
    "lsun-resize": "scenes",
}


class OodGroup(NamedTuple):
    name: str
    set_names: list[str]
    # Every mark that any of its sets has.
    marks: str


def select_default_group(source: Source, in_distribution: Source) -> str | None:
    """Return the group that the set's name or source implies."""
    if group := _parse_group_prefix(source.label):
        return group
    if source.source == in_distribution.source:
        return NEAR
    if source.source in DOMAINS and in_distribution.source in DOMAINS:
        return NEAR if DOMAINS[source.source] == DOMAINS[in_distribution.source] else FAR
    return None


def create_groups(set_marks: Mapping[str, str], set_groups: Mapping[str, str]) -> list[OodGroup]:
    """The sets that supplied outliers are averaged apart from the rest of their group."""
    members = defaultdict(list)
    for set_name, marks in set_marks.items():
        group_name = set_groups.get(set_name) or _parse_group_prefix(set_name) or UNGROUPED
        members[group_name, OUTLIER_MARK in marks].append(set_name)
    groups = []
    for (group_name, _), set_names in members.items():
        group_marks = {mark for set_name in set_names for mark in set_marks[set_name]}
        groups.append(OodGroup(group_name, set_names, "".join(sorted(group_marks))))
    return sorted(groups, key=get_group_sort_key)


def get_group_sort_key(group: OodGroup) -> tuple[int, str, bool]:
    rank = {NEAR: 0, FAR: 1, UNGROUPED: 3}.get(group.name, 2)
    return rank, group.name, OUTLIER_MARK not in group.marks


def _parse_group_prefix(set_name: str) -> str | None:
    """OpenOOD's test sets have these prefixes."""
    return next((group for group in (NEAR, FAR) if set_name.startswith(f"{group}-")), None)
