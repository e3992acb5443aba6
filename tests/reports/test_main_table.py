"""The main table. Its numbers are computed again from MLflow, with none of the report's code."""

import csv
import json
import re
import time
from collections import defaultdict

import numpy as np
import pytest
import yaml
from mlflow.entities import Metric, RunTag
from report_helpers import UNIT_RANGE, add_test_results, create_run, create_study
from scipy.stats import ttest_ind

from tuner import api
from tuner.config.data import Data
from tuner.reports import tables
from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.sample import Sample, select_best_samples

TEST_METRICS = {"AUROC": "test_auroc", "FPR95": "test_fpr95_id_positive"}
NUMBER_PATTERN = r"\d+\.\d\d"


def compute_expected_rows(workspace, groups):
    """Return each row's values over seeds, by column. `groups` has each column's set names."""
    methods = {
        "Cross-entropy": ("cross_entropy", "entropy"),
        "CE+ℓ1": ("ce_l1", "entropy"),
        "ContReg": ("contreg", "entropy"),
        "ContRank": ("contrank", "entropy"),
        "Maximum softmax": ("cross_entropy", "confidence"),
    }
    rows = {}
    for title, (objective, score) in methods.items():
        seeds = [run.data.metrics for run in workspace.get_runs("final", objective)]
        assert len(seeds) == 2
        rows[title] = {"Accuracy": [100 * metrics["test_accuracy"] for metrics in seeds]}
        for group, set_names in groups.items():
            for metric_title, metric in TEST_METRICS.items():
                keys = [f"{metric}/{name}/{score}" for name in set_names]
                values = [100 * np.mean([metrics[key] for key in keys]) for metrics in seeds]
                rows[title][f"{group} {metric_title}"] = values
    return rows


def select_expected_bold(values_by_method, is_minimized):
    sign = 1 if is_minimized else -1
    ranking = sorted(values_by_method, key=lambda title: sign * np.mean(values_by_method[title]))
    best, selected = values_by_method[ranking[0]], []
    for title in ranking:
        values = values_by_method[title]
        is_equal = f"{np.mean(values):.2f}" == f"{np.mean(best):.2f}"
        if not is_equal and ttest_ind(values, best, equal_var=False).pvalue < 0.05:
            break
        selected.append(title)
    return selected


def randomize_test_metrics(workspace, marks):
    """The study's real results are nearly all 100%, which would hide a wrong metric or run."""
    generator, client = np.random.default_rng(0), workspace.mlflow
    timestamp = int(1000 * time.time())
    # The two seeds of an objective are close, so that some differences are significant.
    means = defaultdict(lambda: generator.uniform(0.6, 0.9))
    for run in sorted(workspace.get_runs("final"), key=lambda run: run.info.run_name):
        metrics = []
        for name in sorted(name for name in run.data.metrics if name.startswith("test_")):
            if not name.startswith("test_count"):
                value = generator.normal(means[run.data.tags["objective"], name], 0.01)
                metrics.append(Metric(name, value, timestamp, step=0))
        client.log_batch(run.info.run_id, metrics, tags=[RunTag("test_ood", json.dumps(marks))])


@pytest.mark.parametrize(
    ("marks", "groups"),
    [
        ({"outliers": "*†", "unseen": ""}, {"OOD*†": ["outliers"], "OOD": ["unseen"]}),
        ({"outliers": "†", "unseen": ""}, {"OOD†": ["outliers", "unseen"]}),
    ],
)
def test_every_number_and_bold_mark_matches_mlflow(trained_study_copy, marks, groups):
    workspace = trained_study_copy
    randomize_test_metrics(workspace, marks)
    expected = compute_expected_rows(workspace, groups)
    report_directory = workspace.directory / "report"
    api.report("patterns", report_directory, store=workspace.store)
    with (report_directory / "tables/main.csv").open(encoding="utf-8") as file:
        cells = list(csv.DictReader(file))
    assert [(cell["Method"], cell["column"]) for cell in cells] == [
        (title, column) for title, row in expected.items() for column in row
    ]
    expected_numbers, expected_bold_numbers = [], []
    for cell in cells:
        title, column = cell["Method"], cell["column"]
        mean, deviation = np.mean(expected[title][column]), np.std(expected[title][column], ddof=1)
        actual = float(cell["mean"]), float(cell["std"]), int(cell["seeds"])
        assert actual == pytest.approx((mean, deviation, 2), abs=1e-6)
        column_values = {name: row[column] for name, row in expected.items()}
        is_bold = title in select_expected_bold(column_values, column.endswith("FPR95"))
        assert ("best or tied" in cell["note"]) == is_bold
        expected_numbers += [mean, deviation]
        if is_bold:
            expected_bold_numbers.append(mean)
    assert len(expected["ContReg"]) < len(expected_bold_numbers) < len(cells)

    def read_text(name, pattern):
        return re.search(pattern, (report_directory / name).read_text(encoding="utf-8"), re.S)[1]

    bodies = {
        r"\*\*": read_text("tables/main.md", r"--:\|\n(.*)\|\n"),
        r"\\textbf\{": read_text("tables/main.tex", r"\\midrule(.*)\\bottomrule"),
        'class="best">': read_text("index.html", r"<tbody>(.*?)</tbody>"),
    }
    for bold_prefix, body in bodies.items():
        numbers = list(map(float, re.findall(NUMBER_PATTERN, body)))
        assert numbers == pytest.approx(expected_numbers, abs=0.00501)
        bold_numbers = list(map(float, re.findall(f"{bold_prefix}({NUMBER_PATTERN})", body)))
        assert bold_numbers == pytest.approx(expected_bold_numbers, abs=0.00501)


def create_main_table(in_distribution, test_ood, marks=()):
    """Set number n has an AUROC of 60 + 10 n."""
    data = {"in_distribution": in_distribution, "outliers": "outside", "test_ood": test_ood}
    labels = [source.label for source in Data.model_validate(data).test_ood]
    run = create_run("cross_entropy", 0, {"x": 0, "dropout": 0})
    add_test_results(run, 0.9, ood_counts=dict.fromkeys(labels, 100), marks=dict(marks))
    for number, label in enumerate(labels):
        run.test_metrics[f"test_auroc/{label}/entropy"] = 0.6 + 0.1 * number
    study = create_study([run], {"cross_entropy": {"x": UNIT_RANGE}})
    study_file = {"name": "a", "data": data, "objectives": ["cross_entropy"]}
    study.experiment_tags["study_file"] = yaml.safe_dump(study_file)
    (table,) = tables.create_tables([StudyResults(study)])["main"]
    return table


def read_aurocs(table):
    cells = zip(table.columns, table.rows[0].cells, strict=True)
    return {name[:-6]: cell.main_text for name, cell in cells if name.endswith(" AUROC")}


@pytest.mark.parametrize(
    ("in_distribution", "test_ood", "expected"),
    [
        ("cifar10", ["svhn", "lsun-resize", "cifar100"], {"Near": "80.00", "Far": "65.00"}),
        ("/a", ["/far-b", "/near-c", "/d"], {"Near": "70.00", "Far": "60.00", "Other": "80.00"}),
        ("/a", ["/b", "svhn"], {"OOD": "65.00"}),
        ({"source": "/a", "classes": [0]}, [{"source": "/a", "classes": [1]}], {"Near": "60.00"}),
        (
            "cifar10",
            [{"source": "svhn", "group": "near"}, "cifar100", {"source": "/b", "group": "X-ray"}],
            {"Near": "65.00", "X-ray": "80.00"},
        ),
    ],
)
def test_sets_are_averaged_by_group(in_distribution, test_ood, expected):
    assert read_aurocs(create_main_table(in_distribution, test_ood)) == expected


def test_a_set_that_supplied_outliers_is_averaged_apart_and_marked():
    marks = {"near-a": "*", "near-b": "†"}
    table = create_main_table("/id", ["/near-a", "/near-b", "/near-c"], marks)
    assert read_aurocs(table) == {"Near*": "60.00", "Near†": "75.00"}
    assert "Near†: near-b†, near-c." in table.legend
    assert table.legend.endswith("From 1 seed. * supplied the training outliers. † was tuned on.")


def test_only_a_test_set_has_a_group():
    data = {"in_distribution": "a", "outliers": {"source": "b", "group": "near"}}
    assert Data.model_validate(data).test_sets[0].group == "near"
    with pytest.raises(ValueError, match="'b' has a group, but only OOD test sets are grouped"):
        Data.model_validate(data | {"test_ood": ["b"]})


def test_a_large_variance_does_not_tie_a_sample_below_a_significantly_worse_one():
    best, tied = Sample((95.0, 95.2, 94.9)), Sample((94.0, 95.5, 94.4))
    one_seed, worse, noisy = Sample((95.0,)), Sample((90.0, 90.1, 89.9)), Sample((60.0, 99.0, 80.0))
    assert noisy.is_within_noise_of(best)
    samples = [noisy, worse, Sample(), one_seed, tied, best]
    assert select_best_samples(samples, is_minimized=False) == [best, tied]
    equal = [Sample((1.001,)), Sample((1.002,))]
    assert select_best_samples([Sample((1.01,)), *equal], is_minimized=True) == equal
