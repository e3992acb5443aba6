"""The selection rules: a run's best epoch, and an objective's winning trial."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tuner.core.epoch import EpochMetrics
from tuner.core.repeats import SeedMean, compute_seed_means
from tuner.core.run import Run
from tuner.core.state import TrialState

# The accuracy floor is this fraction of the baseline's accuracy. It is never lowered below the
# second fraction.
FLOOR_FRACTION = 0.95
MIN_FLOOR_FRACTION = 0.75
BELOW_FLOOR = "below the baseline's floor"
AT_CHANCE = "at chance accuracy"
# The best of many epochs exceeds the others by more than one standard error by chance.
EPOCH_NOISE_STANDARD_ERRORS = 2


def select_best_epoch(history: Sequence[EpochMetrics], uses_outliers: bool) -> EpochMetrics:
    """Each epoch is compared with the best before it, so a trainer stores only that one's weights.

    The accuracy floor plays no part, so a recipe gives the same network in and out of a search.
    """
    best = history[0]
    for epoch in history[1:]:
        if _replaces_best(epoch, best, uses_outliers):
            best = epoch
    return best


def _replaces_best(epoch: EpochMetrics, best: EpochMetrics, uses_outliers: bool) -> bool:
    if best.is_provisional:
        return True
    if epoch.utility_standard_error is not None and best.utility_standard_error is not None:
        standard_error = max(epoch.utility_standard_error, best.utility_standard_error)
        is_tied = abs(epoch.utility - best.utility) <= EPOCH_NOISE_STANDARD_ERRORS * standard_error
        if is_tied or not uses_outliers:
            return epoch.accuracy >= best.accuracy
    return epoch.accuracy + epoch.utility >= best.accuracy + best.utility


@dataclass(frozen=True)
class Selection[R: Run]:
    accuracy_floor: float
    winner: R | None
    is_below_baseline: bool = False
    # Why there is no winner.
    reason: str = ""
    is_at_chance: bool = False
    # Of the repeated trials, if the winner was selected among them.
    seed_means: Mapping[R, SeedMean] = field(default_factory=dict)

    @property
    def seed_count(self) -> int:
        """The number of seeds that the winner was selected on."""
        return max((mean.seed_count for mean in self.seed_means.values()), default=1)

    @property
    def caveat(self) -> str:
        if self.is_at_chance:
            return AT_CHANCE
        return BELOW_FLOOR if self.is_below_baseline else self.reason


def select_winner[R: Run](
    trials: Sequence[R],
    baseline_accuracy: float | None,
    min_accuracy: float | None,
    chance_accuracy: float = 0,
) -> Selection[R]:
    """Of one objective's completed trials that reach the accuracy floor, those within one standard
    error of the best utility are tied, and the most accurate of them wins.

    Once the leader has been repeated, the rule applies to the repeated trials' means over seeds.
    """
    best_accuracy = get_best_accuracy(trials)
    floor = compute_accuracy_floor(best_accuracy or 0, baseline_accuracy, min_accuracy)
    if best_accuracy is None:
        return Selection(floor, None, reason="no trial has completed")
    if min_accuracy is None and baseline_accuracy is None:
        return Selection(floor, None, reason="no baseline trial has completed, so no floor is set")
    feasible = [trial for trial in get_completed(trials) if trial.accuracy >= floor]
    if not feasible:
        return Selection(floor, None, reason=f"no trial reaches accuracy {floor:.1%}")

    seed_means = compute_seed_means(feasible)
    if max(feasible, key=get_rank_key) not in seed_means:
        seed_means = {}  # The search was extended, and its new leader has not been repeated.
    means = seed_means or {trial: SeedMean(trial.accuracy, trial.utility) for trial in feasible}
    winner = _select_most_accurate_tied(means, floor)
    is_below_baseline = False
    if min_accuracy is None and baseline_accuracy is not None:
        is_below_baseline = floor < FLOOR_FRACTION * baseline_accuracy
    is_at_chance = winner.accuracy <= chance_accuracy
    return Selection(
        floor, winner, is_below_baseline, is_at_chance=is_at_chance, seed_means=seed_means
    )


def _select_most_accurate_tied[R: Run](means: Mapping[R, SeedMean], floor: float) -> R:
    """If no mean accuracy reaches `floor`, all stay eligible: each did with its own seed."""
    eligible = [trial for trial in means if means[trial].accuracy >= floor] or list(means)
    leader = max(eligible, key=lambda each: (means[each].utility, each.accuracy, -each.number))
    min_utility = means[leader].utility - (leader.utility_standard_error or 0)
    tied = [trial for trial in eligible if means[trial].utility >= min_utility]
    return max(tied, key=lambda each: (means[each].accuracy, means[each].utility, -each.number))


def compute_accuracy_floor(
    best_accuracy: float, baseline_accuracy: float | None, min_accuracy: float | None = None
) -> float:
    """The accuracy that a winner needs. `best_accuracy` is the best of its own objective."""
    if min_accuracy is not None:
        return min_accuracy
    if baseline_accuracy is None:
        return FLOOR_FRACTION * best_accuracy
    if best_accuracy >= FLOOR_FRACTION * baseline_accuracy:
        return FLOOR_FRACTION * baseline_accuracy
    return max(FLOOR_FRACTION * best_accuracy, MIN_FLOOR_FRACTION * baseline_accuracy)


def get_completed[R: Run](trials: Iterable[R]) -> list[R]:
    return [trial for trial in trials if trial.state is TrialState.COMPLETED]


def get_best_accuracy(trials: Iterable[Run]) -> float | None:
    return max((trial.accuracy for trial in get_completed(trials)), default=None)


def get_rank_key(run: Run) -> tuple[float, float, int]:
    return run.utility, run.accuracy, -run.number


def get_pareto_front[R: Run](trials: Iterable[R]) -> list[R]:
    """The completed trials that no other beats in both accuracy and utility."""
    front: list[R] = []
    for trial in sorted(get_completed(trials), key=get_rank_key, reverse=True):
        if not front or trial.accuracy > front[-1].accuracy:
            front.append(trial)
    return front
