"""MLflow's server and UI on loopback, behind the token in MLFLOW_TRACKING_TOKEN."""

import argparse
import logging
import os
import socket
import sys

from tuner.errors import BadInput, Unfinished
from tuner.tracking.store import Store, configure_mlflow

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
TOKEN_VARIABLE = "MLFLOW_TRACKING_TOKEN"
# No job runner, which would take six times the memory, and no outbound connections.
SERVER_SETTINGS = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
SHUTDOWN_TIMEOUT_SECONDS = 3


def create_listener(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise BadInput(f"--port {port}: cannot listen ({error}). Choose another.") from None


def run_server(store: Store, listener: socket.socket, token: str) -> None:
    """This replaces `mlflow server`, which cannot take over a socket that is already listening."""
    for name, value in SERVER_SETTINGS.items():
        os.environ.setdefault(name, value)
    configure_mlflow()
    _ = store.client  # Checks the schema, before the server could migrate it.
    import uvicorn
    from mlflow.server import constants
    from mlflow.server.fastapi_app import create_fastapi_app

    from tuner.tracking.authentication import TokenMiddleware

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store.uri
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = "mlflow-artifacts:/"
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = store.artifact_directory.as_uri()
    config = uvicorn.Config(
        TokenMiddleware(create_fastapi_app(), token),
        log_level="warning",
        access_log=False,  # It would record the token.
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    uvicorn.Server(config).run([listener])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="the directory of mlflow.db and artifacts/")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT)
    parser.add_argument("--fd", type=int, help="an inherited listening socket, instead of --port")
    options = parser.parse_args()
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        parser.error(f"set {TOKEN_VARIABLE} to the token that clients must send")
    if Store(options.store).is_remote_server:
        del os.environ["MLFLOW_TRACKING_URI"]  # On a cluster's head it names this server.
    try:
        if options.fd is None:
            listener = create_listener(options.port)
        else:
            listener = socket.socket(fileno=options.fd)
        run_server(Store(options.store), listener, token)
    except (BadInput, Unfinished) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
