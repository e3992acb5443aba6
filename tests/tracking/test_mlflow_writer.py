"""`MlflowWriter` against real MLflow on SQLite."""

import contextlib
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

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

from tuner.errors import BadInput
from tuner.tracking.reader import list_study_names, read_study
from tuner.tracking.writer import MlflowWriter


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.tracking.retry_queue.RETRY_SECONDS", 0.02)
    return create_store(tmp_path / "store")


def get_runs(store):
    return {run.data.tags["key"]: run for run in store.client.search_runs(["1"])}


def get_steps(store, run):
    return sorted(point.step for point in store.client.get_metric_history(run.info.run_id, "epoch"))


def list_artifacts(store, run):
    return {artifact.path for artifact in store.client.list_artifacts(run.info.run_id)}


def reject_inserts(store, table, condition="1"):
    execute_sql(
        store.database_path,
        f"""CREATE TRIGGER reject BEFORE INSERT ON {table} WHEN {condition}
        BEGIN SELECT RAISE(ABORT, 'rejected by the test'); END""",
    )


def test_a_snapshot_becomes_a_run_under_its_parent(store):
    child = create_snapshot("a", 1200, "completed", parent_key="p", texts={"recipe.yaml": "λ: 1"})
    write_snapshots(store, create_snapshot("p", 0, role="search"), child)

    runs = get_runs(store)
    run = runs["a"]
    assert (run.info.run_name, run.info.status) == ("run a", "FINISHED")
    assert (run.info.start_time, run.info.end_time) == (1_000_000, 2_200_000)
    assert run.data.params == {"lambda": "-1.0"}
    assert run.data.tags["mlflow.parentRunId"] == runs["p"].info.run_id
    assert run.data.tags["revision"] == child.revision
    assert get_steps(store, run) == list(range(1, 1201))
    (path,) = store.artifact_directory.rglob("recipe.yaml")
    assert path.read_text(encoding="utf-8") == "λ: 1"


def test_a_second_writer_resumes_a_run_without_duplicates(store):
    write_snapshots(store, create_snapshot("a", 2, "interrupted", status="KILLED"))
    write_snapshots(store, create_snapshot("a", 3))

    (run,) = store.client.search_runs(["1"])
    assert run.info.status == "RUNNING"
    assert "outcome" not in run.data.tags
    assert get_steps(store, run) == [1, 2, 3]


def test_an_unchanged_snapshot_writes_nothing(store):
    snapshot = create_snapshot("a", 2, "completed", texts={"recipe.yaml": "text"})
    write_snapshots(store, snapshot)
    content = store.database_path.read_bytes()
    write_snapshots(store, snapshot)
    assert store.database_path.read_bytes() == content


def test_a_deleted_trial_stays_deleted_and_a_deleted_parent_is_recreated(store):
    parent = create_snapshot("p", 0, role="search")
    writer = write_snapshots(store, parent, create_snapshot("a"))
    for run in writer.remote_runs.values():
        store.client.delete_run(run.run_id)
    writer = write_snapshots(store, parent, create_snapshot("a", 2))
    assert set(get_runs(store)) == {"p"}
    assert writer.remote_runs["a"].is_deleted


def test_failed_writes_are_retried_until_they_succeed(store):
    writer = MlflowWriter(store, STUDY, None)
    reject_inserts(store, "metrics")
    writer.enqueue(create_snapshot("a", 1))
    assert "rejected by the test" in wait_until(lambda: writer.last_error)
    writer.enqueue(create_snapshot("a", 3, "completed"))
    execute_sql(store.database_path, "DROP TRIGGER reject")

    assert writer.close(retry_timeout=20)
    (run,) = store.client.search_runs(["1"])
    assert get_steps(store, run) == [1, 2, 3]
    assert writer.last_error is None


def test_a_rejected_run_blocks_no_other_and_close_reports_it(store):
    writer = MlflowWriter(store, STUDY, None)
    reject_inserts(store, "params", "NEW.key = 'bad'")
    writer.enqueue(create_snapshot("a", params={"bad": "1"}, texts={"recipe.yaml": "text"}))
    writer.enqueue(create_snapshot("b", 2))
    wait_until(lambda: "b" in get_runs(store) and get_steps(store, get_runs(store)["b"]) == [1, 2])
    assert not writer.close(retry_timeout=0.1)


def test_failing_artifacts_block_no_metric_and_arrive_with_the_next_writer(store):
    store.artifact_directory.write_text("a file instead of the directory")
    snapshot = create_snapshot("a", 2, "completed", texts={"recipe.yaml": "text"})
    writer = MlflowWriter(store, STUDY, None)
    writer.enqueue(snapshot)
    wait_until(lambda: any(run.info.status == "FINISHED" for run in get_runs(store).values()))
    assert get_steps(store, get_runs(store)["a"]) == [1, 2]
    assert not writer.close(retry_timeout=0.1)
    assert "Not a directory" in writer.last_error

    store.artifact_directory.unlink()
    write_snapshots(store, snapshot)
    assert list_artifacts(store, get_runs(store)["a"]) == {"recipe.yaml"}


def test_a_slow_upload_blocks_no_metric_and_test_results_wait_for_the_model(store, tmp_path):
    results_directory = tmp_path / "results"
    results_directory.mkdir()
    (results_directory / "scores.npz").touch()
    can_upload = threading.Event()

    @contextlib.contextmanager
    def open_artifacts():
        can_upload.wait()
        yield results_directory

    evaluated = create_snapshot("a", 2, "completed", open_artifacts=open_artifacts)
    writer = MlflowWriter(store, STUDY, None)
    writer.enqueue(replace(evaluated, tags=evaluated.tags | {"test_ood": "{}"}))
    writer.enqueue(create_snapshot("b", 3))
    wait_until(lambda: "b" in get_runs(store) and get_runs(store)["b"].data.metrics)
    assert get_steps(store, get_runs(store)["a"]) == [1, 2]
    assert "test_ood" not in get_runs(store)["a"].data.tags

    can_upload.set()
    assert writer.close(retry_timeout=5)
    assert "test_ood" in get_runs(store)["a"].data.tags
    assert list_artifacts(store, get_runs(store)["a"]) == {"scores.npz"}


def test_a_long_read_transaction_outlasts_every_timeout_and_loses_nothing(store):
    import sqlalchemy

    def shorten_busy_timeout(connection, cursor, statement, parameters, *_):
        return statement.replace("busy_timeout = 20000", "busy_timeout = 20"), parameters

    writer = MlflowWriter(store, STUDY, None)
    listener = sqlalchemy.Engine, "before_cursor_execute", shorten_busy_timeout
    sqlalchemy.event.listen(*listener, retval=True)
    try:
        with ThreadPoolExecutor() as executor, hold_read_transaction(store.database_path):
            writer.enqueue(create_snapshot("a", 2, "completed"))
            is_delivered = executor.submit(writer.close, retry_timeout=0)
            time.sleep(0.5)
            assert not is_delivered.done()
            # The waiting writer keeps no other reader out.
            with contextlib.closing(sqlite3.connect(store.database_path, timeout=2)) as connection:
                assert connection.execute("SELECT count(*) FROM runs").fetchone() == (0,)
    finally:
        sqlalchemy.event.remove(*listener)
    assert is_delivered.result()
    assert get_steps(store, get_runs(store)["a"]) == [1, 2]


def test_an_experiment_accepts_one_search_record(store):
    write_snapshots(store, owner="first")
    with pytest.raises(BadInput, match="no record of"):
        MlflowWriter(store, STUDY, "second")


def test_a_deleted_experiment_is_refused_with_the_command_that_restores_it(store):
    write_snapshots(store)
    store.client.delete_experiment("1")
    with pytest.raises(BadInput, match="mlflow experiments restore -x 1"):
        MlflowWriter(store, STUDY, None)


@pytest.mark.parametrize("has_study_tag", [True, False], ids=["current", "release_0_1_0"])
@pytest.mark.parametrize("owner", ["record", None], ids=["search", "train"])
def test_runs_stay_in_a_renamed_experiment(store, owner, has_study_tag):
    write_snapshots(store, create_snapshot("a"), owner=owner)
    if not has_study_tag:
        store.client.delete_experiment_tag("1", "ood_tuner_study")
    store.client.rename_experiment("1", "paper")
    write_snapshots(store, create_snapshot("a"), create_snapshot("b"), owner=owner)

    assert list_study_names(store) == ["paper"]
    for name in "paper", STUDY:
        assert [run.name for run in read_study(store, name).runs].count("run b") == 1


def test_a_renamed_search_frees_its_name_for_another_store(store):
    from tuner.storage.trial_storage import RECORD_FILE, TrialStorage

    with (
        store.lock_work_directory(STUDY, "search") as directory,
        contextlib.closing(TrialStorage(directory / RECORD_FILE)) as storage,
    ):
        write_snapshots(store, create_snapshot("a"), owner=storage.attributes["id"])
    store.client.rename_experiment("1", "paper")
    write_snapshots(store, create_snapshot("b"), owner="another record")
    write_snapshots(store, create_snapshot("c", role="sweep"))

    assert {run.name for run in read_study(store, "paper").runs} == {"run a", "run c"}
    assert {run.name for run in read_study(store, STUDY).runs} == {"run b"}
