"""The report's tables. A table without rows is omitted."""

from collections.abc import Sequence

from tuner.reports.analysis.results import StudyResults
from tuner.reports.tables import (
    choices,
    detectors,
    failures,
    main,
    metrics,
    search,
    settings,
    strength,
    tuning_gain,
)
from tuner.reports.tables.table import Table


def create_tables(studies: Sequence[StudyResults]) -> dict[str, list[Table]]:
    """Return the tables of each section of the page."""
    test_tables = create_test_tables(studies)
    main_tables = [table for table in test_tables if table.name == "main"]
    main_tables.append(settings.create_settings_table(studies))
    sections = {
        "main": main_tables,
        "search": create_search_tables(studies),
        "test": [table for table in test_tables if table.name != "main"],
        "failures": [failures.create_failures_table(studies)],
        "strength": create_strength_tables(studies),
    }
    return {name: [table for table in tables if table.rows] for name, tables in sections.items()}


def create_search_tables(studies: Sequence[StudyResults]) -> list[Table]:
    tables = [
        search.create_winners_table(studies),
        search.create_repeats_table(studies),
        tuning_gain.create_tuning_gain_table(studies),
        search.create_compute_table(studies),
        search.create_final_training_table(studies),
    ]
    return [table for table in tables if table.rows]


def create_strength_tables(studies: Sequence[StudyResults]) -> list[Table]:
    tables = [
        strength.create_strength_table(studies),
        strength.create_sweep_table(studies),
        choices.create_choices_table(studies),
    ]
    return [table for table in tables if table.rows]


def create_test_tables(studies: Sequence[StudyResults]) -> list[Table]:
    """Return the tables of each study's main setup, then those of each further setup."""
    tables = []
    for index in range(max(len(results.comparisons) for results in studies)):
        included = [results for results in studies if index < len(results.comparisons)]
        tables += _create_setup_tables(included, index)
    return [table for table in tables if table.rows]


def _create_setup_tables(studies: Sequence[StudyResults], index: int) -> list[Table]:
    comparisons = [results.comparisons[index] for results in studies]
    tables = [
        main.create_main_table(comparisons),
        metrics.create_auroc_by_score_table(comparisons),
        metrics.create_accuracy_table(comparisons),
        detectors.create_related_work_table(comparisons),
        metrics.create_corruption_table(comparisons),
        metrics.create_gain_table(comparisons),
        detectors.create_detector_table(comparisons),
        metrics.create_balanced_accuracy_table(comparisons),
        metrics.create_calibration_table(comparisons),
        detectors.create_detector_settings_table(comparisons),
        metrics.create_detection_table(list(zip(studies, comparisons, strict=True))),
    ]
    for table in tables:
        table.caption = " ".join([table.caption, *(each.describe_setup() for each in comparisons)])
        if index > 0:
            table.name += f"_setup{index + 1}"
            table.title += f", setup {index + 1}"
    return tables
