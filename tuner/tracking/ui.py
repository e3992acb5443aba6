"""Starts the MLflow UI on a store, and builds URLs of its pages."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

from tuner.errors import BadInput
from tuner.tracking.experiments import iterate_experiments
from tuner.tracking.overview.links import format_fragment
from tuner.tracking.overview.update import update_overview
from tuner.tracking.overview.views import format_start_fragment
from tuner.tracking.server import DEFAULT_PORT, HOST, TOKEN_VARIABLE, create_listener
from tuner.tracking.store import Store

LOG_FILE = "ui.log"


class UiServer(subprocess.Popen[bytes]):
    # Contains the token, so it is a secret.
    url: str
    log_path: Path


def get_server_url(store: Store, port: int = DEFAULT_PORT) -> str:
    if store.uri.startswith(("http:", "https:")):
        return str(store).rstrip("/")
    return f"http://{HOST}:{port}"


def get_page_url(server_url: str, page: str) -> str:
    return f"{server_url}/{format_fragment(page)}"


def start_server(store: Store, port: int) -> UiServer:
    """On return the port is listening, so no other user's process can receive the token."""
    if store.is_remote_server:
        raise BadInput(f"MLFLOW_TRACKING_URI names a server, which has its own UI. Open {store}.")
    if not store.exists:
        raise BadInput(f"no runs in {store} yet. Run 'ood-tuner search', or name a --store.")
    token, log_path = secrets.token_hex(24), store.directory / LOG_FILE
    with create_listener(port) as listener:
        store.create_directory(store.directory)
        if not store.external_uri:  # Another database may hold other users' studies.
            for experiment in store.call_mlflow(lambda: list(iterate_experiments(store))):
                update_overview(store, experiment.experiment_id)
        fragment = store.call_mlflow(lambda: _select_start_fragment(store))
        # With -P, a module in the working directory cannot shadow an installed one.
        command = [sys.executable, "-P", "-m", "tuner.tracking.server", str(store.directory)]
        command += ["--fd", str(listener.fileno())]
        # Other users can read a process's arguments, but not its environment.
        environment = os.environ | {TOKEN_VARIABLE: token}
        with log_path.open("wb") as log:
            server = UiServer(
                command, env=environment, stdout=log, stderr=log, pass_fds=[listener.fileno()]
            )
        server_url = get_server_url(store, listener.getsockname()[1])
    server.url, server.log_path = f"{server_url}/?token={token}{fragment}", log_path
    return server


def _select_start_fragment(store: Store) -> str:
    """The newest study's runs: MLflow's list of experiments links to its view for traces."""
    experiment = next(iterate_experiments(store), None)
    if not experiment:
        return format_fragment("experiments")
    return format_start_fragment(experiment.experiment_id, experiment.tags)
