"""`search.budget`, `search.sampler` and related studies, on real Ray, Optuna and MLflow."""

import json

from tuner import api


def test_a_budget_ends_a_large_search_with_a_scored_winner(workspace):
    search = {"trials": 100_000, "budget": "30s", "sampler": "random"}
    workspace.run("search", workspace.write_study(objectives=["contreg"], search=search))
    (status,) = json.loads(workspace.run("status", "--json").stdout)
    objective = status["objectives"]["contreg"]
    assert status["state"] == "finished"
    assert objective["trials"] == objective["ended"] < 100_000
    assert objective["winner"]["test"]["test_accuracy"] > 0.5


def test_a_new_study_tries_the_winner_of_a_related_one(search_copy):
    (earlier,) = api.status("patterns", store=search_copy.store)
    (path,) = search_copy.store.glob("studies/*/search/winners.json")
    content = json.loads(path.read_text())
    assert content["winners"]["contrank"] == earlier.winners["contrank"].values
    # The winner may have the published values, which are tried anyway.
    content["winners"]["contrank"]["gamma"] = -0.123
    path.write_text(json.dumps(content))
    search = {"trials": 4, "budget": "1h"}
    study = search_copy.write_study(name="related", objectives=["contrank"], search=search)
    api.search(study, store=search_copy.store)
    (progress,) = api.status("related", store=search_copy.store)
    trials = progress.objectives[1].runs
    assert len(trials) == 4
    assert trials[1].values == content["winners"]["contrank"]
