"""The URL fragments of MLflow's pages."""

from urllib.parse import urlencode

# Without it, MLflow opens its view for language-model traces.
WORKFLOW_QUERY = {"workflowType": "machine_learning"}


def format_fragment(page: str, **query: str) -> str:
    return f"#/{page}?{urlencode(WORKFLOW_QUERY | query)}"


def format_run_fragment(experiment_id: str, run_id: str | None, tab: str) -> str:
    return format_fragment(f"experiments/{experiment_id}/runs/{run_id}/{tab}")
