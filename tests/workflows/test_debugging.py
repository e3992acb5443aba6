"""Debugging a loss: tracebacks, printed output, logged terms, and a trial in this process."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import COMMAND, CliWorkspace
from training_helpers import create_recipe_and_data, register_objective

from objectives.contreg import ContReg
from tuner import api
from tuner.config.loader import load_recipe
from tuner.core.trial_logs import KEPT_CHARACTER_COUNT, OUTPUT_FILE, merge_logs
from tuner.device import Device
from tuner.training.loss_terms import MAX_TERM_COUNT, LossTerms
from tuner.training.step import TrainStep
from tuner.training.streams import TrialStream
from tuner.training.tracing import find_capture_incompatibility
from tuner.training.trainer import Trainer

CPU = Device(torch.device("cpu"), torch.float32)
SOURCE = """from objectives.contreg import ContReg


class Top(ContReg):
    def logit_loss(self, logits, labels, outlier_logits):
        weight = self.values["lambda"]
        print("lambda is", weight)
        top = outlier_logits.topk(1 if weight == -1 else 99).values
        loss = super().logit_loss(logits, labels, outlier_logits)
        self.log("total", loss)
        self.log("top logit", top)
        return loss
"""
FAILING_LINE = 8


@pytest.fixture(scope="module")
def search(create_shared_directory, data_directory):
    """`top-000` completes, and the two other trials fail."""

    def run_search(directory):
        workspace = CliWorkspace(directory, data_directory)
        (directory / "top.py").write_text(SOURCE)
        study = workspace.write_study(
            code="top.py",
            objectives=["top"],
            training={"epochs": 3},
            search={"trials": 3, "min_accuracy": 0, "early_stopping": False},
            resources={"trials_per_worker": 3, "parallel": 3},
        )
        workspace.output = workspace.run("search", study).stdout

    return CliWorkspace(create_shared_directory("debugging", run_search), data_directory)


def read_artifact(workspace, run, name, directory):
    return Path(workspace.mlflow.download_artifacts(run.info.run_id, name, directory)).read_text()


def test_the_terminal_shows_the_failing_line_once(search):
    assert search.output.count(f'top.py", line {FAILING_LINE}, in logit_loss') == 1
    assert "top = outlier_logits.topk(" in search.output
    reasons = api.trials("patterns", objective="top", store=search.store).reason.dropna()
    assert len(reasons) == 2
    assert reasons.str.endswith(f"out of range (top.py, line {FAILING_LINE})").all()


def test_each_trial_has_its_own_output_and_traceback_as_artifacts(search, tmp_path):
    completed_run, *failed_runs = search.get_runs("trial", "top")
    lines = read_artifact(search, completed_run, "output.txt", tmp_path).splitlines()
    assert set(lines) == {"lambda is -1.0"}
    assert len(lines) > 3
    assert len(failed_runs) == 2
    for run in failed_runs:
        output = read_artifact(search, run, "output.txt", tmp_path)
        assert output == f"lambda is {run.data.params['lambda']}\n"
        assert f"line {FAILING_LINE}" in read_artifact(search, run, "traceback.txt", tmp_path)


def test_debug_repeats_the_trial_of_the_search_with_its_logged_terms(search):
    run = search.get_runs("trial", "top")[0]
    epochs = api.debug(search.directory / "study.yaml", "top")
    assert epochs["train/total"].tolist() == pytest.approx(epochs.train_loss.tolist())
    for metric in "train/total", "train/top logit", "val_auroc":
        tracked_values = [value for _, value in search.get_metric_history(run, metric)]
        assert epochs[metric].tolist() == pytest.approx(tracked_values, rel=0.05)


def test_debug_raises_the_exception_of_a_trial_in_this_process(search):
    study = search.directory / "study.yaml"
    with pytest.raises(RuntimeError, match="out of range") as raised:
        api.debug(study, "top-001", store=search.store)
    assert raised.traceback[-1].lineno + 1 == FAILING_LINE
    for target, message in ("top-009", "has no trial"), ("tops", "Did you mean 'top'"):
        with pytest.raises(api.BadInput, match=message):
            api.debug(study, target, store=search.store)


def test_pdb_opens_in_the_frame_of_the_loss(search):
    result = subprocess.run(
        [COMMAND, "debug", "study.yaml", "top-001", "--pdb"],
        cwd=search.directory,
        input="p 'in pdb', weight\ncontinue\n",
        capture_output=True,
        text=True,
        timeout=120,
    )
    weight = search.get_runs("trial", "top")[1].data.params["lambda"]
    assert f"('in pdb', {weight})" in result.stdout
    assert f'top.py", line {FAILING_LINE}' in result.stderr
    assert result.returncode == 1


@pytest.mark.slow
def test_a_trial_is_exported_with_its_tracked_code(search, tmp_path):
    workspace = CliWorkspace(shutil.copytree(search.directory, tmp_path / "copy"), None)
    # The first trial's run gets no test metrics, as a trial that did not win has none.
    workspace.mlflow.delete_tag(workspace.get_runs("trial", "top")[0].info.run_id, "test_ood")
    output = tmp_path / "configs"
    paths = api.export("patterns", output, trial="top-000", store=workspace.store)
    assert len(workspace.get_runs("export")) == 1
    assert load_recipe(paths["top-000"]).code == [str(output / "top-000/code/top.py")]
    assert (output / "top-000/code/top.py").read_text() == SOURCE
    with pytest.raises(api.Unfinished, match="out of range"):
        api.export("patterns", output, trial="top-001", store=workspace.store)
    assert not list(output.glob("top-001*"))


class Logging(ContReg):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        self.log("total", loss)
        self.log("rows", len(batch.labels))
        return loss


def test_a_loss_that_logs_can_be_captured(workspace):
    recipe, data = create_recipe_and_data(
        workspace, register_objective(Logging), CPU, model="mlp-32"
    )
    step = TrainStep(recipe, data, TrialStream(), seed=0)
    step.start_epoch(seed=0)
    assert find_capture_incompatibility(step) is None


def test_terms_are_means_over_the_steps_of_one_epoch(workspace):
    name = register_objective(Logging)
    trainer = Trainer(*create_recipe_and_data(workspace, name, CPU, model="mlp-32"))
    for _ in range(2):
        trainer.run_epoch()
    for epoch in trainer.history:
        assert epoch.loss_terms == pytest.approx({"total": epoch.loss, "rows": 32})


def test_logging_reads_no_value_on_the_host():
    """A meta tensor has no values, so reading one raises."""
    terms = LossTerms(torch.device("meta"))
    terms.add_value("term", torch.ones(3, device="meta", requires_grad=True))
    with pytest.raises(NotImplementedError, match="meta tensor"):
        terms.queue_means()


def test_invalid_and_excess_term_names_are_refused():
    terms = LossTerms(CPU.torch_device)
    with pytest.raises(ValueError, match="invalid name '../a'"):
        terms.add_value("../a", 1)
    for index in range(MAX_TERM_COUNT):
        terms.add_value(str(index), index)
    with pytest.raises(ValueError, match="exceeds the limit"):
        terms.add_value("excess", 1)


def test_long_output_keeps_its_beginning_and_its_end():
    logs, lines = {}, [f"{index:099}\n" for index in range(2000)]
    for line in lines:
        logs = merge_logs(logs, {OUTPUT_FILE: line})
    beginning, end = logs[OUTPUT_FILE].split("\n[... output omitted ...]\n")
    assert beginning == "".join(lines)[:KEPT_CHARACTER_COUNT]
    assert end == "".join(lines)[-KEPT_CHARACTER_COUNT:]
