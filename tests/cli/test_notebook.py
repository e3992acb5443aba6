"""The example notebook, in a real kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tuner import api

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples/custom_loss.ipynb"
# A class without methods, which inherits from a class of another cell.
SUBCLASS_CELL = """
class Strong(TopPenalty):
    parameters = TopPenalty.parameters | {"beta": Parameter(7.0, low=5, high=9)}

assert len(api.debug(study, "strong", {"objectives": [Strong]}, epochs=1)) == 1
"""


def test_example_notebook_searches_plots_and_scores(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(SUBCLASS_CELL))
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    outputs = [each.get("data", {}) for cell in notebook.cells for each in cell.get("outputs", [])]
    assert any("image/png" in output for output in outputs)
    html = "".join(output.get("text/html", "") for output in outputs)
    for expected in "train/penalty", "<caption>top-penalty: finished", "ood_score":
        assert expected in html

    # The kernel has exited, so the class exists only in the store.
    store = tmp_path / "ood-runs"
    trials = api.trials("top-penalty", objective="top_penalty", store=store)
    assert trials.beta.nunique() == 8
    assert 1 < trials.k.nunique() <= 3
    api.export("top-penalty", tmp_path / "configs", store=store)
    source = (tmp_path / "configs/top_penalty/code/top_penalty.py").read_text()
    assert "def sum_top_probabilities" in source
