"""Each objective's step and each detector, relative to the network passes that it requires."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

import objectives
from benchmarks.epoch import create_benchmark_study, generate_random_images
from tuner.data.arrays import LabelEmbeddings
from tuner.data.loaders import DeviceData
from tuner.device import Device, keep_freed_memory
from tuner.evaluation.posthoc.base import FeatureExtractor
from tuner.evaluation.posthoc.tuning import DETECTOR_CLASSES
from tuner.training.trainer import Trainer

# In cross-entropy steps. Each of JEM's 20 SGLD steps needs no gradient of the weights.
REQUIRED_STEPS = {"csi": 8, "jem": 2 + 20 * 2 / 3}
# In forward passes: a gradient of the input costs two, and the perturbed input one more.
REQUIRED_PASSES = {"odin": 3, "mahalanobis": 3}


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the minimum of three runs."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="wrn-10-1")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    embeddings = LabelEmbeddings(
        list(np.random.default_rng(0).normal(size=(5, 10, 384)).astype("f"))
    )
    images = replace(generate_random_images(128 * options.steps), label_embeddings=embeddings)
    data = DeviceData(images, Device.select())
    # In a run of one epoch, SWAG collects an iterate at every late step, which is its worst case.
    study = create_benchmark_study(options.model, 0, {"epochs": 1, "lr": 1e-4}, False)
    data_config = study.data.model_copy(
        update={"label_embeddings": ["noise"] * len(embeddings.arrays)}
    )
    study = study.model_copy(update={"data": data_config})

    def create_trainer(name: str) -> Trainer:
        return Trainer(study.create_recipe(name, study.get_published_values(name)), data)

    baseline = create_trainer("cross_entropy")
    for name, method_class in objectives.get_builtin_objectives().items():
        cost = measure_seconds(create_trainer(name).run_training) / measure_seconds(
            baseline.run_training
        )
        required = REQUIRED_STEPS.get(name, 1 + method_class.uses_outliers)
        print(f"{name:18} {cost:5.2f} cross-entropy steps; requires {required:.3g}", flush=True)

    extractor = FeatureExtractor(baseline.predictor, data)
    batch = extractor.extract_batch(data.inputs)
    with torch.no_grad():
        pass_seconds = measure_seconds(
            lambda: [extractor.network(x).cpu() for x in extractor.iterate_inputs(batch)]
        )
    for name, method_class in DETECTOR_CLASSES.items():
        detector = method_class(extractor)
        cost = (
            measure_seconds(lambda d=detector: d.compute_scores(batch, d.grid[-1:])[0].cpu())
            / pass_seconds
        )
        print(f"{name:18} {cost:5.2f} more fp32 passes; requires {REQUIRED_PASSES.get(name, 0)}")
    predict_seconds = measure_seconds(lambda: baseline.predictor.predict(data.inputs))
    cost = (
        measure_seconds(lambda: baseline.predictor.predict_with_dropout(data.inputs))
        / predict_seconds
    )
    print(f"{'mc_dropout':18} {cost:5.2f} passes; requires 30")


if __name__ == "__main__":
    main()
