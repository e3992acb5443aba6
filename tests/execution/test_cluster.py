"""Two Ray nodes, S3, and MLflow on PostgreSQL, used from a laptop: each in its own namespaces."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import SLOW_OBJECTIVE, wait_until
from machines import PYTHON, TOKEN, Machine

pytestmark = pytest.mark.cluster

SERVICES, HEAD, WORKER, LAPTOP = (f"10.77.0.{number}" for number in (1, 2, 3, 4))
MLFLOW = {"MLFLOW_TRACKING_URI": f"http://{SERVICES}:5000"}
S3 = {
    "AWS_ENDPOINT_URL": f"http://{SERVICES}:9000",
    "AWS_ACCESS_KEY_ID": "the-test-key",
    "AWS_SECRET_ACCESS_KEY": "the-secret-of-the-bucket",
    "AWS_DEFAULT_REGION": "us-east-1",
}
EPOCH_COUNT, TRIAL_COUNT = 12, 6
LIST_RUNS_SCRIPT = """
import json, mlflow
client = mlflow.MlflowClient()
runs = client.search_runs([client.get_experiment_by_name("patterns").experiment_id])
def get_losses(run):
    return [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "train_loss")]
print(json.dumps([r.data.tags | {"status": r.info.status, "losses": get_losses(r)} for r in runs]))
"""


def start_services(machine):
    machine.run_command("ip", "link", "add", "lan", "type", "bridge")
    machine.run_command("ip", "address", "add", f"{SERVICES}/24", "dev", "lan")
    machine.run_command("ip", "link", "set", "lan", "up")
    initdb = Path(shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb")))
    as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    machine.run_command(
        *as_nobody, initdb, "--no-sync", "--username=mlflow", "--auth=trust", "database"
    )
    machine.start_daemon(
        "postgres", *as_nobody, initdb.with_name("postgres"), "-D", "database", "-k", ""
    )
    machine.start_daemon("s3", "moto_server", "--host", SERVICES, "--port", 9000)
    machine.wait_for_port(9000)
    machine.wait_for_port(5432)
    machine.run_command(
        PYTHON, "-c", "import boto3; boto3.client('s3').create_bucket(Bucket='lab')"
    )
    machine.start_daemon(
        "mlflow",
        *("mlflow", "server", "--host", SERVICES, "--workers", 1),
        *("--backend-store-uri", "postgresql://mlflow@127.0.0.1/postgres"),
        *("--artifacts-destination", "s3://lab/artifacts"),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )


def test_submitted_search_survives_node_loss_and_is_exported_from_a_laptop(data_directory):
    with contextlib.ExitStack() as machines:

        def create_machine(address, **environment):
            machine = machines.enter_context(Machine(data_directory, **environment))
            machine.connect_bridge(services, address)
            return machine

        def start_worker(address):
            machine = create_machine(address)
            machine.start_ray(address, f"--address={HEAD}:6379", "--num-cpus=1")
            return machine

        def list_runs():
            return json.loads(laptop.run_command(PYTHON, "-c", LIST_RUNS_SCRIPT))

        def list_trials():
            runs = [run for run in list_runs() if run["role"] == "trial"]
            return [run for run in runs if run["objective"] == "slow"]

        no_metadata = {"AWS_EC2_METADATA_DISABLED": "true"}
        services = machines.enter_context(Machine(data_directory, **S3, **no_metadata))
        start_services(services)
        head = create_machine(HEAD, OOD_TUNER_CHECKPOINTS="s3://lab/checkpoints", **MLFLOW, **S3)
        head.start_ray(HEAD, "--head", "--num-cpus=1", f"--dashboard-host={HEAD}")
        worker = start_worker(WORKER)
        laptop = create_machine(LAPTOP, RAY_API_SERVER_ADDRESS=f"http://{HEAD}:8265", **MLFLOW)
        services.wait_for_port(5000)

        for name in "inside.npz", "outliers.npz":
            shutil.copy(data_directory / name, head.directory / f"only-the-head-has-{name}")
        (laptop.directory / "slow.py").write_text(SLOW_OBJECTIVE)
        laptop.write_study(
            data={
                "in_distribution": "only-the-head-has-inside.npz",
                "outliers": "only-the-head-has-outliers.npz",
                "test_ood": None,
            },
            code="slow.py",
            objectives={"slow": {"pause": 0.05}},
            training={"epochs": EPOCH_COUNT},
            search={"trials": TRIAL_COUNT, "early_stopping": False},
        )
        assert "Running up to 2" in laptop.run("submit", "study.yaml").stdout

        def find_half_trained_runs():
            trials = list_trials()
            active = [run for run in trials if run.get("node") == WORKER and "outcome" not in run]
            ended_count = sum("outcome" in run for run in trials)
            if ended_count < 2:
                return []
            return [run for run in active if 2 <= len(run["losses"]) <= EPOCH_COUNT - 5]

        (interrupted_run,) = wait_until(find_half_trained_runs)
        worker.kill_node()
        worker = start_worker(WORKER)
        log = laptop.run("logs", "patterns", "--follow").stdout
        assert f"{interrupted_run['mlflow.runName']} lost its worker" in log
        assert laptop.get_status()["state"] == "finished"
        trials = list_trials()
        assert {run["node"] for run in trials} == {HEAD, WORKER}
        assert [run["outcome"] for run in trials] == ["completed"] * TRIAL_COUNT
        for run in trials:
            assert sorted(step for step, _ in run["losses"]) == list(range(1, EPOCH_COUNT + 1))

        # Retrained without interruption, the resumed trial has the same losses.
        laptop.run("export", "patterns", "-o", "configs")
        (resumed,) = (run for run in trials if run["key"] == interrupted_run["key"])
        load_recipe_script = f"""
import mlflow
(run,) = mlflow.search_runs(experiment_names=["patterns"], output_format="list",
                            filter_string="tags.`key` = '{resumed["key"]}'")
print(mlflow.artifacts.load_text(run.info.artifact_uri + "/recipe.yaml"))"""
        recipe = yaml.safe_load(laptop.run_command(PYTHON, "-c", load_recipe_script))
        recipe["code"] = "slow.py"
        (laptop.directory / "retrained.yaml").write_text(yaml.safe_dump(recipe))
        laptop.run("submit", "train", "retrained.yaml", "configs/slow.yaml", "--seeds", 1)
        laptop.run("logs", "--follow")
        finals = [run for run in list_runs() if run["role"] == "final"]
        assert sorted(resumed["losses"]) in [sorted(run["losses"]) for run in finals]
        assert WORKER in {run["node"] for run in finals}, "the new worker trained nothing"
        assert {run["status"] for run in list_runs()} == {"FINISHED"}

        laptop.run("report", "patterns", "-o", "report")
        assert "Slow" in (laptop.directory / "report/tables/table2_accuracy.md").read_text()
        assert (laptop.directory / "configs/slow/data/weights.safetensors").exists()
        assert not laptop.store.exists()
        assert not list(worker.directory.rglob("*.npz"))

        locations = [(head, "ray/session_latest/logs"), (worker, "ray"), (laptop, "configs")]
        for machine, directory in [*locations, (laptop, "report")]:
            patterns = ["-e", S3["AWS_SECRET_ACCESS_KEY"], "-e", TOKEN]
            grep = 'grep -RlF -D skip "$@" || [ $? = 1 ]'
            assert not machine.run_command("sh", "-c", grep, "sh", *patterns, directory)
        assert S3["AWS_SECRET_ACCESS_KEY"] not in json.dumps(list_runs()) + log
