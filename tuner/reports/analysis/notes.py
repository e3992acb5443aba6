"""The notes at the top of a report: what limits the conclusions that its tables support."""

from collections import defaultdict
from collections.abc import Iterator

from tuner.config.ranges import count_grid_points
from tuner.core.progress import ObjectiveProgress
from tuner.core.state import TrialState
from tuner.reports.analysis.findings import format_count, format_interval
from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.strength import ParameterStrength

# Test accuracy is noted as misleading if it exceeds balanced accuracy by this many points.
IMBALANCE_POINTS = 2


def create_notes(results: StudyResults) -> list[str]:
    notes = list(_create_budget_notes(results))
    for progress in results.objectives.values():
        notes += _create_objective_notes(results, progress)
    notes += _create_final_run_notes(results)
    notes += _create_comparison_notes(results)
    for strength in results.strengths:
        notes += _create_strength_notes(strength)
    for run, error in results.artifact_errors.items():
        notes.append(f"{run.name} is missing from some tables and figures: {error}")
    if results.config_error:
        notes.append(f"The sets' groups and the settings may be incomplete: {results.config_error}")
    return notes


def _create_budget_notes(results: StudyResults) -> Iterator[str]:
    objectives = results.objectives.values()
    if not results.study.progress.have_trials_ended:
        ended_count = sum(progress.ended_count for progress in objectives)
        trial_count = sum(progress.spec.trial_count for progress in objectives)
        yield f"The search is not finished: {ended_count} of {trial_count} trials have ended."
    titles_by_count = defaultdict(list)
    for progress in objectives:
        # An objective is fully tuned once it has a trial at each point of its space.
        if count_grid_points(progress.spec.space) not in (1, progress.ended_count):
            titles_by_count[progress.ended_count].append(progress.spec.title)
    if len(titles_by_count) > 1:
        budgets = "; ".join(
            f"{format_count(count, 'trial')} for {', '.join(titles)}"
            for count, titles in sorted(titles_by_count.items(), reverse=True)
        )
        yield f"The objectives were searched on unequal terms: {budgets}."


def _create_objective_notes(results: StudyResults, progress: ObjectiveProgress) -> Iterator[str]:
    title, winner, selection = progress.spec.title, progress.winner, progress.selection
    assert selection
    if progress.spec.revision > 1 or _count_superseded_trials(results, progress):
        superseded = format_count(_count_superseded_trials(results, progress), "trial")
        yield (
            f"{title} is at revision {progress.spec.revision} of its code. Left out: {superseded} "
            "of other revisions."
        )
    diverged_count = progress.state_counts[TrialState.DIVERGED]
    if diverged_count:
        yield f"{diverged_count} of {title}'s {len(progress.runs)} trials diverged."
    if not winner:
        yield f"{title} has no winner: {selection.reason}."
        return
    if selection.caveat:
        yield f"{title}'s winner is {selection.caveat}."
    has_results = any(
        method.objective == winner.objective and method.runs and not method.variation
        for comparison in results.comparisons
        for method in comparison.methods
    )
    if not has_results and not winner.test_metrics:
        yield f"{title}'s leader, {winner.name}, has no test results yet; 'search' adds them last."


def _count_superseded_trials(results: StudyResults, progress: ObjectiveProgress) -> int:
    runs = results.study.superseded_runs
    return sum(run.role == "trial" and run.objective == progress.spec.objective for run in runs)


def _create_final_run_notes(results: StudyResults) -> Iterator[str]:
    unscored = [run for run in results.study.get_runs("final") if not run.test_metrics]
    if unscored:
        names = ", ".join(f"{run.name} ({run.state})" for run in unscored)
        yield f"These final runs have no test results and are left out: {names}."
    if results.excluded_runs:
        names = "; ".join(run.name for run in results.excluded_runs)
        yield f"These final runs repeat a trial with the search's seed and are left out: {names}."
    repeats = [
        run.name
        for comparison in results.comparisons
        for run in comparison.runs
        if run.role == "final" and results.repeats_trial(run)
    ]
    if repeats:
        yield (
            "These final runs repeat a trial with the search's seed, so they do not confirm it: "
            f"{'; '.join(repeats)}. Run 'train' for new seeds."
        )


def _create_comparison_notes(results: StudyResults) -> Iterator[str]:
    for number, comparison in enumerate(results.comparisons, 1):
        if number > 1:
            titles = ", ".join(method.title for method in comparison.methods)
            yield (
                f"Setup {number} ({comparison.differences}) is not comparable with the main "
                f"tables, and has its own: {titles}."
            )
        for method in comparison.methods:
            if method.variation:
                yield f"{method.title} does not have the parameters of a present winner."
            accuracy = method.get_sample("accuracy")
            balanced = method.get_sample("balanced_accuracy")
            if balanced and accuracy.mean - balanced.mean >= IMBALANCE_POINTS:
                yield (
                    f"{method.title} has test accuracy {accuracy.mean:.1f}, but only "
                    f"{balanced.mean:.1f} when balanced over classes."
                )


def _create_strength_notes(strength: ParameterStrength) -> Iterator[str]:
    spec, winner = strength.progress.spec, strength.progress.winner
    if winner and strength.edge:
        requested = spec.space[strength.parameter]
        advice = f"Widen its range, {requested}, if values beyond make sense."
        if strength.edge.has_untried_values:
            advice = f"Its range is {requested}: raise search.trials to try the rest."
        yield (
            f"{spec.title}'s winner has {strength.symbol} = {strength.get_value(winner):.3g}, at "
            f"the {strength.edge.side} edge of the values tried "
            f"({format_interval(strength.get_interval(strength.trials))}). {advice}"
        )
    if strength.is_sweep_outdated:
        yield f"{spec.title}'s sweep of {strength.symbol} was made around an earlier winner."
