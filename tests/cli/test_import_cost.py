"""Entry points load only the libraries that they use. `make lint` checks the import direction."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "unexpected"),
    [
        ("tuner.execution.worker", {"optuna", "mlflow"}),
        ("tuner.reports.report, tuner.workflows.export", {"torch", "ray"}),
        ("tuner.cli", {"torch", "ray", "mlflow", "optuna", "numpy", "pydantic"}),
    ],
)
def test_entry_point_does_not_load_unused_libraries(modules, unexpected):
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not unexpected & set(loaded)
