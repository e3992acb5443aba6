"""The epoch loop: resumable, and keeping its best epoch's weights.

Each `iterate_…` method is a coroutine that yields instead of waiting for the device, so that
other trials can queue their work meanwhile.
"""

import time
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from tuner.config.recipe import Recipe
from tuner.core.epoch import EpochMetrics
from tuner.core.selection import select_best_epoch
from tuner.data.loaders import BatchSampler, DeviceData
from tuner.evaluation import metrics
from tuner.evaluation.inference import Predictor, collect_prediction
from tuner.evaluation.validation_scores import compute_validation_scores
from tuner.training.checkpoint import Checkpoint
from tuner.training.step import TrainStep
from tuner.training.streams import Condition, Coroutine, TrialStream, create_stream
from tuner.training.tuned_metric import compute_fpr95, compute_tuned_utility
from tuner.training.validation import Validation, compute_auroc_standard_error
from tuner.training.weight_average import WeightAverage

# How often the loss is copied to the host and checked for divergence.
STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 50}
# A GPU has this many intervals queued beyond the one that is waited for.
MAX_PENDING_CHECKS = 1


class DivergenceError(Exception):
    """The loss or the network's outputs stopped being finite."""


class Trainer:
    """All randomness comes from the seed and the epoch's number, so a checkpoint needs none.

    `clock` measures the trial's share of the worker's time.
    """

    def __init__(
        self,
        recipe: Recipe,
        data: DeviceData,
        keep_last: bool = False,
        stream: TrialStream | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.recipe, self.data, self._clock = recipe, data, clock
        self.stream = stream or create_stream(data.device)
        self.history: list[EpochMetrics] = []
        # Unbalanced accuracy and no standard error, to continue what release 0.1.0 began.
        self.uses_format_1_metrics = False
        with self.stream.activate():
            self.step = TrainStep(recipe, data, self.stream, self._derive_seed())
            self.network, self.objective = self.step.network, self.step.objective
            self._keeps_last = keep_last or self.objective.judged_at_the_end
            best_weights = {} if self._keeps_last else self.network.state_dict()
            self._best_weights = {name: value.clone() for name, value in best_weights.items()}
        self.stream.synchronize()
        self.predictor = Predictor(self.network, self.objective, data.normalize)

    @property
    def is_finished(self) -> bool:
        return len(self.history) >= self.recipe.training.own_stage.epochs

    @property
    def best_epoch(self) -> EpochMetrics:
        return select_best_epoch(self.history, self.objective.uses_outliers)

    def run_epoch(self, forecast: bool = False) -> None:
        self.stream.run_coroutine(self.iterate_epoch(forecast))

    def run_training(self) -> float:
        return self.stream.run_coroutine(self.iterate_training())

    def run_validation(self) -> Validation:
        return self.stream.run_coroutine(self.iterate_validation())

    def iterate_epoch(self, forecast: bool = False) -> Coroutine[None]:
        """Train and validate. After the last epoch the network rolls back to the best one."""
        start, wall_start = self._clock(), time.perf_counter()
        number = len(self.history) + 1
        is_last = number == self.recipe.training.own_stage.epochs
        average = WeightAverage(self.network) if forecast else None
        loss = yield from self.iterate_training(average)
        read_loss_terms = self.step.loss_terms.queue_means()  # Validation waits for the copy.
        if is_last:
            self.objective.finish(self.network, self._refresh_batch_norm)
        validation = yield from self.iterate_validation()
        forecast_metrics = None
        if average:
            with average.apply_weights(self._refresh_batch_norm):
                averaged = yield from self.iterate_validation()
            forecast_metrics = averaged.accuracy, averaged.utility
        seconds, wall_seconds = self._clock() - start, time.perf_counter() - wall_start
        epoch = EpochMetrics(
            number,
            loss,
            accuracy=validation.accuracy,
            auroc=validation.auroc,
            auroc_standard_error=validation.auroc_standard_error,
            tuned_utility=validation.tuned_utility,
            seconds=seconds,
            end_time=time.time(),
            forecast=forecast_metrics,
            is_provisional=self._keeps_last and not is_last,
            images_per_second=self.step.sampler.images_per_epoch / wall_seconds,
            concurrent_trials=round(wall_seconds / seconds, 1),
            peak_memory_bytes=self.data.device.get_peak_memory(),
            loss_terms=read_loss_terms(),
            learning_rate=self.step.learning_rate,
            fpr95=validation.fpr95,
            set_aurocs=validation.set_aurocs,
        )
        self.history.append(epoch)
        if self._keeps_last:
            return
        if self.best_epoch is epoch:
            for name, value in self.network.state_dict().items():
                self._best_weights[name].copy_(value)
        if is_last:
            self.network.load_state_dict(self._best_weights)

    def iterate_training(self, average: WeightAverage | None = None) -> Coroutine[float]:
        """One pass over the data; returns its mean loss. `average` follows its second half."""
        training, step_count = self.recipe.training, self.step.sampler.step_count
        epoch_index = len(self.history)
        check_interval = STEPS_BETWEEN_CHECKS[self.data.device.torch_device.type]
        earlier_epochs = training.epochs if training.warm_start else 0
        self.step.start_epoch(self._derive_seed(earlier_epochs + epoch_index + 1))
        pending_checks: deque[tuple[int, Tensor, Condition]] = deque()
        for number in range(1, step_count + 1):
            before = (epoch_index + (number - 1) / step_count) / training.own_stage.epochs
            after = (epoch_index + number / step_count) / training.own_stage.epochs
            self.step.run(before, after)
            if average and number > step_count // 2:
                average.update()
            is_last = number == step_count
            if is_last or number % check_interval == 0:
                loss_sum = self.step.loss_sum.to("cpu", non_blocking=True)
                pending_checks.append((number, loss_sum, self.stream.record_event()))
            while pending_checks:
                checked_number, loss_sum, is_copied = pending_checks[0]
                if not is_copied():
                    if not is_last and len(pending_checks) <= MAX_PENDING_CHECKS:
                        break
                    yield is_copied
                pending_checks.popleft()
                if not np.isfinite(float(loss_sum)):
                    raise DivergenceError(
                        f"the loss was not finite at epoch {epoch_index + 1}, step {checked_number}"
                    )
            yield None
        return float(loss_sum) / step_count

    def iterate_validation(self) -> Coroutine[Validation]:
        """AUROC is the mean over the validation OOD sets."""
        sets = [self.data.validation_inputs, *self.data.validation_ood]
        outputs = [self.predictor.queue_outputs(rows) for rows in sets]
        yield self.stream.record_event()
        predictions = [collect_prediction(each) for each in outputs]
        id_scores, *ood_scores = compute_validation_scores(
            self.recipe.score, predictions, self.predictor, self.data
        )
        if not all(np.isfinite(scores).all() for scores in (id_scores, *ood_scores)):
            raise DivergenceError(
                f"the outputs were not finite after epoch {len(self.history) + 1}"
            )
        predicted, labels = predictions[0].classes, self.data.validation_labels
        set_aurocs = [metrics.compute_auroc(id_scores, scores) for scores in ood_scores]
        auroc, fpr95 = float(np.mean(set_aurocs)), compute_fpr95(id_scores, ood_scores)
        if self.uses_format_1_metrics:
            return Validation(float(np.mean(predicted == labels)), auroc, None, fpr95, set_aurocs)
        standard_error = compute_auroc_standard_error(id_scores, ood_scores)
        # Rounded, so that epochs with equal error counts tie whatever the order of summation.
        accuracy = round(metrics.compute_balanced_accuracy(predicted, labels), 12)
        tuned_utility = compute_tuned_utility(self.recipe.metric, id_scores, ood_scores)
        return Validation(accuracy, auroc, standard_error, fpr95, set_aurocs, tuned_utility)

    @torch.no_grad()
    def _refresh_batch_norm(self) -> None:
        self.network.train()
        # A user's model may keep some layers in evaluation mode, with their pretrained statistics.
        momenta = {
            module: module.momentum
            for module in self.network.modules()
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.training
        }
        if not momenta:
            return
        sampler = BatchSampler(self.data, self.recipe.training, self.objective.uses_outliers)
        sampler.start_epoch(seed=0)
        batch_count = min(max(2, sampler.step_count // 20), 16, sampler.step_count)
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None  # An equal-weight mean over the forward passes.
        for _ in range(batch_count):
            self.objective.loss(self.network, sampler.sample_batch())
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def create_checkpoint(self) -> Checkpoint:
        """A finished run needs only its best weights."""
        with self.stream.activate():
            tensors = {
                name: value.clone(memory_format=torch.contiguous_format)
                for name, value in self._get_state().items()
            }
            scaler_state = self.step.scaler.state_dict()
        self.stream.synchronize()
        return Checkpoint(tensors, list(self.history), scaler_state)

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.history = list(checkpoint.history)
        self.uses_format_1_metrics = any(each.auroc_standard_error is None for each in self.history)
        with self.stream.activate():
            if checkpoint.scaler_state:
                self.step.scaler.load_state_dict(checkpoint.scaler_state)
            # In place, to keep the addresses and layouts that graphs and fused kernels rely on.
            for name, value in self._get_state().items():
                value.copy_(checkpoint.tensors[name])
        self.stream.synchronize()

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Take the weights of another, finished run."""
        with self.stream.activate():
            for name, value in self.network.state_dict().items():
                if not name.startswith("own."):
                    value.copy_(checkpoint.tensors[f"network.{name}"])
        self.stream.synchronize()

    def _get_state(self) -> dict[str, Tensor]:
        groups = {"network": self.network.state_dict()}
        if not self.is_finished:
            groups["kept"] = self._best_weights
            groups["optimiser"] = {
                f"{name}.{part}": value
                for name, parameter in self.network.named_parameters()
                for part, value in self.step.optimizer.state[parameter].items()
            }
        return {
            f"{group}.{name}": value
            for group, tensors in groups.items()
            for name, value in tensors.items()
        }

    def _derive_seed(self, epoch: int = 0) -> int:
        return int(np.random.SeedSequence([self.recipe.seed, epoch]).generate_state(1)[0])
