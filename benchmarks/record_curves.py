"""Record the learning curves that `benchmarks.replay` replays: every setting, none stopped early.

A run has EPOCH_COUNT epochs of `--steps` batches each, whatever the size of the data set.
"""

import argparse
import csv
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from scipy.stats import qmc

from tuner.config.ranges import get_searched_ranges
from tuner.config.study import Study
from tuner.core.run import BASELINE
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.evaluation import metrics
from tuner.evaluation.inference import collect_prediction
from tuner.training.trainer import DivergenceError, Trainer
from tuner.training.weight_average import WeightAverage

EPOCH_COUNT = 128
FORECAST_EPOCHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
MAX_AVERAGED_STEP_COUNT = 64
SETTING_COUNTS = {BASELINE: 1, "contrank": 24, "contreg": 12, "outlier_exposure": 12}
PREFIX_EPOCH_COUNTS = {"prefix_quarter": EPOCH_COUNT // 4, "prefix_half": EPOCH_COUNT // 2}
# A branch from the finished baseline, and each proxy, has its own schedule of this length.
SHORT_EPOCH_COUNT = EPOCH_COUNT // 8
NARROW_MODEL = "mlp-32"
STAGES = ("scratch", *PREFIX_EPOCH_COUNTS, "branch", "fewer_pixels", "narrow")
COLUMNS = ("objective", "setting", "values", "stage", "epoch", "step", "split", "accuracy", "auroc")

type Weights = dict[str, torch.Tensor]


class CurveRecorder:
    def __init__(self, study: Study, steps_per_epoch: int) -> None:
        self.study, self._steps_per_epoch = study, steps_per_epoch
        training_data, self._test_data = prepare_data(study)
        self._data = DeviceData(training_data, Device.select(study.training.precision))

    def create_trainer(
        self, objective: str, values: dict[str, float], weights: Weights | None = None
    ) -> Trainer:
        trainer = Trainer(self.study.create_recipe(objective, values), self._data)
        if weights:
            trainer.network.load_state_dict(weights)
        return trainer

    def train_epochs(
        self, trainer: Trainer, start: int, end: int, schedule_length: int = EPOCH_COUNT
    ) -> WeightAverage:
        """Return the average of the last weights, over at most half of these steps."""
        step, average = trainer.step, WeightAverage(trainer.network)
        first_index, end_index = start * self._steps_per_epoch, end * self._steps_per_epoch
        total_count = schedule_length * self._steps_per_epoch
        averaged_count = min(MAX_AVERAGED_STEP_COUNT, (end_index - first_index) // 2)
        for index in range(first_index, end_index):
            if (index - first_index) % step.sampler.step_count == 0:
                step.start_epoch(seed=10 * index)
            step.run(index / total_count, (index + 1) / total_count)
            if index >= end_index - averaged_count:
                average.update()
        return average

    def iterate_curve(self, trainer: Trainer, start: int) -> Iterator[tuple[Any, ...]]:
        """Epochs are counted from `start`, where the objective takes over."""
        position = start
        for epoch in FORECAST_EPOCHS:
            if start + epoch >= EPOCH_COUNT:
                break
            average = self.train_epochs(trainer, position, start + epoch)
            position = start + epoch
            with average.apply_weights(trainer._refresh_batch_norm):
                forecast = trainer.run_validation()
            yield epoch, "forecast", forecast.accuracy, forecast.auroc
        self.train_epochs(trainer, position, EPOCH_COUNT)
        final = trainer.run_validation()
        yield EPOCH_COUNT - start, "validation", final.accuracy, final.auroc
        yield EPOCH_COUNT - start, "test", *self._evaluate(trainer)

    def iterate_short_run(self, trainer: Trainer) -> Iterator[tuple[Any, ...]]:
        self.train_epochs(trainer, 0, SHORT_EPOCH_COUNT, SHORT_EPOCH_COUNT)
        final = trainer.run_validation()
        yield SHORT_EPOCH_COUNT, "validation", final.accuracy, final.auroc

    def _evaluate(self, trainer: Trainer) -> tuple[float, float]:
        test = self._test_data
        sets = [self._data.device.to_tensor(rows) for rows in (test.inputs, *test.ood.values())]
        inside, *outside = (collect_prediction(trainer.predictor.queue_outputs(s)) for s in sets)
        score = trainer.recipe.score
        aurocs = [metrics.compute_auroc(inside.scores[score], ood.scores[score]) for ood in outside]
        return float(np.mean(inside.classes == test.labels)), float(np.mean(aurocs))


def list_settings(study: Study, objective: str) -> list[dict[str, float]]:
    """The published values, then a Latin hypercube over the default ranges."""
    published = study.get_published_values(objective)
    ranges = get_searched_ranges(study.get_space(objective))
    settings = [published]
    for point in qmc.LatinHypercube(len(ranges), rng=0).random(SETTING_COUNTS[objective] - 1):
        values = dict(published)
        for (name, bounds), position in zip(ranges.items(), point, strict=True):
            values[name] = float(f"{bounds.from_unit(position):.4g}")
        settings.append(values)
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="a study with no objectives, as in curves/")
    parser.add_argument("output", type=Path, help="a .csv.gz file")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    options = parser.parse_args()
    torch.set_num_threads(1)
    content = yaml.safe_load(options.study.read_text()) | {"objectives": list(SETTING_COUNTS)}
    fewer_pixels = content["data"] | {"image_size": content["data"]["image_size"] // 2}
    narrow_model = content["model"] | {"name": NARROW_MODEL}
    recorder, pixel_proxy, width_proxy = (
        CurveRecorder(Study.model_validate(content | change), options.steps)
        for change in ({}, {"data": fewer_pixels}, {"model": narrow_model})
    )

    baseline = recorder.create_trainer(BASELINE, recorder.study.get_published_values(BASELINE))
    weights, position = {}, 0
    for epoch in (*PREFIX_EPOCH_COUNTS.values(), EPOCH_COUNT):
        recorder.train_epochs(baseline, position, epoch)
        weights[epoch] = {name: w.clone() for name, w in baseline.network.state_dict().items()}
        position = epoch

    def create_stages(objective: str, values: dict[str, float]) -> dict[str, Iterator[Any]]:
        stages = {}
        for stage, start in {"scratch": 0, **PREFIX_EPOCH_COUNTS}.items():
            trainer = recorder.create_trainer(objective, values, weights.get(start))
            stages[stage] = recorder.iterate_curve(trainer, start)
        branch = recorder.create_trainer(objective, values, weights[EPOCH_COUNT])
        stages["branch"] = recorder.iterate_short_run(branch)
        for stage, proxy in ("fewer_pixels", pixel_proxy), ("narrow", width_proxy):
            stages[stage] = proxy.iterate_short_run(proxy.create_trainer(objective, values))
        return {stage: stages[stage] for stage in options.stages}

    with gzip.open(options.output, "wt", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for objective in SETTING_COUNTS:
            for index, values in enumerate(list_settings(recorder.study, objective)):
                for stage, rows in create_stages(objective, values).items():
                    key = objective, index, json.dumps(values), stage
                    try:
                        for epoch, split, accuracy, auroc in rows:
                            result = f"{accuracy:.4f}", f"{auroc:.4f}"
                            writer.writerow([*key, epoch, epoch * options.steps, split, *result])
                    except DivergenceError:
                        continue


if __name__ == "__main__":
    main()
