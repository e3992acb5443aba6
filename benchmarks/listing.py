"""The time of `ood-tuner trials` on a large study, whose trials are synthetic and not trained."""

import argparse
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tuner.config.loader import find_study, load_study
from tuner.config.study import Study
from tuner.core.epoch import EpochMetrics
from tuner.core.progress import ObjectiveProgress
from tuner.core.search_spec import SearchSpec
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.tracking.schema import create_parent_snapshot, create_trial_snapshot
from tuner.tracking.store import Store
from tuner.tracking.writer import MlflowWriter

OBJECTIVE = "contreg"
EPOCH_COUNT = 3
REPEAT_COUNT = 5


def create_trial(study: Study, number: int) -> Trial:
    values = study.get_published_values(OBJECTIVE) | {"lambda": random.uniform(-2, 0)}
    recipe = study.create_recipe(OBJECTIVE, values)
    trial = Trial(
        key=f"{number:032x}",
        study=study.name,
        name=f"{OBJECTIVE}-{number:03}",
        role="trial",
        objective=OBJECTIVE,
        number=number,
        recipe=recipe,
        values=recipe.values,
        start_time=time.time(),
        tags=dict.fromkeys(["sampler", "device", "node", "worker", "step_mode"], "synthetic"),
    )
    for epoch_number in range(1, EPOCH_COUNT + 1):
        metrics = random.random(), random.random()
        epoch = EpochMetrics(
            epoch_number, 1, *metrics, 1, time.time(), metrics, False, 1, 1, 1, 0.01
        )
        trial.add_epoch(epoch)
    trial.set_state(TrialState.COMPLETED, best_epoch=epoch)
    return trial


def write_study(store: Store, study: Study, trial_count: int) -> None:
    trials = [create_trial(study, number) for number in range(trial_count)]
    spec = SearchSpec(
        objective=OBJECTIVE,
        title=OBJECTIVE,
        trial_count=trial_count,
        epoch_count=EPOCH_COUNT,
        epoch_budget=trial_count * EPOCH_COUNT,
        space=study.get_space(OBJECTIVE),
        score="entropy",
        min_accuracy=0.5,
    )
    writer = MlflowWriter(store, study.name, None)
    progress = ObjectiveProgress(spec, trials)
    writer.enqueue(create_parent_snapshot(progress, {"number": "0"}, study.to_yaml(), False))
    for trial in trials:
        writer.enqueue(create_trial_snapshot(trial, {}))
    if not writer.close(retry_timeout=30):
        raise RuntimeError(writer.last_error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="written if it does not exist, and else reused")
    parser.add_argument("--trials", type=int, default=2000)
    options = parser.parse_args()
    study = load_study(find_study("digits"))
    if not options.store.exists():
        random.seed(0)
        write_study(Store(options.store), study, options.trials)
    command = [Path(sys.executable).with_name("ood-tuner"), "trials", study.name]
    for arguments in ["--sort", "-val_auroc"], ["--json"]:
        durations = []
        for _ in range(REPEAT_COUNT):
            start_time = time.perf_counter()
            output = subprocess.check_output([*command, "--store", options.store, *arguments])
            durations.append(time.perf_counter() - start_time)
        trial_count = output.count(f"{OBJECTIVE}-".encode())
        print(f"{' '.join(arguments)}: {trial_count} trials, {statistics.median(durations):.2f} s")


if __name__ == "__main__":
    main()
