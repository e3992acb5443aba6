"""The table of what tuning gained: each winner against the trial with the published values."""

from collections.abc import Sequence

from tuner.config.metrics import METRICS
from tuner.core.run import PUBLISHED_TAG, Run
from tuner.core.selection import get_completed
from tuner.reports.analysis import bootstrap
from tuner.reports.analysis.method import Method
from tuner.reports.analysis.results import StudyResults
from tuner.reports.tables.search import (
    format_percent,
    get_validation_metric,
    list_test_metrics,
    select_common_metric,
)
from tuner.reports.tables.table import NO_RUN, Cell, Table

OTHER_TEST_DATA = "other test data"


def create_tuning_gain_table(studies: Sequence[StudyResults]) -> Table:
    metric = select_common_metric(studies)
    title = METRICS[metric].title
    table = Table(
        "tuning_gain",
        "What tuning gained over the published values",
        f"Two trials of each search, with one seed, in percent; gains are in points. Test {title} "
        "is of the tuned score, averaged over the test sets. The winner was selected on validation "
        "data, so its gain there is optimistic. The interval is from a paired bootstrap of the "
        f"test images ({bootstrap.RESAMPLE_COUNT:,} resamples); it does not cover seed noise.",
        ["Study", "Objective", "Trial"],
        ["Values", f"Validation {title}", "Validation accuracy", f"Test {title}", "Test accuracy"],
    )
    for results in studies:
        for progress in results.objectives.values():
            spec, winner = progress.spec, progress.winner
            completed = get_completed(progress.runs)
            published = next((run for run in completed if run.is_published), None)
            if not winner or not published or len(progress.runs) == 1:
                continue
            published_label = "Published"
            if published.tags[PUBLISHED_TAG] == "clipped":
                published_label += ", clipped to the range"
            for label, run in (published_label, published), ("Winner", winner):
                texts = [format_percent(value, NO_RUN) for value in _get_trial_metrics(run, metric)]
                _, standard_error = get_validation_metric(run, metric)
                if standard_error is not None:
                    texts[0] += f" ± {format_percent(standard_error)}"
                texts.insert(0, run.format_values(spec.space))
                cells = [Cell(text, source_runs=[run]) for text in texts]
                table.add_row([results.name, spec.title, label], cells)
            gains = _format_gains(published, winner, metric)
            intervals = _format_intervals(results, [published, winner], metric)
            rows = {"Gain": ["", *gains], "95% interval": ["", "", "", *intervals]}
            for label, texts in rows.items():
                cells = [Cell(text, source_runs=[published, winner]) for text in texts]
                table.add_row([results.name, spec.title, label], cells)
    if any("±" in cell.text for cell in table.cells):
        table.caption += " ± is the standard error."
    return table


def _get_trial_metrics(run: Run, metric: str) -> list[float | None]:
    """Return `metric` and accuracy on validation data, then on test data, as fractions."""
    test_sample = Method(run.objective, "", [run]).get_sample(*list_test_metrics(run, metric))
    test_value = test_sample.mean / 100 if test_sample else None
    validation_value, _ = get_validation_metric(run, metric)
    return [validation_value, run.accuracy, test_value, run.test_metrics.get("test_accuracy")]


def _format_gains(published: Run, winner: Run, metric: str) -> list[str]:
    """A gain is the winner's value minus the other's, so a lower FPR95 gives a negative one."""
    gains = []
    metrics = _get_trial_metrics(published, metric), _get_trial_metrics(winner, metric)
    for before, after in zip(*metrics, strict=True):
        if before is None or after is None:
            gains.append(NO_RUN)
        else:
            gains.append(format_percent(after - before))
    if NO_RUN not in gains and published.tags["test_data"] != winner.tags["test_data"]:
        gains[2:] = [OTHER_TEST_DATA] * 2
    return gains


def _format_intervals(results: StudyResults, runs: Sequence[Run], metric: str) -> list[str]:
    """Return the test gains' intervals from `runs[0]` to `runs[1]`: `metric`, then accuracy."""
    if not all(run.test_metrics for run in runs):
        return [NO_RUN] * 2
    if len({run.tags["test_data"] for run in runs}) > 1:
        return [OTHER_TEST_DATA] * 2
    scores, correct_masks = [], []
    for run in runs:
        arrays, score = results.load_score_arrays(run), run.tags["score"]
        if not arrays:
            return ["not known"] * 2
        ood_sets = [arrays[f"ood/{name}/{score}"] for name in runs[0].test_sets]
        scores.append(bootstrap.SetScores(arrays[f"id/{score}"], ood_sets))
        correct_masks.append(arrays["predicted"] == arrays["labels"])
    intervals = [
        bootstrap.bootstrap_detection_gain(scores[0], scores[1], metric),
        bootstrap.bootstrap_accuracy_gain(*correct_masks),
    ]
    return [f"[{format_percent(low)}, {format_percent(high)}]" for low, high in intervals]
