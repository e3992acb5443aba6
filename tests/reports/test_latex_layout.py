"""Tables fit a text width of 5.5 inches without being scaled, and lose no cell."""

import itertools
import json
import re

import numpy as np
import pytest
from report_helpers import (
    TITLES,
    UNIT_RANGE,
    add_test_results,
    create_run,
    create_study,
    typeset_tables,
)

from tuner.config.catalog import DETECTORS, SCORES
from tuner.reports import tables
from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.sample import Sample
from tuner.reports.tables.latex import to_latex
from tuner.reports.tables.table import Cell, Table

SET_MARKS = {"near-cifar100": "*†", "near-tiny-imagenet": "†", "far-places365": ""}
METRIC_NAMES = ("auroc", "aupr", "fpr95_ood_positive", "fpr95_id_positive")


def create_evaluated_run(generator, objective, number, role, **tags):
    values = {"lambda": 0.123456, "weight_decay": 0.000412345, "dropout": 0.1}
    if "published" in tags:
        values["lambda"] = 1
    auroc = 0.7 if "published" in tags else 0.9
    run = create_run(objective, number, values, auroc=auroc, role=role, best_epoch_number=8)
    tags |= {"detectors": json.dumps(dict.fromkeys(DETECTORS, {"temperature": 1000}))}
    ood_counts = dict.fromkeys(SET_MARKS, 26032)
    add_test_results(run, 1, ood_counts=ood_counts, marks=SET_MARKS, variant="a", **tags)
    scores = [*SCORES, *(f"{score}_mcd" for score in SCORES), *DETECTORS]
    names = [f"test_{'/'.join(key)}" for key in itertools.product(METRIC_NAMES, SET_MARKS, scores)]
    names += [f"detector_val_auroc/{name}" for name in DETECTORS]
    names += ["test_accuracy_mcd", "test_balanced_accuracy", "test_ece", "test_mce"]
    run.test_metrics |= {name: generator.uniform(0.5, 1) for name in names}
    return run


def test_six_objectives_with_all_detectors_have_no_overfull_box(tmp_path):
    generator, runs = np.random.default_rng(0), []
    for objective in TITLES:
        runs.append(create_evaluated_run(generator, objective, 0, "trial", published="clipped"))
        runs.append(create_evaluated_run(generator, objective, 1, "trial"))
        for seed in range(1, 3 if objective == "contreg" else 4):
            runs.append(create_evaluated_run(generator, objective, seed, "final", seed=str(seed)))
    spaces = dict.fromkeys(TITLES, {"lambda": UNIT_RANGE, "weight_decay": UNIT_RANGE})
    sections = tables.create_tables([StudyResults(create_study(runs, spaces))])
    created = {table.name: table for table in itertools.chain(*sections.values())}
    assert len(created["main"].rows) == 6 + 1 + 12

    sources = {name: to_latex(table) for name, table in created.items()}
    typeset_tables(tmp_path, sources.values())
    assert sources["main"].count(r"\begin{table}") == 1
    assert sources["detection_metrics"].count("(continued)") > 8
    for name, source in sources.items():
        means = [cell.mean_text for cell in created[name].cells if cell.sample]
        assert all(source.count(mean) >= means.count(mean) for mean in set(means))


@pytest.mark.parametrize(
    "text", ["W" * 100, "/a_b/Mm.png" * 30, "日本語" * 4, "Ψ&% word " * 60], ids=len
)
def test_long_text_wraps(tmp_path, text):
    name = text[:100]
    table = Table("name", "Title", text, ["Study", "Set", "Method"], [name, "Text", name])
    cells = [Cell(sample=Sample((100.0, 0.0)), is_best=True), Cell(text), Cell(name)]
    for study_name in name, "other":
        table.add_row([study_name, name, name], cells)
    typeset_tables(tmp_path, [to_latex(table)])


def test_the_seed_count_is_in_the_caption_and_only_exceptions_are_marked():
    table = Table("name", "Title", "Caption.", ["Method"], ["Value"])
    for values in (1.0, 2.0, 3.0), (4.0, 5.0, 6.0), (7.0,):
        table.add_row(["a"], [Cell(sample=Sample(values))])
    latex, markdown = to_latex(table), table.to_markdown()
    for text in latex, markdown:
        assert "over 3 seeds, or as many as a superscript gives." in text
    assert re.findall(r"[\d.]+\$\^\{\(\d\)\}", latex) == ["7.00$^{(1)}"]
    assert re.findall(r"[\d.]+⁽.⁾", markdown) == ["7.00⁽¹⁾"]
