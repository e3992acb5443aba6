"""The text that the terminal shows for winners, final runs and running commands."""

from dataclasses import replace

import pytest

from tuner.core.progress import ObjectiveProgress, Progress
from tuner.core.run import Run
from tuner.core.search_spec import SearchSpec
from tuner.core.state import TrialState
from tuner.terminal.console import create_console
from tuner.terminal.formatting import format_run_result
from tuner.terminal.progress import render_progress, render_status
from tuner.workflows.status import StudyStatus

SPEC = SearchSpec(
    objective="contreg",
    title="ContReg",
    trial_count=1,
    epoch_count=8,
    epoch_budget=8,
    space={},
    score="entropy",
    min_accuracy=0.1,
)
WINNER = Run(
    study="pets",
    name="contreg-000",
    role="trial",
    objective="contreg",
    number=0,
    values={"lambda": -1},
    start_time=0,
    state=TrialState.COMPLETED,
    accuracy=0.34,
    auroc=0.9047,
    auroc_standard_error=0.0612,
    best_epoch_number=5,
    epoch_count=8,
    seconds=80,
    test_metrics={"test_accuracy": 0.3},
)


def to_text(renderable):
    console = create_console()
    with console.capture() as capture:
        console.print(renderable)
    return " ".join(capture.get().split())


def create_status(is_abandoned):
    final_run = replace(WINNER, name="contreg final, seed 1", role="final")
    runs = [final_run, replace(final_run, state=TrialState.RUNNING, epoch_count=2, seconds=20)]
    objective = ObjectiveProgress(replace(SPEC, trial_count=3, epoch_budget=24), runs)
    train = Progress("pets", [objective], is_abandoned=is_abandoned)
    search = Progress.from_search("pets", [SPEC], [WINNER])
    return StudyStatus("pets", search.objectives, commands={"train": train})


def test_winner_has_its_standard_error_best_epoch_and_caveat():
    progress = Progress.from_search("pets", [replace(SPEC, chance_accuracy=0.4)], [WINNER])
    text = to_text(render_progress(progress))
    assert "contreg 1/1 000 90.47 ± 6.12% 34.00% 5/8" in text
    assert "accuracy is balanced" in text
    assert "contreg-000 is at chance accuracy." in text


def test_format_1_winner_has_no_standard_error_and_is_not_called_balanced():
    winner = replace(WINNER, auroc_standard_error=None)
    text = to_text(render_progress(Progress.from_search("pets", [SPEC], [winner])))
    assert "90.47% 34.00%" in text
    assert "accuracy is not balanced" in text
    assert "balanced" not in format_run_result(winner)


def test_run_result_has_the_standard_error_and_the_best_epoch():
    assert format_run_result(WINNER) == (
        "contreg-000 completed after 8 epochs: val AUROC 90.47 ± 6.12%, "
        "balanced accuracy 34.00% at epoch 5 (λ=-1)"
    )


def test_status_shows_running_final_training_after_a_finished_search():
    status = create_status(is_abandoned=False)
    text = to_text(render_status(status))
    assert "pets, search: finished, 1 of 1 trials" in text
    assert "pets, train: running, 1 of 3 runs, about 2 min left" in text
    assert "at epoch 2/8" in text
    content = status.to_json()
    assert (content["state"], content["search_state"]) == ("running", "finished")
    assert content["seconds_left"] == pytest.approx(140, abs=1)
    assert content["commands"]["train"]["objectives"]["contreg"]["ended"] == 1


def test_status_shows_why_no_worker_has_started():
    reason = "No node could be launched [VcpuLimitExceeded]."
    trial = replace(WINNER, state=TrialState.WAITING, reason=reason)
    search = Progress.from_search("pets", [SPEC], [trial])
    assert reason in to_text(render_status(StudyStatus("pets", search.objectives)))


def test_status_shows_killed_final_training_as_stopped():
    status = create_status(is_abandoned=True)
    text = to_text(render_status(status))
    assert "pets, train: stopped, 1 of 3 runs" in text
    assert "1 interrupted" in text
    assert "at epoch" not in text
    assert status.state == "finished"
