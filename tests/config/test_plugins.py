"""Plugin objectives, from the Python files that a study names under `code`."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tuner import api
from tuner.config.loader import load_study
from tuner.errors import BadInput

GUIDE = (Path(__file__).parents[2] / "docs/objectives.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"```python\n(.*?)```", GUIDE, re.S)[1]


def test_documented_plugin_is_searched_exported_and_retrained_without_its_file(workspace):
    project = workspace.directory / "project"
    project.mkdir()
    (project / "sibling.py").write_text("def get_offset():\n    return 0\n")
    source = "import sibling\n" + EXAMPLE.replace("return ", "return sibling.get_offset() + ")
    (project / "max_entropy.py").write_text(source)
    study_path = project / "study.yaml"
    study_path.write_text(re.search(r"```yaml\n(.*?)```", GUIDE, re.S)[1])
    overrides = ["search.trials=3", "training.epochs=3"]
    workspace.run("search", study_path, *(f"--set={override}" for override in overrides))
    trials = workspace.get_runs("trial", "max_entropy", name="own-loss")
    assert len({run.data.params["beta"] for run in trials}) == 3

    (project / "max_entropy.py").write_text(source + "# A comment changes nothing.\n")
    api.search(study_path, overrides, store=workspace.store)
    assert len(workspace.get_runs("trial", "max_entropy", name="own-loss")) == 3
    (project / "sibling.py").write_text("def get_offset():\n    return 1\n")
    api.search(study_path, overrides, store=workspace.store)
    trials = workspace.get_runs("trial", "max_entropy", name="own-loss")
    assert [run.data.tags.get("objective_revision") for run in trials] == 3 * [None] + 3 * ["2"]

    shutil.rmtree(project)
    config_paths = api.export("own-loss", workspace.directory / "configs", store=workspace.store)
    # The search's own seed repeats the winning trial.
    workspace.run("train", config_paths["max_entropy"], "--seeds", 1, "--set", "seed=0")
    (final,) = workspace.get_runs("final", name="own-loss")
    if final.data.tags["device"].startswith("cpu"):
        assert workspace.get_metric_history(final) == workspace.get_metric_history(
            workspace.mlflow.get_run(final.data.tags["source_run"])
        )


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("mine.py", "x = 1\nimport no_such_module", "line 2: ModuleNotFoundError"),
        ("mine.py", "raise SystemExit(3)", "line 1: SystemExit: 3"),
        ("mine.py", "def (", "SyntaxError"),
        ("mine.py", "x = 1", "defines 0 objectives"),
        ("mine.py", EXAMPLE.replace('"beta"', '"seed"'), "cannot be called 'seed'"),
        ("contreg.py", EXAMPLE, "'contreg' already"),
        ("my loss.py", EXAMPLE, "name it with letters"),
        ("absent.py", None, "does not exist"),
    ],
    ids=range(8),
)
def test_invalid_plugin_raises_and_restores_the_search_path(workspace, name, source, message):
    if source:
        (workspace.directory / name).write_text(source)
    search_path = list(sys.path)
    with pytest.raises(BadInput, match=message):
        load_study(workspace.write_study(code=name))
    assert sys.path == search_path


def test_plugin_of_one_study_is_unknown_to_the_next(workspace):
    (workspace.directory / "mine.py").write_text(EXAMPLE)
    load_study(workspace.write_study(code="mine.py", objectives=["mine"]))
    with pytest.raises(BadInput, match="unknown objective 'mine'"):
        load_study(workspace.write_study(objectives=["mine"]))
