"""Reports of real searches, final runs and sweeps."""

import csv
import json
import re
import shutil
import statistics
from html.parser import HTMLParser

import numpy as np
import pytest
from report_helpers import extract_format1_archive, typeset_tables

from tuner import api
from tuner.reports import tables
from tuner.reports.analysis.best_so_far import load_epoch_times
from tuner.reports.analysis.results import StudyResults
from tuner.tracking.reader import read_study
from tuner.tracking.store import Store

SPECIAL_CHARACTERS = "=1+1 a_b & 5% <b> $x^2$ #{~}\\ é Ψ 日本"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def read_cells(directory, table_name, **filters):
    """Return the CSV lines that match `filters`, in whose keys `_` stands for a space."""
    expected = {key.replace("_", " "): value for key, value in filters.items()}
    with (directory / "tables" / f"{table_name}.csv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if expected.items() <= row.items()]


def create_tables(store_directory, name="patterns"):
    studies = [StudyResults(read_study(Store(store_directory), name))]
    return {table.name: table for each in tables.create_tables(studies).values() for table in each}


def test_cells_have_the_mean_and_standard_deviation_of_the_final_runs(
    trained_study, report_directory
):
    def get_aurocs(objective):
        runs = trained_study.get_runs("final", objective)
        return [100 * run.data.metrics["test_auroc/unseen/entropy"] for run in runs]

    def read_gain_cell(ood_set, column):
        (cell,) = read_cells(
            report_directory, "table5_entropy_gain", OOD_set=ood_set, column=column
        )
        return cell

    aurocs, baseline_aurocs = get_aurocs("contreg"), get_aurocs("cross_entropy")
    cell = read_gain_cell("unseen", "ContReg")
    assert float(cell["mean"]) == pytest.approx(statistics.mean(aurocs))
    assert float(cell["std"]) == pytest.approx(statistics.stdev(aurocs), abs=1e-6)
    expected_gain = 100 * (sum(aurocs) / sum(baseline_aurocs) - 1)
    assert float(cell["gain_percent"]) == pytest.approx(expected_gain, abs=1e-5)
    run_ids = {run.info.run_id for run in trained_study.get_runs("final", "contreg")}
    assert set(cell["runs"].split()) == run_ids
    assert read_gain_cell("Average, unseen", "ContReg")["mean"] == cell["mean"]
    assert read_gain_cell("outliers*†", "ContRank+MCD")["seeds"] == "2"
    corruption_cells = read_cells(report_directory, "table4_corruption_error")
    assert {cell["note"] for cell in corruption_cells} == {"no run"}
    assert not any(cell["published"] for cell in read_cells(report_directory, "table2_accuracy"))


def test_search_tables_show_the_stored_trials(trained_study, report_directory):
    study = read_study(Store(trained_study.store), "patterns")
    winner = study.progress.winners["contreg"]
    cells = read_cells(report_directory, "winners", Objective="ContReg")
    notes = {cell["column"]: cell["note"] for cell in cells}
    assert notes["Best epoch"] == f"{winner.best_epoch_number} of 8"
    assert notes["Standard error"] == f"{100 * winner.auroc_standard_error:.2f}"
    published = trained_study.get_runs("trial", "contreg")[0]
    filters = {"Objective": "ContReg", "Trial": "Published", "column": "Test accuracy"}
    (cell,) = read_cells(report_directory, "tuning_gain", **filters)
    assert cell["note"] == f"{100 * published.data.metrics['test_accuracy']:.2f}"
    last_epoch = max(load_epoch_times(study, winner))
    assert last_epoch.total_seconds == winner.seconds
    assert winner.start_time < last_epoch.end_time <= winner.end_time


def test_the_page_is_self_contained_and_links_to_runs(trained_study, report_directory):
    page = ParsedPage(report_directory / "index.html")
    image_sources = page.get_attribute_values("src")
    assert len(image_sources) == len(list(report_directory.glob("figures/*.pdf"))) == 14
    assert all(source.startswith("data:image/png") for source in image_sources)
    links = page.get_attribute_values("href")
    anchors = {link[1:] for link in links if link.startswith("#runs-")}
    assert anchors <= set(page.get_attribute_values("id"))
    for run in trained_study.get_runs("final") + trained_study.get_runs("sweep"):
        assert any(f"/runs/{run.info.run_id}?" in link for link in links)
    (report_run,) = trained_study.get_runs("report")
    artifacts = trained_study.mlflow.list_artifacts(report_run.info.run_id)
    assert {artifact.path for artifact in artifacts} == {"index.html", "tables", "figures"}


def test_tables_depend_on_mlflow_only_and_omit_deleted_runs(trained_study_copy, report_directory):
    workspace = trained_study_copy
    shutil.rmtree(workspace.store / "studies")
    before = {name: table.to_csv() for name, table in create_tables(workspace.store).items()}
    csv_paths = report_directory.glob("tables/*.csv")
    assert before == {path.stem: path.read_text(encoding="utf-8") for path in csv_paths}
    workspace.mlflow.delete_run(workspace.get_runs("final", "contreg")[0].info.run_id)
    assert create_tables(workspace.store)["table2_accuracy"].to_csv() != before["table2_accuracy"]


def test_final_runs_are_reported_without_their_search(trained_study_copy):
    workspace = trained_study_copy
    for run in workspace.get_runs():
        if run.data.tags["role"] != "final":
            workspace.mlflow.delete_run(run.info.run_id)
    api.report("patterns", workspace.directory / "report", store=workspace.store)
    (cell,) = read_cells(workspace.directory / "report", "table2_accuracy", Method="ContRank")
    assert cell["seeds"] == "2"


def test_two_studies_one_unfinished_and_with_special_characters(search_copy):
    ood_set = {"source": str(search_copy.data_directory / "unseen.npz"), "name": "_a&b 日本"}
    study_path = search_copy.write_study(
        name=SPECIAL_CHARACTERS,
        data={"test_ood": [ood_set]},
        objectives=["contreg"],
        search={"trials": 3},
    )
    search_copy.run("search", study_path)
    (baseline,) = search_copy.get_runs("trial", "cross_entropy", SPECIAL_CHARACTERS)
    search_copy.mlflow.delete_run(baseline.info.run_id)
    directory = search_copy.directory / "report"
    names = ["patterns", SPECIAL_CHARACTERS]
    page = ParsedPage(api.report(names, directory, store=search_copy.store))

    assert f"{SPECIAL_CHARACTERS}: The search is not finished: 3 of 4 trials" in page.text
    assert "b" not in {tag for tag, _ in page.elements}
    cells = read_cells(directory, "table2_accuracy", Method="ContReg")
    cells_by_study = {cell["column"]: cell for cell in cells}
    assert cells_by_study["patterns"]["seeds"] == "1"
    assert cells_by_study[f"'{SPECIAL_CHARACTERS}"]["note"] == "no run"
    markdown = (directory / "tables/table2_accuracy.md").read_text(encoding="utf-8")
    assert not re.search(r"(?<!\\)<b", markdown)

    settings = read_cells(directory, "differing_settings", Setting="search.trials.contreg")
    assert [cell["note"] for cell in settings] == ["8", "3"]
    keys = {cell["Setting"] for cell in read_cells(directory, "differing_settings")}
    assert keys == {
        "data.test_ood",
        "objectives",
        "search.trials.contreg",
        "search.trials.cross_entropy",
    }
    overlay_names = {path.stem for path in directory.glob("figures/overlay_*.pdf")}
    assert overlay_names == {"overlay_accuracy_against_auroc", "overlay_best_so_far"}
    assert f"{SPECIAL_CHARACTERS}: contreg-000 (completed)" in page.text

    sources = [path.read_text(encoding="utf-8") for path in directory.glob("tables/*.tex")]
    for packages in "booktabs", "booktabs,graphicx":
        typeset_tables(directory, sources, packages)


def test_a_group_is_added_to_a_finished_search_without_new_results(search_copy):
    def read_test_metrics():
        return [run.data.metrics for run in search_copy.get_runs("trial")]

    metrics = read_test_metrics()
    paths = [str(search_copy.data_directory / name) for name in ("outliers.npz", "unseen.npz")]
    test_ood = [paths[0], {"source": paths[1], "group": "far"}]
    search_copy.run("search", search_copy.write_study(data={"test_ood": test_ood}))
    columns = create_tables(search_copy.store)["main"].columns
    assert columns[1::2] == ["Far AUROC", "Other*† AUROC"]
    assert read_test_metrics() == metrics


def test_failures_are_the_worst_ranked_test_images(trained_study, report_directory, tmp_path):
    for set_label, key, sign in ("unseen", "ood/unseen", 1), ("inside", "id", -1):
        filters = {"Method": "ContReg", "Set": set_label, "column": "Input"}
        cells = read_cells(report_directory, "failures", **filters)
        path = trained_study.mlflow.download_artifacts(cells[0]["runs"], "scores.npz", tmp_path)
        arrays = np.load(path)
        rows = np.argsort(sign * arrays[f"{key}/entropy"], kind="stable")[:8]
        assert [cell["note"] for cell in cells] == [f"x_test[{row}]" for row in rows]
        images = np.load(trained_study.data_directory / f"{set_label}.npz")["x_test"]
        np.testing.assert_array_equal(arrays[f"failures/{key}/images"], images[rows])


def test_a_tuning_gain_lies_within_its_interval(report_directory):
    for column in "Test AUROC", "Test accuracy":
        cells = read_cells(report_directory, "tuning_gain", Objective="ContRank", column=column)
        notes = {cell["Trial"]: cell["note"] for cell in cells}
        low, high = json.loads(notes["95% interval"])
        assert low < float(notes["Gain"]) < high


def test_format1_image_counts_come_from_the_score_arrays(tmp_path):
    extract_format1_archive(tmp_path)
    created = create_tables(tmp_path / "ood-runs", "format1")
    assert "failures" not in created
    assert [cell.main_text for cell in created["main"].rows[1].cells] == ["98.33", "91.67", "43.33"]
    table = created["detection_metrics"]
    cells = dict(zip(table.columns, [cell.main_text for cell in table.rows[0].cells], strict=True))
    assert (cells["ID images"], cells["OOD images"], cells["AUPR by chance"]) == (
        "60",
        "60",
        "50.00",
    )
