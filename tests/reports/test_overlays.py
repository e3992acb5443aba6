"""The figures that overlay several studies."""

from dataclasses import replace

from report_helpers import UNIT_RANGE, create_run, create_study, extract_format1_archive

from tuner.reports import figures
from tuner.reports.analysis.results import StudyResults
from tuner.tracking.reader import read_study
from tuner.tracking.store import Store


def test_roc_curves_of_a_shared_test_set_are_overlaid(completed_search, tmp_path):
    extract_format1_archive(tmp_path)
    stores = {"patterns": completed_search.store, "format1": tmp_path / "ood-runs"}
    studies = [StudyResults(read_study(Store(path), name)) for name, path in stores.items()]
    overlays = {figure.name: figure for figure in figures.render_overlays(studies)}
    assert list(overlays) == [
        "overlay_accuracy_against_auroc",
        "overlay_best_so_far",
        "overlay_roc",
    ]
    for figure in overlays.values():
        assert {run.study for run in figure.runs} == set(stores)


def test_studies_with_different_metrics_are_overlaid_by_auroc():
    studies = []
    for metric, tuned_utility in ("auroc", None), ("fpr95", (0.3, 0.01)):
        fields = {"tags": {"metric": metric}, "tuned_utility": tuned_utility}
        trial = create_run("cross_entropy", 0, {"x": 0}, auroc=0.8, **fields)
        study = replace(create_study([trial], {"cross_entropy": {"x": UNIT_RANGE}}), name=metric)
        study.specs["cross_entropy"] = replace(study.specs["cross_entropy"], metric=metric)
        studies.append(StudyResults(study))
    (figure,) = figures.render_overlays(studies)
    assert [hotspot.lines[1] for hotspot in figure.hotspots] == ["accuracy 90.00, AUROC 80.00"] * 2
