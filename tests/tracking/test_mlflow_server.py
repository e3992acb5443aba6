"""The server behind `ood-tuner ui`: its token, and searches that track to it over HTTP."""

import contextlib
import select
import socket
import socketserver
import subprocess
import sys
import threading
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest
import requests
from helpers import SLOW_OBJECTIVE, wait_until
from tracking_helpers import STUDY, create_snapshot, create_store, write_snapshots

from tuner import api
from tuner.tracking.store import Store
from tuner.tracking.writer import MlflowWriter

GET_EXPERIMENT = "/ajax-api/2.0/mlflow/experiments/get?experiment_id=1"
DELETE_EXPERIMENT = "/ajax-api/2.0/mlflow/experiments/delete"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = create_store(tmp_path_factory.mktemp("served"))
    write_snapshots(store, create_snapshot())
    with api.ui(0, store=store.directory) as process:
        url = urlsplit(process.url)
        process.store, process.port, process.root_url = store, url.port, f"http://{url.netloc}"
        (process.token,) = parse_qs(url.query)["token"]
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture
def remote_store(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.root_url)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", server.token)
    return Store(tmp_path)


def test_the_url_logs_a_browser_in(server):
    with requests.Session() as browser:
        page = browser.get(server.url)
        assert "<title>MLflow</title>" in page.text
        assert server.token not in page.url
        response = browser.get(
            server.root_url + GET_EXPERIMENT, headers={"Origin": server.root_url}
        )
        assert response.json()["experiment"]["name"] == STUDY
        other_origin = {"Origin": f"http://127.0.0.1:{server.port + 1}"}
        assert (
            browser.get(server.root_url + GET_EXPERIMENT, headers=other_origin).status_code == 401
        )


@pytest.mark.parametrize(
    "credentials",
    [{}, {"params": {"token": "wröng"}}, {"headers": {"Authorization": "Bearer wrong"}}],
)
def test_a_request_without_the_token_reads_and_deletes_nothing(server, credentials):
    for path in "/", GET_EXPERIMENT, "/api/2.0/mlflow-artifacts/artifacts", "/graphql":
        assert requests.get(server.root_url + path, **credentials).status_code == 401
    body = {"experiment_id": "1"}
    response = requests.post(server.root_url + DELETE_EXPERIMENT, json=body, **credentials)
    assert response.status_code == 401
    assert server.store.client.get_experiment("1").lifecycle_stage == "active"


def test_the_token_is_in_no_argument_and_no_file(server):
    assert requests.get(server.url).ok
    process = psutil.Process(server.pid)
    for each in process, *process.children(recursive=True):
        assert server.token not in " ".join(each.cmdline())
    assert server.log_path.exists()
    for path in server.store.directory.rglob("*"):
        assert path.is_dir() or server.token.encode() not in path.read_bytes()


def test_each_start_has_a_new_token_and_a_used_port_is_refused(server, tmp_path):
    store = create_store(tmp_path)
    with pytest.raises(api.BadInput, match="cannot listen"):
        api.ui(server.port, store=store.directory)
    with api.ui(0, store=store.directory) as other_server:
        other_server.kill()
    assert "?token=" in other_server.url
    assert server.token not in other_server.url


def test_the_server_does_not_start_without_a_token(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_TOKEN", raising=False)
    command = [sys.executable, "-m", "tuner.tracking.server", tmp_path, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "set MLFLOW_TRACKING_TOKEN" in result.stderr


def test_a_client_without_the_token_is_told_which_variable_to_set(remote_store, monkeypatch):
    assert STUDY in [progress.study for progress in api.status()]
    monkeypatch.delenv("MLFLOW_TRACKING_TOKEN")
    with pytest.raises(api.BadInput, match="Set MLFLOW_TRACKING_TOKEN"):
        api.status()


def test_a_server_that_cannot_store_artifacts_is_refused_before_training(
    server, remote_store, workspace
):
    remote_store.client.create_experiment("blocked", "mlflow-artifacts:/blocked")
    server.store.artifact_directory.mkdir(exist_ok=True)
    blocking_path = server.store.artifact_directory / "blocked"
    blocking_path.write_text("a file instead of the directory")
    with pytest.raises(api.BadInput, match="cannot store artifacts at mlflow-artifacts:/blocked"):
        api.search(workspace.write_study(name="blocked"), store=workspace.store)
    assert api.results("blocked").empty

    blocking_path.unlink()
    assert MlflowWriter(remote_store, "blocked", None).close(retry_timeout=0)
    assert len(list(blocking_path.iterdir())) == 1  # Both checks used one run.


class Relay(socketserver.ThreadingTCPServer):
    """Forwards connections to `target_port`, and drops them all while `is_down`."""

    daemon_threads = True
    is_down = False

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.target_port = target_port

    def finish_request(self, client, _):
        with (
            contextlib.suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", self.target_port)) as target,
        ):
            while True:
                (source, *_), _, _ = select.select([client, target], [], [])
                content = source.recv(2**16)
                if self.is_down or not content:
                    return
                destination = target if source is client else client
                destination.sendall(content)


class OutageWatcher(api.Watcher):
    """Takes the relay down after the first epoch."""

    def __init__(self, relay):
        self.relay, self.has_reported_outage = relay, False
        self.names_ended_in_outage = []

    def on_message(self, message):
        self.has_reported_outage |= "MLflow is not accepting results" in message

    def on_progress(self, progress):
        if any(run.epoch_count for run in progress.runs):
            self.relay.is_down = True

    def on_trial_end(self, run):
        if self.relay.is_down:
            self.names_ended_in_outage.append(run.name)


def test_training_continues_through_an_outage_and_every_result_arrives(
    server, workspace, monkeypatch
):
    epoch_count = 16
    (workspace.directory / "slow.py").write_text(SLOW_OBJECTIVE)
    study = workspace.write_study(
        code="slow.py",
        objectives={"slow": {"pause": 0.02}},
        training={"epochs": epoch_count},
        search={"trials": 1, "min_accuracy": 0, "early_stopping": False},
    )
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", server.token)
    monkeypatch.setattr("tuner.tracking.retry_queue.RETRY_SECONDS", 0.1)
    monkeypatch.setattr("tuner.workflows.repository.FLUSH_TIMEOUT_SECONDS", 0.2)
    with Relay(server.port) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        uri = f"http://127.0.0.1:{relay.server_address[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        workspace.environment = {"MLFLOW_TRACKING_URI": uri}
        watcher = OutageWatcher(relay)
        with pytest.raises(api.Unfinished, match="Nothing is lost"):
            api.search(study, store=workspace.store, watcher=watcher)
        assert watcher.has_reported_outage
        assert watcher.names_ended_in_outage == ["slow-000"]
        with pytest.raises(api.Unfinished, match="Nothing is lost"):  # It starts in the outage.
            api.search(study, store=workspace.store)

        relay.is_down = False
        monkeypatch.setattr("tuner.workflows.repository.FLUSH_TIMEOUT_SECONDS", 30)
        api.search(study, store=workspace.store)
        assert [run.info.status for run in workspace.get_runs()] == ["FINISHED"] * 2
        (run,) = workspace.get_runs("trial")
        steps = [step for step, _ in workspace.get_metric_history(run)]
        assert steps == list(range(1, epoch_count + 1))
        artifacts = {artifact.path for artifact in workspace.mlflow.list_artifacts(run.info.run_id)}
        assert artifacts >= {"recipe.yaml", "model", "scores.npz"}
        relay.shutdown()


@pytest.fixture
def stopped_relay(server, monkeypatch):
    with Relay(server.port) as relay:
        relay.is_down = True
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{relay.server_address[1]}")
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", server.token)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setattr("tuner.tracking.retry_queue.RETRY_SECONDS", 0.1)
        yield relay
        relay.shutdown()


def test_a_search_starts_during_an_outage_and_only_its_store_deletes_it(
    server, stopped_relay, workspace, tmp_path
):
    study = workspace.write_study(
        name="offline", objectives=["contreg"], search={"trials": 1, "min_accuracy": 0}
    )
    workspace.environment = {"PYTHONUNBUFFERED": "1"}
    with workspace.start("search", study) as search:
        assert any("contreg-000 completed" in line for line in search.stdout), search.communicate()
        assert not server.store.client.get_experiment_by_name("offline")
        stopped_relay.is_down = False
        output = search.communicate(timeout=120)
    assert search.returncode == 0, output
    (trial,) = api.trials("offline", store=workspace.store).itertuples()
    assert (trial.outcome, trial.epochs) == ("completed", 8)
    assert api.load_model(trial.run_id, store=workspace.store).classes
    assert list(server.store.artifact_directory.glob(f"*/{trial.run_id}/artifacts/model/MLmodel"))

    with pytest.raises(api.BadInput, match="searched from another store"):
        api.delete("offline", store=tmp_path / "other")
    api.delete("offline", store=workspace.store)
    assert not server.store.client.get_experiment_by_name("offline")
    assert not list(server.store.artifact_directory.glob(f"*/{trial.run_id}/**/*.*"))


@pytest.mark.parametrize(
    ("study", "owner", "delivered_keys", "message"),
    [("taken", "second", [], "no record of"), ("purged", "first", ["a"], "lacks runs")],
)
def test_a_late_connection_writes_nothing_to_an_experiment_that_differs_from_the_record(
    server, stopped_relay, tmp_path, study, owner, delivered_keys, message
):
    write_snapshots(server.store, study=study, owner=f"{study} first")
    writer = MlflowWriter(Store(tmp_path), study, f"{study} {owner}", delivered_keys)
    assert writer.started_offline
    writer.enqueue(create_snapshot())
    stopped_relay.is_down = False
    wait_until(lambda: message in writer.last_error)
    assert not writer.close(retry_timeout=0)
    assert api.results(study).empty


@pytest.mark.slow
def test_two_studies_start_on_one_empty_store_while_the_ui_polls(workspace):
    study = workspace.write_study(objectives=["contreg"], training={"epochs": 60})
    searches = [workspace.start("search", study, "--set", f"name={name}") for name in "ab"]
    wait_until((workspace.store / "mlflow.db").exists)
    has_seen_running_run = False
    with workspace.start("ui", "--port", 0) as ui, requests.Session() as browser:
        try:
            url = next(line.strip() for line in ui.stdout if "http://" in line)
            search_url = browser.get(url).url.partition("#")[0] + "api/2.0/mlflow/runs/search"
            while any(search.poll() is None for search in searches):
                response = browser.post(search_url, json={"experiment_ids": ["1", "2"]})
                has_seen_running_run |= "RUNNING" in response.text
        finally:
            ui.terminate()
    with pytest.raises(requests.ConnectionError):
        requests.get(url)
    assert has_seen_running_run
    for name, search in zip("ab", searches, strict=True):
        assert search.returncode == 0, search.communicate()
        statuses = [run.info.status for run in workspace.get_runs("trial", name=name)]
        assert statuses == ["FINISHED"] * 9
