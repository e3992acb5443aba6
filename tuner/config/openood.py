"""OpenOOD's benchmarks. A suite's name expands to its validation set or to its test sets."""

FAR_OOD_SPLITS = ("far-mnist", "far-svhn", "far-textures", "far-places365")
# The test splits, in pytorch-ood's order.
SUITES = {
    "openood-cifar10": ("near-cifar100", "near-tiny-imagenet", *FAR_OOD_SPLITS),
    "openood-cifar100": ("near-cifar10", "near-tiny-imagenet", *FAR_OOD_SPLITS),
}
SUITE_DATASETS = {
    f"{suite}-{split}": (suite, split)
    for suite, test_splits in SUITES.items()
    for split in ("outliers", "validation", *test_splits)
}


def expand_suite(suite: str, is_test: bool) -> list[dict[str, str]]:
    """Return the entries that `suite` stands for under `test_ood`, or under `validation_ood`."""
    splits = SUITES[suite] if is_test else ("validation",)
    return [{"source": f"{suite}-{split}", "name": split} for split in splits]
