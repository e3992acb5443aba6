"""The values that `tuner.api` returns."""

import pandas as pd

from tuner import api


def test_search_returns_the_dataframe_that_results_reads_from_mlflow(trained_study_copy):
    store = trained_study_copy.store
    trials = api.search(trained_study_copy.write_study(), store=store)
    trials = trials.set_index("name").sort_index()
    tracked_runs = api.results("patterns", store=store)
    assert tracked_runs.role.value_counts().to_dict() == {"trial": 32, "final": 8, "sweep": 6}
    tracked_trials = tracked_runs.query("role == 'trial'").set_index("name").sort_index()
    pd.testing.assert_frame_equal(trials, tracked_trials)

    (status,) = api.status("patterns", store=store)
    for objective, progress in status.to_json()["objectives"].items():
        ((_, row),) = trials[trials.winner & (trials.objective == objective)].iterrows()
        winner = progress["winner"]
        expected = winner["parameters"] | winner["test"] | {"val_auroc": winner["val_auroc"]}
        assert row[list(expected)].to_dict() == expected
