"""Updates of finished trials in Optuna's tables, which its storage API forbids.

Nothing here is read back by ood-tuner. It is what Optuna's own tools show.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from optuna.distributions import BaseDistribution, distribution_to_json
from sqlalchemy import Engine, text

from tuner.config.values import Value

UPDATE_STATE = text("UPDATE trials SET state = :state WHERE trial_id = :trial_id")
# optuna-dashboard reads only this list form of constraints. Optuna reads it too.
UPSERT_CONSTRAINTS = text(
    "INSERT INTO trial_system_attributes (trial_id, key, value_json) "
    "VALUES (:trial_id, 'constraints', :constraints) "
    "ON CONFLICT (trial_id, key) DO UPDATE SET value_json = excluded.value_json"
)
DELETE_PARAMS = text(
    "DELETE FROM trial_params WHERE param_name = :name "
    "AND trial_id IN (SELECT trial_id FROM trials WHERE study_id = :study_id)"
)
INSERT_PARAM = text(
    "INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json) "
    "VALUES (:trial_id, :name, :value, :distribution)"
)


class Standing(NamedTuple):
    """What the current accuracy floor and winner imply for a completed trial."""

    # The floor minus its accuracy. To Optuna, a trial is feasible if this is not positive.
    accuracy_deficit: float
    # It is not the winner, although its metric is at least as good.
    is_passed_over: bool


def write_standings(engine: Engine, standings: Mapping[int, Standing]) -> None:
    """`standings` is by trial id.

    optuna-dashboard's best trial is the best COMPLETE one, whatever its constraints. So a trial
    that is passed over keeps its value, but becomes PRUNED.
    """
    rows = [
        {
            "trial_id": trial_id,
            "state": "PRUNED" if standing.is_passed_over else "COMPLETE",
            "constraints": json.dumps([standing.accuracy_deficit]),
        }
        for trial_id, standing in standings.items()
    ]
    with engine.begin() as connection:
        connection.execute(UPDATE_STATE, rows)
        connection.execute(UPSERT_CONSTRAINTS, rows)


def replace_distribution(
    engine: Engine,
    study_id: int,
    name: str,
    distribution: BaseDistribution,
    values: Mapping[int, Value],
) -> None:
    """Optuna allows one list of choices for each parameter of a study. `values` is by trial id."""
    rows = [
        {
            "trial_id": trial_id,
            "name": name,
            "value": distribution.to_internal_repr(value),
            "distribution": distribution_to_json(distribution),
        }
        for trial_id, value in values.items()
    ]
    with engine.begin() as connection:
        connection.execute(DELETE_PARAMS, {"name": name, "study_id": study_id})
        if rows:
            connection.execute(INSERT_PARAM, rows)
