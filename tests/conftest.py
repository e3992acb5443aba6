import os
import shutil
import signal

import pytest
from filelock import FileLock
from helpers import LONG_EPOCHS, CliWorkspace, write_patterns

# A background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # The other cores run other tests.
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "OOD_TUNER_STORE", "OOD_TUNER_CHECKPOINTS"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _isolate_data_cache(tmp_path_factory):
    os.environ["OOD_TUNER_DATA"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _isolate_plugins(monkeypatch):
    """Workers are sent every registered objective, and cannot import a test module's."""
    monkeypatch.setattr("tuner.config.plugins.PLUGINS", {})


@pytest.fixture(scope="session")
def create_shared_directory(tmp_path_factory):
    """Fills a directory once for all of pytest-xdist's processes."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def create(name, fill_directory):
        directory, marker_path = root / name, root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not marker_path.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                fill_directory(directory)
                marker_path.touch()
        return directory

    return create


@pytest.fixture(scope="session")
def data_directory(create_shared_directory):
    return create_shared_directory("data", write_patterns)


@pytest.fixture
def workspace(tmp_path, data_directory):
    return CliWorkspace(tmp_path, data_directory)


@pytest.fixture(scope="session")
def completed_search(create_shared_directory, data_directory):
    """A finished search of four objectives. A test that modifies it uses `search_copy`."""

    def run_search(directory):
        workspace = CliWorkspace(directory, data_directory)
        workspace.output = workspace.run("search", workspace.write_study()).stdout

    return CliWorkspace(create_shared_directory("completed_search", run_search), data_directory)


@pytest.fixture(scope="session")
def trained_study(create_shared_directory, completed_search):
    """That search, exported, retrained over two seeds, and swept."""

    def train_and_sweep(directory):
        workspace = _copy_workspace(completed_search, directory)
        workspace.run("export", "patterns", "-o", "configs")
        workspace.output = workspace.run("train", "configs", "--seeds", "2").stdout
        workspace.run("sweep", "patterns", "contreg", "λ", "--points", "3", "--seeds", "2")

    directory = create_shared_directory("trained_study", train_and_sweep)
    return CliWorkspace(directory, completed_search.data_directory)


@pytest.fixture
def long_study(workspace):
    return workspace.write_study(
        objectives=["contreg"],
        search={"trials": 4, "early_stopping": False},
        training={"epochs": LONG_EPOCHS},
    )


@pytest.fixture
def search_copy(tmp_path, completed_search):
    return _copy_workspace(completed_search, tmp_path)


@pytest.fixture
def trained_study_copy(tmp_path, trained_study):
    return _copy_workspace(trained_study, tmp_path)


def _copy_workspace(workspace, directory):
    shutil.copytree(workspace.directory, directory, dirs_exist_ok=True)
    return CliWorkspace(directory, workspace.data_directory)
