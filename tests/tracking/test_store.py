"""A store's directory, its databases, and the tracking URIs that can replace mlflow.db."""

import contextlib
import os
import re
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import wait_until
from tracking_helpers import (
    STUDY,
    create_snapshot,
    create_store,
    execute_sql,
    hold_read_transaction,
    write_snapshots,
)

from tuner import api
from tuner.core.progress import ObjectiveProgress, Progress
from tuner.core.search_spec import SearchSpec
from tuner.errors import BadInput
from tuner.storage.checkpoint_storage import CHECKPOINT_FILE, CheckpointStorage
from tuner.storage.sqlite import ENGINE_OPTIONS, create_database_atomically, get_sqlite_uri
from tuner.tracking.heartbeat import publish_heartbeat
from tuner.tracking.reader import list_study_names, read_study
from tuner.tracking.store import Store
from tuner.tracking.writer import MlflowWriter


@pytest.fixture
def store(tmp_path):
    """A store with one study of one run."""
    store = create_store(tmp_path / "store")
    write_snapshots(store, create_snapshot(texts={"recipe.yaml": "text"}))
    return store


@pytest.fixture(scope="module")
def older_database(tmp_path_factory):
    """The content of a database with one study, at a schema that lacks some of today's tables."""
    import sqlalchemy
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    store = create_store(tmp_path_factory.mktemp("older"))
    write_snapshots(store, create_snapshot())
    engine = sqlalchemy.create_engine(store.uri, poolclass=sqlalchemy.NullPool)
    table_count = len(sqlalchemy.inspect(engine).get_table_names())
    while len(sqlalchemy.inspect(engine).get_table_names()) >= table_count:
        command.downgrade(_get_alembic_config(store.uri), "-1")
    return store.database_path.read_bytes()


def test_a_new_store_is_private_and_an_existing_directory_keeps_its_mode(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o750)
    for name, expected_mode in ("new", 0o700), ("shared", 0o750):
        with Store(tmp_path / name).lock_work_directory(STUDY, "search"):
            assert stat.S_IMODE((tmp_path / name).stat().st_mode) == expected_mode


def test_a_work_directory_has_one_lock_holder(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.storage.layout.LOCK_TIMEOUT_SECONDS", 0)
    store = Store(tmp_path)
    assert not store.is_abandoned(STUDY, "search", default=False)
    with store.lock_work_directory(STUDY, "search"):
        assert not store.is_abandoned(STUDY, "search", default=True)
        with (
            pytest.raises(BadInput, match="another process"),
            store.lock_work_directory(STUDY, "search"),
        ):
            pass
    assert store.is_abandoned(STUDY, "search", default=False)


def test_a_moved_store_finds_its_artifacts_at_a_path_with_uri_characters(store, tmp_path):
    moved_store = Store(shutil.move(store.directory, tmp_path / "é 100%41?"))
    (run,) = read_study(moved_store, STUDY).runs
    artifact_uri = moved_store.client.get_run(run.run_id).info.artifact_uri
    assert artifact_uri.startswith(moved_store.artifact_directory.as_uri())


def test_an_interrupted_creation_leaves_no_database_and_no_stale_file(tmp_path):
    path = tmp_path / "record.db"
    (tmp_path / ".killed.draft-journal").touch()

    def create_and_fail():
        with create_database_atomically(path) as temporary_path:
            execute_sql(temporary_path, "CREATE TABLE first (value); CREATE TABLE")

    with pytest.raises(sqlite3.OperationalError):
        create_and_fail()
    assert {path.name for path in tmp_path.iterdir()} <= {"record.lock"}


def test_a_killed_writers_temporary_files_are_removed_and_never_uploaded(tmp_path):
    checkpoints = CheckpointStorage(str(tmp_path))
    checkpoints.write_file("key", "results/model/weights", b"weights")
    for directory in "key", "key/results/model":
        (tmp_path / directory / ".killed.draft").touch()
    checkpoints.write_file("key", CHECKPOINT_FILE, b"checkpoint")
    with checkpoints.consume_results("key") as directory:
        assert [path.name for path in (directory / "model").iterdir()] == ["weights"]
    assert [path.name for path in (tmp_path / "key").iterdir()] == [CHECKPOINT_FILE]


@pytest.mark.parametrize("size", [0, 50, 4096 * 3, -4096, -100])
def test_a_truncated_database_is_named_and_left_unchanged(store, tmp_path, size):
    content = store.database_path.read_bytes()[:size]
    path = tmp_path / "mlflow.db"
    path.write_bytes(content)
    for command in api.status, lambda store: MlflowWriter(Store(store), STUDY, None):
        with pytest.raises(BadInput, match=re.escape(f"{path} is damaged")):
            command(store=tmp_path)
    assert path.read_bytes() == content


def test_our_own_older_database_is_migrated_with_a_backup(older_database, tmp_path, caplog):
    (tmp_path / "mlflow.db").write_bytes(older_database)
    assert [run.name for run in read_study(Store(tmp_path), STUDY).runs] == ["run a"]
    (backup_path,) = tmp_path.glob("mlflow.db.*.bak")
    assert str(backup_path) in caplog.text
    (tmp_path / "original.db").write_bytes(older_database)
    assert dump_database(backup_path) == dump_database(tmp_path / "original.db")


def test_a_migration_that_fails_halfway_changes_nothing(older_database, tmp_path, monkeypatch):
    def fail_upgrade(config, revision):
        connection = config.attributes["connection"]
        connection.exec_driver_sql("DROP TABLE metrics")
        connection.commit()
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr("alembic.command.upgrade", fail_upgrade)
    (tmp_path / "mlflow.db").write_bytes(older_database)
    with pytest.raises(api.Unfinished, match="disk is full"):
        api.status(store=tmp_path)
    assert (tmp_path / "mlflow.db").read_bytes() == older_database


def dump_database(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


@pytest.mark.parametrize(
    ("is_external", "script", "message"),
    [
        (True, "", "older MLflow"),
        (False, "DELETE FROM experiment_tags", "older MLflow"),
        (False, "UPDATE runs SET experiment_id = 0", "older MLflow"),
        (False, "UPDATE alembic_version SET version_num = 'newer'", "does not know"),
        (True, "DROP TABLE alembic_version", "does not know"),
    ],
)
def test_no_command_changes_a_database_that_is_not_ours(
    older_database, tmp_path, monkeypatch, is_external, script, message
):
    path = tmp_path / "mlflow.db"
    path.write_bytes(older_database)
    execute_sql(path, script)
    content = path.read_bytes()
    if is_external:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", get_sqlite_uri(path))
    for command in (
        api.status,
        lambda store: api.ui(0, store=store),
        lambda store: MlflowWriter(Store(store), STUDY, None),
    ):
        with pytest.raises(BadInput, match=message):
            command(store=tmp_path)
    assert path.read_bytes() == content


def test_only_a_write_command_creates_tables_in_an_empty_external_database(tmp_path, monkeypatch):
    path = tmp_path / "team.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_sqlite_uri(path))
    assert api.status(store=tmp_path) == []
    assert not path.exists()
    path.touch()
    with pytest.raises(BadInput, match="none yet"):
        api.results(STUDY, store=tmp_path)
    assert path.read_bytes() == b""
    write_snapshots(Store(tmp_path))
    assert list_study_names(Store(tmp_path)) == [STUDY]


PLUGIN_SOURCE = """
import os


def create_store(store_uri, artifact_uri):
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    assert store_uri == os.environ["MLFLOW_TRACKING_URI"]
    return SqlAlchemyStore(os.environ["PLUGIN_DATABASE"], os.environ["PLUGIN_ARTIFACTS"])
"""
PLUGIN_URI = "arn:aws:sagemaker:nowhere-1:000000000000:mlflow-tracking-server/lab"
PLUGIN_CLIENT = """
from tracking_helpers import Store, create_snapshot, write_snapshots

write_snapshots(Store(), create_snapshot("b", texts={"recipe.yaml": "text"}), study="hosted")
"""


def test_a_plugin_uri_is_passed_to_mlflow(store, tmp_path):
    """MLflow loads plugins when it is imported, so this needs a new process."""
    (tmp_path / "lab_plugin.py").write_text(PLUGIN_SOURCE)
    metadata_directory = tmp_path / "lab_plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: lab-plugin\nVersion: 1\n")
    entry_points = "[mlflow.tracking_store]\narn = lab_plugin:create_store\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    shutil.copy(Path(__file__).parents[1] / "tracking_helpers.py", tmp_path)
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": PLUGIN_URI,
        "PLUGIN_DATABASE": store.uri,
        "PLUGIN_ARTIFACTS": str(tmp_path / "hosted"),
    }
    subprocess.run([sys.executable, "-c", PLUGIN_CLIENT], cwd=tmp_path, env=environment, check=True)

    assert [run.name for run in read_study(store, "hosted").runs] == ["run b"]
    assert len(list((tmp_path / "hosted").rglob("recipe.yaml"))) == 1


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("uninstalled:a/b", "no installed MLflow plugin"),
        ("./mlruns", "is the directory"),
        ("file:///mlruns", "is the directory"),
    ],
)
def test_an_unusable_tracking_uri_is_explained(tmp_path, monkeypatch, uri, message):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(BadInput, match=message):
        api.status(store=tmp_path)


def test_an_optuna_write_waits_for_a_long_read_transaction(tmp_path, monkeypatch, caplog):
    import optuna

    monkeypatch.setattr("tuner.storage.sqlite.BUSY_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr("tuner.storage.sqlite.LOCK_WARNING_SECONDS", 0.1)
    path = tmp_path / "record.db"
    storage = optuna.storages.RDBStorage(get_sqlite_uri(path), engine_kwargs=ENGINE_OPTIONS)
    study = optuna.create_study(storage=storage)
    with ThreadPoolExecutor() as executor, hold_read_transaction(path):
        write = executor.submit(study.set_user_attr, "name", "value")
        wait_until(lambda: f"lock on {path}" in caplog.text, 10)
        assert not write.done()
    write.result()
    assert study.user_attrs == {"name": "value"}


@pytest.mark.parametrize("role", ["final", "sweep"])
def test_a_running_train_or_sweep_has_progress_on_every_machine(store, tmp_path, monkeypatch, role):
    def read_progress(store):
        return read_study(store, STUDY).fixed_progress

    spec = SearchSpec("contreg", "ContReg", 3, 4, 12, {}, "entropy", None)
    plan_progress = Progress(STUDY, [ObjectiveProgress(spec, [])])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    other_store = Store(tmp_path / "laptop")
    with store.lock_work_directory(STUDY, role), publish_heartbeat(store, role, plan_progress):
        write_snapshots(
            store,
            create_snapshot("of an earlier command", 4, "completed", role),
            create_snapshot("completed", 4, "completed", role, end_time=time.time() + 1),
            create_snapshot("running", 1, role=role),
        )
        wait_until(lambda: read_progress(store))
        for progress in read_progress(store)[role], read_progress(other_store)[role]:
            (objective,) = progress.objectives
            assert progress.state == "running"
            assert (objective.ended_count, objective.remaining_count) == (1, 2)
            assert objective.remaining_epoch_count == 7
    wait_until(lambda: not read_progress(store), 10)

    with pytest.raises(KeyboardInterrupt), publish_heartbeat(store, role, plan_progress):
        raise KeyboardInterrupt
    assert read_progress(other_store)[role].state == "stopped"
