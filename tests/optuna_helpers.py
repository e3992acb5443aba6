"""A search's record, as Optuna and optuna-dashboard read it."""

import json
from wsgiref.util import setup_testing_defaults

import optuna
import optuna_dashboard


def load_optuna_study(record_path, name):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{record_path}")


def read_dashboard_study(record_path, name):
    """Return what the dashboard's server sends to its page."""
    storage = optuna.storages.RDBStorage(f"sqlite:///{record_path}")
    environment = {"PATH_INFO": f"/api/studies/{storage.get_study_id_from_name(name)}"}
    setup_testing_defaults(environment)
    chunks = optuna_dashboard.wsgi(storage)(environment, lambda *arguments: None)
    return json.loads(b"".join(chunks))


def get_dashboard_name(trial):
    return next(each["value"] for each in trial["user_attrs"] if each["key"] == "name")
