"""The names of splits, shared by directories and arrays."""

from collections.abc import Collection

SPLITS_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def assign_splits(present: Collection[str]) -> dict[str, str]:
    """Map each field of `Dataset` to the split of the source that fills it.

    The first split is trained on and the last is tested on, so a validation split keeps its role
    only beside both others.
    """
    ordered = [split for split in ("train", "validation", "test") if split in present]
    fields = {1: ["train"], 2: ["train", "test"], 3: ["train", "validation", "test"]}
    return dict(zip(fields[len(ordered)], ordered, strict=True))
