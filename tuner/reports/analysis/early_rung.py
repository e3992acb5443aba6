"""Whether a search's first rung is too early to predict the end of training."""

from tuner.core.search_spec import SearchSpec

# Before this fraction of a run, many trials with low accuracy still recover.
MIN_PREDICTIVE_FRACTION = 1 / 8


def describe_early_rung(spec: SearchSpec) -> str:
    """Return the time of such a rung, such as "after 4 of 300 epochs", and otherwise ""."""
    if not spec.rungs or spec.rungs[0] >= int(MIN_PREDICTIVE_FRACTION * spec.epoch_count):
        return ""
    return f"after {spec.rungs[0]} of {spec.epoch_count} epochs"
