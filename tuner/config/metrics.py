"""The validation metrics that a search can tune on.

A metric's *utility* is its form that is maximized: the metric itself, or 1 − FPR95.
"""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator


def _to_lowercase(name: Any) -> Any:
    return name.lower() if isinstance(name, str) else name


MetricName = Annotated[Literal["auroc", "aupr", "fpr95"], BeforeValidator(_to_lowercase)]
DEFAULT_METRIC: MetricName = "auroc"


class Metric(NamedTuple):
    title: str
    utility_title: str
    # Its name among the test metrics.
    test_name: str
    is_minimized: bool = False

    def convert_utility(self, fraction: float) -> float:
        """Convert a utility to the metric's value, or the reverse."""
        return 1 - fraction if self.is_minimized else fraction


METRICS: dict[str, Metric] = {
    "auroc": Metric("AUROC", "AUROC", "auroc"),
    "aupr": Metric("AUPR", "AUPR", "aupr"),
    "fpr95": Metric("FPR95", "TNR95", "fpr95_id_positive", is_minimized=True),
}
