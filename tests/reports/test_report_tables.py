"""Rows, notes and text encoding of a report, on synthetic studies."""

import csv
import io
import shutil
import subprocess
import warnings

import matplotlib
import numpy as np
import pytest
from report_helpers import UNIT_RANGE, SyntheticStudy, add_test_results, create_run, create_study
from search_helpers import create_recipe

from tuner.config.ranges import Range
from tuner.config.recipe import Training
from tuner.core.state import TrialState
from tuner.reports import tables
from tuner.reports.analysis import published
from tuner.reports.analysis.best_so_far import EpochTime, compute_improvements
from tuner.reports.analysis.notes import create_notes
from tuner.reports.analysis.results import StudyResults
from tuner.reports.analysis.sample import Sample
from tuner.reports.figures import canvas, fonts
from tuner.reports.figures.detection import convert_to_display_scale
from tuner.reports.tables.latex import to_latex
from tuner.reports.tables.table import Cell, Table

SPACES = {"cross_entropy": {"weight_decay": UNIT_RANGE}, "contreg": {"lambda": UNIT_RANGE}}
WINNER_VALUES = {
    "cross_entropy": {"weight_decay": 0.5, "dropout": 0},
    "contreg": {"lambda": 0.5, "dropout": 0},
}


def create_winners(**options):
    return [
        add_test_results(create_run(objective, 0, values, best_epoch_number=8), 0.8, **options)
        for objective, values in WINNER_VALUES.items()
    ]


def create_final_runs(objective, accuracy, start_time, values=None, seeds=(1, 2), **tags):
    values = WINNER_VALUES[objective] | (values or {})
    runs = []
    for seed in seeds:
        run = create_run(objective, start_time + seed, values, role="final", best_epoch_number=6)
        tags |= {"seed": str(seed), "variant": f"{values}"}
        runs.append(add_test_results(run, accuracy, **tags))
    return runs


def create_tables(results):
    created = tables.create_search_tables([results]) + tables.create_test_tables([results])
    return {table.name: table for table in created}


def read_column(table, column):
    index = table.columns.index(column)
    return {row.labels[-1]: row.cells[index].main_text for row in table.rows}


def test_other_parameters_get_a_labelled_row():
    runs = create_winners() + create_final_runs("contreg", 0.9, start_time=10)
    runs += create_final_runs("contreg", 0.6, start_time=20, values={"lambda": 0})
    results = StudyResults(create_study(runs, SPACES))
    created = create_tables(results)
    assert read_column(created["table2_accuracy"], "synthetic") == {
        "Cross-entropy": "80.00",
        "ContReg": "90.00 ± 0.00",
        "ContReg (λ=0)": "60.00 ± 0.00",
    }
    assert created["table5_entropy_gain"].columns == ["Cross-entropy", "ContReg", "ContReg (λ=0)"]
    assert "ContReg (λ=0) does not have the parameters of a present winner." in create_notes(
        results
    )


def test_the_winning_trial_keeps_its_row_when_only_other_parameters_were_trained():
    runs = create_winners() + create_final_runs("contreg", 0.6, 10, values={"lambda": 0})
    table = create_tables(StudyResults(create_study(runs, SPACES)))["table2_accuracy"]
    assert read_column(table, "synthetic")["ContReg"] == "80.00"


@pytest.mark.parametrize("tags", [{"setup": "long", "epochs": "300"}, {"test_data": "other"}])
def test_another_setup_gets_its_own_tables(tags):
    runs = create_winners() + create_final_runs("contreg", 0.95, 10, **tags)
    results = StudyResults(create_study(runs, SPACES))
    created = create_tables(results)
    main, other = created["table2_accuracy"], created["table2_accuracy_setup2"]
    assert read_column(main, "synthetic")["ContReg"] == "80.00"
    assert read_column(other, "synthetic") == {"ContReg": "95.00 ± 0.00"}
    assert "ID data inside, outlier data outside, mlp-32, 8 epochs, batch size 32" in main.caption
    assert f"mlp-32, {tags.get('epochs', 8)} epochs" in other.caption
    assert any(note.startswith("Setup 2 (") for note in create_notes(results))


def test_a_setup_is_described_by_the_recipe_keys_that_differ(monkeypatch):
    def load_recipe(study, run):
        momentum = 0.5 if run.role == "final" else 0.9
        return create_recipe(8).model_copy(update={"training": Training(momentum=momentum)})

    monkeypatch.setattr(SyntheticStudy, "load_recipe", load_recipe)
    runs = create_winners() + create_final_runs("contreg", 0.95, 10, setup="other")
    table = create_tables(StudyResults(create_study(runs, SPACES)))["table2_accuracy_setup2"]
    assert "batch size 32, training.momentum=0.5;" in table.caption


def test_a_setup_in_which_every_objective_was_retrained_replaces_the_search():
    runs = create_winners()
    for objective in SPACES:
        runs += create_final_runs(objective, 0.95, 10, setup="long", epochs="300")
    created = create_tables(StudyResults(create_study(runs, SPACES)))
    assert "table2_accuracy_setup2" not in created
    assert "300 epochs, batch size 32; the weights are from epoch 6" in (
        created["table2_accuracy"].caption
    )


def test_a_final_run_with_the_search_seed_is_left_out_of_the_mean():
    repeat = create_final_runs("contreg", 0.99, 10, seeds=[0])
    runs = create_winners() + repeat + create_final_runs("contreg", 0.9, 20)
    results = StudyResults(create_study(runs, SPACES))
    created = create_tables(results)
    assert read_column(created["table2_accuracy"], "synthetic")["ContReg"] == "90.00 ± 0.00"
    assert list(read_column(created["final_training"], "Best epoch").values()) == ["6, 6 of 8"]
    assert any(note.endswith(f"are left out: {repeat[0].name}.") for note in create_notes(results))


def test_tuning_gain_compares_the_winner_with_the_published_trial():
    baseline, winner = create_winners(auroc=0.9)
    winner.auroc_standard_error = 0.012
    trial = create_run("contreg", 1, {"lambda": 1}, auroc=0.7, tags={"published": "true"})
    runs = [baseline, winner, add_test_results(trial, accuracy=0.85, auroc=0.75)]
    created = create_tables(StudyResults(create_study(runs, SPACES)))
    table = created["tuning_gain"]
    expected = {
        "Published": "75.00",
        "Winner": "90.00",
        "Gain": "15.00",
        "95% interval": "not known",
    }
    assert read_column(table, "Test AUROC") == expected
    assert read_column(table, "Test accuracy")["Gain"] == "-5.00"
    assert read_column(table, "Validation AUROC")["Winner"] == "80.00 ± 1.20"
    standard_errors = read_column(created["winners"], "Standard error")
    assert standard_errors == {"Cross-entropy": "not known", "ContReg": "1.20"}


@pytest.mark.parametrize(
    ("baseline_range", "expected"),
    [
        (UNIT_RANGE, "24 trials for ContReg; 12 trials for ContRank; 1 trial for Cross-entropy."),
        (Range(low=0, high=0), "24 trials for ContReg; 12 trials for ContRank."),
    ],
)
def test_unequal_trial_counts_are_noted(baseline_range, expected):
    counts = {"cross_entropy": 1, "contreg": 24, "contrank": 12}
    runs = [create_run(name, n, {"x": 0}) for name in counts for n in range(counts[name])]
    spaces = {name: {"x": UNIT_RANGE} for name in counts} | {"cross_entropy": {"x": baseline_range}}
    notes = create_notes(StudyResults(create_study(runs, spaces)))
    assert notes[0] == f"The objectives were searched on unequal terms: {expected}"


def test_an_equal_and_finished_search_has_no_notes():
    assert create_notes(StudyResults(create_study(create_winners(), SPACES))) == []


@pytest.mark.parametrize(
    ("small_count", "chance", "average", "average_chance"),
    [(50, "4.76", "not averaged", "4.76 … 50.00"), (1000, "50.00", "50.00", "50.00")],
)
def test_aupr_is_averaged_only_at_one_chance_level(small_count, chance, average, average_chance):
    runs = create_winners(ood_counts={"small": small_count, "large": 1000})
    table = create_tables(StudyResults(create_study(runs, SPACES)))["detection_metrics"]
    rows = {
        labels[1]: dict(zip(table.columns, [cell.main_text for cell in cells], strict=True))
        for labels, cells in table.rows
    }
    assert rows["small"]["AUPR by chance"] == chance
    assert (rows["small"]["ID images"], rows["small"]["OOD images"]) == ("1000", str(small_count))
    assert rows["Average, unseen"]["AUPR"] == average
    assert rows["Average, unseen"]["AUPR by chance"] == average_chance
    assert rows["Average, unseen"]["AUROC"] == "80.00"


def test_an_imbalanced_test_accuracy_is_noted():
    runs = create_winners()
    runs[1].test_metrics["test_balanced_accuracy"] = 0.4
    results = StudyResults(create_study(runs, SPACES))
    table = create_tables(results)["balanced_accuracy"]
    assert read_column(table, "synthetic")["ContReg"] == "40.00"
    assert create_notes(results) == [
        "ContReg has test accuracy 80.0, but only 40.0 when balanced over classes."
    ]


def test_best_so_far_follows_the_arrival_of_interleaved_results():
    # On one worker: each trial trains 10 s up to the rung, then trial 2 finishes before trial 0.
    def create_trial(number, auroc, seconds, end_time, **fields):
        fields |= {"seconds": seconds, "start_time": 10 * number, "end_time": end_time}
        return create_run("cross_entropy", number, {"weight_decay": 0}, auroc=auroc, **fields)

    trials = [
        create_trial(0, auroc=0.7, seconds=30, end_time=70),
        create_trial(1, auroc=0.95, seconds=10, end_time=30, state=TrialState.PRUNED),
        create_trial(2, auroc=0.9, seconds=30, end_time=50),
    ]
    epoch_times = {trials[0]: [EpochTime(10, 10), EpochTime(60, 20), EpochTime(70, 30)]}
    progress = create_study(trials, SPACES).progress.objectives[0]
    assert compute_improvements(progress, epoch_times.get) == [(50, 0.9)]


def test_published_values_need_the_pairing_of_the_paper():
    assert published.has_pairing("fashion-mnist", "cifar10")
    assert not published.has_pairing("cifar10", "svhn")
    assert not published.has_pairing("cifar10-small", "cifar100-small")
    assert published.get_auroc("cifar100", "lsun-resize", "confidence", "contrank") == 62.17


def test_seed_noise_follows_welchs_test():
    baseline = Sample((90.0, 90.1, 89.9))
    assert Sample((89.0, 91.5, 90.4)).is_within_noise_of(baseline)
    assert Sample((95.0, 95.2, 94.9)).is_within_noise_of(baseline) is False
    assert Sample((95.0,)).is_within_noise_of(baseline) is None


def test_confidence_is_displayed_as_a_probability_in_both_formats():
    format1 = {"id/confidence": np.array([-0.8])}
    format2 = {"id/confidence": np.log([0.2 / 0.8]), "format": np.array(2)}
    for arrays in format1, format2:
        assert convert_to_display_scale(arrays, "id/confidence") == pytest.approx([0.8])


def create_table_with_text(text):
    table = Table("name", text, text, [text], [text])
    table.add_row([text], [Cell(text)])
    return table


def test_csv_text_cannot_start_a_formula():
    _, row = csv.reader(io.StringIO(create_table_with_text("=1+1").to_csv()))
    assert row[:2] == ["'=1+1", "'=1+1"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_any_script_compiles_and_the_file_names_the_engine_that_it_needs(tmp_path):
    latin_and_greek = to_latex(create_table_with_text("Ψηφία δοκιμής Ångström Łódź ß"))
    assert "lualatex" not in latin_and_greek
    code_points = [*range(0x20, 0x7F), *range(0xA0, 0x180), *range(0x370, 0x460)]
    table = create_table_with_text("日本語 한글 😀")
    table.add_row(["every character"], [Cell(" ".join(map(chr, code_points)))])
    other = to_latex(table)
    assert "% Some characters need lualatex or xelatex" in other
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}\listoftables"
    document = f"{preamble}\n{latin_and_greek}{other}\\end{{document}}"
    (tmp_path / "all.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    # The second pass reads the captions back from the list of tables.
    for _ in range(2):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True)
        assert result.returncode == 0, result.stdout[-1500:]


def test_figures_have_a_glyph_for_every_character():
    # Of Matplotlib's own fonts, only STIX has U+210A. U+0378 is unassigned, so no font has it.
    text = "δ \u210a 日本語 \u0378"
    assert fonts.escape_missing_characters("δ \u210a \u0378") == "δ \u210a [U+0378]"
    with matplotlib.rc_context({"font.family": fonts.find_font_families(text)}):
        figure, ((axes,),) = canvas.create_panels(1, 1)
        axes.plot([0, 1], label=canvas.format_legend_label(text))
        with warnings.catch_warnings(action="error"):
            canvas.render_figure(figure, "name", "title", "caption", [])
