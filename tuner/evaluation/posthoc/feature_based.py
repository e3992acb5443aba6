"""pytorch-ood's KNN, NNGuide, ViM, ReAct, ASH, SCALE and fDBD, on the network's last features."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from pytorch_ood import detector
from torch import Tensor

from tuner.evaluation.posthoc.base import (
    FeatureBatch,
    FeatureExtractor,
    PosthocDetector,
    Settings,
    State,
    TrainingSet,
)

Scorer = Callable[[Tensor], Tensor]

# NNGuide holds a similarity for each of this many rows and each training row.
NNGUIDE_BATCH_SIZE = 512


class _FeatureDetector(PosthocDetector):
    """Has one pytorch-ood detector for each element of the grid that is used."""

    def __init__(self, extractor: FeatureExtractor, state: State) -> None:
        super().__init__(extractor, state)
        self.head = extractor.network.head
        self.grid = self.create_grid()
        self._scorers: dict[int, Scorer] = {}

    @abstractmethod
    def create_grid(self) -> list[Settings]: ...

    @abstractmethod
    def create_scorer(self, settings: Settings) -> Scorer: ...

    def compute_scores(self, batch: FeatureBatch, grid: Sequence[Settings]) -> list[Tensor]:
        return [self._get_scorer(settings)(batch.features) for settings in grid]

    def _get_scorer(self, settings: Settings) -> Scorer:
        index = self.grid.index(settings)
        if index not in self._scorers:
            self._scorers[index] = self.create_scorer(settings)
        return self._scorers[index]


class _NeighborDetector(_FeatureDetector):
    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        return {"features": training_set.features, "labels": training_set.labels}

    def create_grid(self) -> list[Settings]:
        return [{"k": k} for k in (1, 10, 50, 200) if k <= len(self.state["features"])]


class KNN(_NeighborDetector):
    def create_scorer(self, settings: Settings) -> Scorer:
        knn = detector.KNN(None, int(settings["k"]), algorithm="brute")
        knn.fit_features(self.state["features"].cpu(), self.state["labels"].cpu())
        scorer: Scorer = knn.predict_features
        return scorer


class NNGuide(_NeighborDetector):
    def create_scorer(self, settings: Settings) -> Scorer:
        nnguide = detector.NNGuide(None, self.head, int(settings["k"]))
        nnguide.fit_features(self.state["features"], self.state["labels"])

        def score_features(features: Tensor) -> Tensor:
            batches = features.split(NNGUIDE_BATCH_SIZE)
            return torch.cat([nnguide.predict_features(batch) for batch in batches])

        return score_features


class ViM(_FeatureDetector):
    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        head, state = training_set.extractor.network.head, {}
        for dimensions in cls._list_dimensions(head.in_features):
            vim = detector.ViM(None, dimensions, head.weight, head.bias)
            vim.fit_features(training_set.features, training_set.labels)
            state[f"subspace.{dimensions}"] = vim.principal_subspace
            state[f"alpha.{dimensions}"] = torch.tensor(vim.alpha, dtype=torch.float64)
        return state

    @staticmethod
    def _list_dimensions(feature_count: int) -> list[int]:
        return [feature_count * eighths // 8 for eighths in (1, 2, 4, 6)]

    def create_grid(self) -> list[Settings]:
        return [{"dimensions": each} for each in self._list_dimensions(self.head.in_features)]

    def create_scorer(self, settings: Settings) -> Scorer:
        dimensions = int(settings["dimensions"])
        vim = detector.ViM(None, dimensions, self.head.weight, self.head.bias)
        vim.principal_subspace = self.state[f"subspace.{dimensions}"]
        vim.alpha = float(self.state[f"alpha.{dimensions}"])
        scorer: Scorer = vim.predict_features
        return scorer


class ReAct(_FeatureDetector):
    percentiles = (0.85, 0.9, 0.95, 0.99)

    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        head, state = training_set.extractor.network.head, {}
        for percentile in cls.percentiles:
            react = detector.ReAct(None, head, percentile=percentile)
            react.fit_feature_maps(training_set.features, training_set.labels)
            state[f"threshold.{percentile}"] = torch.tensor(react.threshold, dtype=torch.float64)
        return state

    def create_grid(self) -> list[Settings]:
        return [{"percentile": fraction} for fraction in self.percentiles]

    def create_scorer(self, settings: Settings) -> Scorer:
        threshold = float(self.state[f"threshold.{settings['percentile']}"])
        scorer: Scorer = detector.ReAct(None, self.head, threshold).predict_feature_maps
        return scorer


class ASH(_FeatureDetector):
    """The variant ASH-S."""

    def create_grid(self) -> list[Settings]:
        return [{"percentile": fraction} for fraction in (0.1, 0.35, 0.65, 0.8, 0.9, 0.95)]

    def create_scorer(self, settings: Settings) -> Scorer:
        ash = detector.ASH(None, lambda x: self.head(x.flatten(1)), "ash-s", settings["percentile"])
        return lambda features: ash.predict_feature_maps(features[:, :, None, None])


class SCALE(_FeatureDetector):
    def create_grid(self) -> list[Settings]:
        return [{"percentile": fraction} for fraction in (0.1, 0.35, 0.65, 0.75, 0.85, 0.95)]

    def create_scorer(self, settings: Settings) -> Scorer:
        scale = detector.SCALE(None, lambda x: self.head(x.flatten(1)), settings["percentile"])
        return lambda features: scale.predict_feature_maps(features[:, :, None, None])


class FDBD(_FeatureDetector):
    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        return {"mean": training_set.features.mean(0, keepdim=True)}

    def create_grid(self) -> list[Settings]:
        return [{}]

    def create_scorer(self, settings: Settings) -> Scorer:
        fdbd = detector.fDBD(None, self.head).fit_features(self.state["mean"])
        scorer: Scorer = fdbd.predict_features
        return scorer
