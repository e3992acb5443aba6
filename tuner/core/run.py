"""The summary of one training run, whether it comes from a live search or from MLflow."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner.config.metrics import DEFAULT_METRIC, METRICS
from tuner.config.ranges import Space, get_searched_ranges
from tuner.config.values import Value, format_values
from tuner.core.state import TrialState

BASELINE = "cross_entropy"
# The role of the cross-entropy run that warm starts begin from.
WARM_START_ROLE = "warm_start"
# The tag of an objective's first trial, which has the published parameter values.
PUBLISHED_TAG = "published"
# The role of a top trial's run with another seed, and its tag with that trial's name.
REPEAT_ROLE, REPEATED_TRIAL_TAG = "repeat", "repeat_of"
# The revision of the objective's code. The first revision has no tag.
REVISION_TAG = "objective_revision"


@dataclass(kw_only=True, eq=False)
class Run:
    """`accuracy`, balanced over classes, and `auroc` are validation metrics of the best epoch."""

    study: str
    name: str
    role: str
    objective: str
    number: int
    values: dict[str, Value]
    start_time: float
    end_time: float | None = None
    state: TrialState = TrialState.WAITING
    # Why it failed, diverged, or has no node to run on.
    reason: str | None = None
    accuracy: float = 0.0
    auroc: float = 0.0
    auroc_standard_error: float | None = None
    # The utility and its standard error, if `metric` is not AUROC.
    tuned_utility: Sequence[float] | None = None
    best_epoch_number: int | None = None
    # Forecast accuracy and utility at the first rung, where all trials have had equal training.
    first_rung_metrics: tuple[float, float] | None = None
    epoch_count: int = 0
    seconds: float = 0.0
    run_id: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    test_metrics: dict[str, float] = field(default_factory=dict)
    # The runs that repeat this trial with other seeds.
    repeats: Sequence["Run"] = ()

    def __repr__(self) -> str:
        return f"<Run {self.name}: {self.state}, {format_values(self.values)}>"

    @property
    def seed(self) -> int:
        return int(self.tags["seed"])

    @property
    def metric(self) -> str:
        """The name of the validation metric that it is tuned on."""
        return self.tags.get("metric", DEFAULT_METRIC)

    @property
    def metric_value(self) -> float:
        return METRICS[self.metric].convert_utility(self.utility)

    @property
    def utility(self) -> float:
        """`metric` in the form that is maximized. See `config.metrics`."""
        return self.tuned_utility[0] if self.tuned_utility else self.auroc

    @property
    def utility_standard_error(self) -> float | None:
        return self.tuned_utility[1] if self.tuned_utility else self.auroc_standard_error

    @property
    def revision(self) -> int:
        return int(self.tags.get(REVISION_TAG, 1))

    @property
    def outcome(self) -> TrialState | None:
        return None if self.state.is_active else self.state

    @property
    def is_published(self) -> bool:
        """The tag is `clipped` where a published value lies outside the searched range."""
        return PUBLISHED_TAG in self.tags

    @property
    def test_sets(self) -> dict[str, str]:
        """The OOD sets of the latest evaluation, each with its footnote marks."""
        return dict(json.loads(self.tags.get("test_ood", "{}")))

    @property
    def detectors(self) -> dict[str, dict[str, float]]:
        """The detectors of the latest evaluation, each with its tuned settings."""
        return dict(json.loads(self.tags.get("detectors", "{}")))

    def format_values(self, space: Space) -> str:
        names = get_searched_ranges(space) or space
        return format_values({name: self.values[name] for name in names})
