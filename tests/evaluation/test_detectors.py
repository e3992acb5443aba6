import json

import numpy as np
import pytest
import torch
from helpers import CliWorkspace
from pytorch_ood import detector as reference
from scipy.special import expit
from scipy.stats import norm, spearmanr
from torch.nn import functional as F

from tuner.config.catalog import DETECTORS
from tuner.config.loader import load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.evaluation import metrics
from tuner.evaluation.posthoc.base import FeatureExtractor, TrainingSet
from tuner.evaluation.posthoc.tuning import DETECTOR_CLASSES, tune_detectors
from tuner.training.trainer import Trainer


@pytest.fixture(scope="module")
def trainer(tmp_path_factory, data_directory):
    workspace = CliWorkspace(tmp_path_factory.mktemp("detectors"), data_directory)
    name = "outlier_exposure"
    study = load_study(workspace.write_study(model={"name": "wrn-10-1"}, objectives=[name]))
    data = DeviceData(prepare_data(study)[0], Device.select("fp32", gpu=False))
    trainer = Trainer(study.create_recipe(name, study.get_published_values(name)), data)
    while not trainer.is_finished:
        trainer.run_epoch()
    return trainer


@pytest.fixture
def extractor(trainer):
    return FeatureExtractor(trainer.predictor, trainer.data.device)


@pytest.fixture
def training_set(trainer, extractor):
    return TrainingSet(extractor, trainer.data)


def fit_reference_detector(name, settings, network, data):
    head, std = network.head, list(np.divide(data.spec.std, 255))
    match name:
        case "odin":
            epsilon, temperature = settings["epsilon"], settings["temperature"]
            detector = reference.ODIN(network, None, epsilon, temperature, std)
        case "mahalanobis":
            detector = reference.MahalanobisODIN(network.features, settings["epsilon"], std)
        case "knn":
            detector = reference.KNN(network.features, settings["k"])
        case "vim":
            dimensions = settings["dimensions"]
            detector = reference.ViM(network.features, dimensions, head.weight, head.bias)
        case "react":
            detector = reference.ReAct(network.features, head, percentile=settings["percentile"])
        case "ash":
            detector = reference.ASH(
                network.body[:-1], lambda x: head(x.flatten(1)), percentile=settings["percentile"]
            )
        case "rmds":
            detector = reference.RMD(network.features)
        case "mahalanobis_l2":
            detector = reference.Mahalanobis(lambda x: F.normalize(network.features(x)))
        case "scale":
            detector = reference.SCALE(
                network.body[:-1], lambda x: head(x.flatten(1)), percentile=settings["percentile"]
            )
        case "fdbd":
            detector = reference.fDBD(network.features, head)
        case "nnguide":
            detector = reference.NNGuide(network.features, head, settings["k"])
    return detector.fit([(data.normalize(data.inputs), data.labels)])


def test_every_detector_name_has_a_class():
    assert list(DETECTOR_CLASSES) == list(DETECTORS)


@pytest.mark.parametrize("name", sorted(set(DETECTORS) - {"dose"}))
def test_detector_agrees_with_the_pytorch_ood_pipeline(trainer, extractor, training_set, name):
    detector, data = DETECTOR_CLASSES[name].fit(training_set), trainer.data
    rows = torch.cat([data.validation_inputs[:60], data.validation_ood[0][:60]])
    grid = [*detector.grid[:1], *detector.grid[1:][-1:]]
    results = detector.compute_scores(extractor.extract_batch(rows), grid)
    for settings, actual in zip(grid, results, strict=True):
        reference_detector = fit_reference_detector(name, settings, extractor.network, data)
        expected = reference_detector(data.normalize(rows)).detach()
        if name == "odin":
            actual = -(-actual).sigmoid()  # From the log-odds to minus the largest softmax.
        tolerances = {"rtol": 1e-4}
        if name.startswith("mahalanobis"):
            # Its covariance is a sum, not a mean, and it halves the squared distance.
            expected *= 2 * len(data.inputs)
            tolerances = {"rtol": 0.02}
        if name == "rmds":
            expected *= len(data.inputs)
            tolerances = {"rtol": 0.02, "atol": 0.5}
        np.testing.assert_allclose(actual, expected, **tolerances)
        assert spearmanr(actual, expected).statistic > 0.999


def test_odin_perturbs_and_ranks_inputs_whose_softmax_is_saturated(trainer, extractor):
    extractor.network.head.weight *= 1000
    batch = extractor.extract_batch(trainer.data.validation_inputs[:40])
    grid = [{"temperature": 1, "epsilon": epsilon} for epsilon in (0, 0.001)]
    original, perturbed = DETECTOR_CLASSES["odin"](extractor, {}).compute_scores(batch, grid)
    assert len(original.unique()) == len(original)
    assert (perturbed < original).all()


def test_logit_scores_agree_with_pytorch_ood(trainer):
    rows, network = trainer.data.validation_ood[0], trainer.network
    inputs, actual = trainer.data.normalize(rows), trainer.predictor.predict(rows).scores
    actual["confidence"] = -expit(-actual["confidence"])
    reference_classes = {
        "confidence": reference.MaxSoftmax,
        "entropy": reference.Entropy,
        "energy": reference.EnergyBased,
    }
    for score, reference_class in reference_classes.items():
        expected = reference_class(network)(inputs).detach()
        np.testing.assert_allclose(actual[score], expected, atol=1e-5)


def test_mc_dropout_agrees_with_pytorch_ood(trainer):
    rows = trainer.data.validation_ood[0][:30]
    expected = reference.MCD(trainer.network, 300, "mean")(trainer.data.normalize(rows))
    log_odds = trainer.predictor.predict_with_dropout(rows, 300).scores["confidence"]
    np.testing.assert_allclose(-expit(-log_odds), expected, atol=0.04)


def test_dose_is_minus_the_summed_log_density(trainer, extractor, training_set):
    detector = DETECTOR_CLASSES["dose"].fit(training_set)
    batch = extractor.extract_batch(trainer.data.validation_inputs[:20])
    centers = detector.compute_statistics(extractor.network.head, training_set.features)
    statistics = detector.compute_statistics(extractor.network.head, batch.features)
    bandwidths = 2 * centers.std(1, ddof=1) * centers.shape[1] ** -0.2
    kernels = norm.pdf(statistics[:, :, None], centers[:, None], bandwidths[:, None, None])
    (actual,) = detector.compute_scores(batch, [{"bandwidth": 2}])
    np.testing.assert_allclose(actual, -np.log(kernels.mean(2)).sum(0))


def test_tuning_selects_the_best_settings_and_no_score_is_inverted(trainer, extractor):
    data = trainer.data
    batches = [extractor.extract_batch(x) for x in (data.validation_inputs, *data.validation_ood)]
    for name, tuned in tune_detectors(extractor, data, list(DETECTORS)).items():
        detector = tuned.detector
        scores_by_set = [detector.compute_scores(batch, detector.grid) for batch in batches]
        aurocs = [metrics.compute_auroc(*pair) for pair in zip(*scores_by_set, strict=True)]
        assert tuned.auroc == max(aurocs) > 0.7, name
        assert metrics.compute_auroc(*map(tuned.compute_scores, batches)) == tuned.auroc


def test_detectors_are_added_to_a_finished_search_without_training(search_copy):
    def read_durations():
        trials = search_copy.get_runs("trial")
        return [search_copy.get_metric_history(run, "seconds") for run in trials]

    durations = read_durations()
    search_copy.run("search", search_copy.write_study(detectors=["ODIN", "knn"]))
    assert read_durations() == durations
    winner = search_copy.get_status()["objectives"]["contreg"]["winner"]
    assert winner["test"]["test_auroc/unseen/odin"] > 0.7
    assert winner["test"]["detector_val_auroc/knn"] > 0.7
    settings = json.loads(search_copy.mlflow.get_run(winner["run_id"]).data.tags["detectors"])
    assert set(settings["odin"]) == {"temperature", "epsilon"}
