"""Runs one `TrialRequest` on a worker: training, checkpoints, evaluation, and their results."""

import sys
import time
import traceback
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tuner.core.epoch import EpochMetrics
from tuner.core.state import TrialState
from tuner.core.trial_logs import OUTPUT_FILE, TRACEBACK_FILE
from tuner.data.arrays import TestData
from tuner.data.loaders import DeviceData
from tuner.errors import Unfinished
from tuner.evaluation.evaluator import evaluate_on_test_sets
from tuner.execution.failure_report import format_frames, format_reason
from tuner.execution.output_capture import OutputCapture
from tuner.redaction import redact_secrets
from tuner.search.messages import TrialRequest, TrialResult
from tuner.storage.checkpoint_storage import CHECKPOINT_FILE, RESULTS_DIRECTORY, CheckpointStorage
from tuner.training.calibration import SHORT_RUN_REASON, Calibration, calibrate, get_calibration_key
from tuner.training.checkpoint import Checkpoint
from tuner.training.step import StepMode, describe_failure
from tuner.training.streams import Coroutine, TrialStream
from tuner.training.trainer import DivergenceError, Trainer

# Between rungs, checkpoints are this far apart, or further if writing them is slow.
MIN_CHECKPOINT_INTERVAL_SECONDS = 5.0
MAX_CHECKPOINT_TIME_FRACTION = 0.05


@dataclass
class WorkerContext:
    """What a worker's trials share. `results` and `messages` are queued for the driver."""

    checkpoints: CheckpointStorage
    load_training_data: Callable[[TrialRequest], DeviceData]
    load_test_data: Callable[[str], TestData]
    tags: dict[str, str] = field(default_factory=dict)
    results: list[TrialResult] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    # By `get_calibration_key`, then by the step's `structural_values`.
    calibrations: dict[Hashable, dict[Hashable, Calibration]] = field(default_factory=dict)
    checkpoint_writer: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))


class TrialRunner:
    """A member of the worker's `TrialGroup`."""

    def __init__(self, request: TrialRequest, context: WorkerContext) -> None:
        self.request, self._context = request, context
        self.awaits_decision = False
        self.should_evict = False
        calibration_key = request.training_data_key, get_calibration_key(request.recipe)
        self._calibrations = context.calibrations.setdefault(calibration_key, {})
        self._tags = dict(context.tags)
        self._can_switch_to_eager = False
        self._fallback_mode: StepMode | None = None
        self._checkpoint_write: Future[None] | None = None
        self._next_checkpoint_time = 0.0
        self._reported_epoch_count = 0
        self._best_epoch: EpochMetrics | None = None
        self._output = OutputCapture()

    @property
    def trial_limit(self) -> int | None:
        return min((each.trial_limit for each in self._calibrations.values()), default=None)

    def iterate(self, stream: TrialStream, clock: Callable[[], float]) -> Coroutine[None]:
        return self._output.wrap_coroutine(self._iterate_trial(stream, clock))

    def _iterate_trial(self, stream: TrialStream, clock: Callable[[], float]) -> Coroutine[None]:
        request = self.request
        yield self._is_checkpoint_written
        trainer = self._create_trainer(stream, clock)
        self._reported_epoch_count = 0
        if not trainer.is_finished:
            if trainer.history:
                # A driver that was killed may not have recorded the checkpoint's last epochs.
                yield from self._report_progress(trainer)
            trainer.step.mode = self._select_step_mode(trainer)
        self._next_checkpoint_time = time.monotonic() + MIN_CHECKPOINT_INTERVAL_SECONDS
        while not trainer.is_finished:
            is_rung = len(trainer.history) + 1 in request.rungs
            yield from trainer.iterate_epoch(forecast=is_rung)
            self._tags["step_mode"] = trainer.step.mode.name
            self._tags["step_mode_reason"] = trainer.step.mode.reason
            is_evicted = self.should_evict and not is_rung and not trainer.is_finished
            # The driver acts on these results, so they follow the checkpoint that it relies on.
            yield from self._save_checkpoint(trainer, is_rung or is_evicted or trainer.is_finished)
            if is_evicted:
                self._send_result(trainer, is_evicted=True)
                return
            if not trainer.is_finished:
                yield from self._report_progress(trainer)
        self._send_result(trainer, outcome=TrialState.COMPLETED)
        if request.test_data_key:
            yield lambda: not self._context.results  # Evaluation blocks, and may take minutes.
            self._evaluate(trainer, request.test_data_key)

    def switch_to_eager(self, error: Exception) -> bool:
        """Compiled code lacks features, such as double backward, that a loss may use only late."""
        if not self._can_switch_to_eager or isinstance(error, DivergenceError | Unfinished):
            return False
        self._can_switch_to_eager = False
        self._fallback_mode = StepMode(reason=describe_failure("a faster mode", error))
        return True

    def handle_error(self, error: Exception) -> None:
        if self._checkpoint_write:
            # The driver deletes a diverged trial's directory, which a late write would recreate.
            self._checkpoint_write.exception()
        logs = self._take_logs()
        if isinstance(error, DivergenceError):
            outcome, reason = TrialState.DIVERGED, str(error)
        else:
            outcome, reason = TrialState.FAILED, format_reason(error, self.request.recipe)
            logs[TRACEBACK_FILE] = _sanitize_text("".join(traceback.format_exception(error)))
            print(logs[TRACEBACK_FILE], file=sys.stderr)
            if not isinstance(error, Unfinished):
                self._context.messages.append(format_frames(error, self.request.recipe))
        result = TrialResult(
            self.request.key,
            [],
            self._best_epoch,
            outcome,
            reason,
            type(error).__name__,
            tags=self._tags,
            logs=logs,
        )
        self._context.results.append(result)

    def _create_trainer(self, stream: TrialStream, clock: Callable[[], float]) -> Trainer:
        request, checkpoints = self.request, self._context.checkpoints
        data = self._context.load_training_data(request)
        self._tags["device"] = str(data.device)
        trainer = Trainer(request.recipe, data, request.keep_last, stream, clock)
        trainer.uses_format_1_metrics = request.uses_format_1_metrics
        content = checkpoints.read_file(request.key, CHECKPOINT_FILE)
        if content:
            trainer.restore_checkpoint(Checkpoint.deserialize(content))
        elif request.warm_start_key:
            content = checkpoints.read_file(request.warm_start_key, CHECKPOINT_FILE)
            if not content:
                raise Unfinished("the shared network's checkpoint is missing")
            trainer.load_weights(Checkpoint.deserialize(content))
        return trainer

    def _select_step_mode(self, trainer: Trainer) -> StepMode:
        if self._fallback_mode:
            self._log_step_mode(self._fallback_mode)
            return self._fallback_mode
        self._can_switch_to_eager = True
        values = trainer.step.structural_values
        if values not in self._calibrations:
            # Calibration forbids synchronization on all threads, so pending writes finish first.
            self._context.checkpoint_writer.submit(lambda: None).result()
            step_count = self.request.expected_epochs * trainer.step.sampler.step_count
            self._calibrations[values] = calibrate(self.request.recipe, trainer.data, step_count)
            self._log_step_mode(self._calibrations[values].mode)
        mode = self._calibrations[values].mode
        self._can_switch_to_eager = mode.compiled or mode.captured
        return mode

    def _log_step_mode(self, mode: StepMode) -> None:
        if mode.reason not in ("", SHORT_RUN_REASON):
            objective = self.request.recipe.objective
            self._context.messages.append(f"{objective} uses the {mode.name} step: {mode.reason}.")

    def _save_checkpoint(self, trainer: Trainer, is_required: bool) -> Coroutine[None]:
        """Start a background write if one is due. A required one is also waited for."""
        is_due = time.monotonic() >= self._next_checkpoint_time and self._is_checkpoint_written()
        if not (is_required or is_due):
            return
        yield from self._wait_for_checkpoint()
        writer = self._context.checkpoint_writer
        self._checkpoint_write = writer.submit(self._write_checkpoint, trainer.create_checkpoint())
        if is_required:
            yield from self._wait_for_checkpoint()

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        start = time.monotonic()
        self._context.checkpoints.write_file(
            self.request.key, CHECKPOINT_FILE, checkpoint.serialize()
        )
        interval = (time.monotonic() - start) / MAX_CHECKPOINT_TIME_FRACTION
        self._next_checkpoint_time = start + max(interval, MIN_CHECKPOINT_INTERVAL_SECONDS)

    def _is_checkpoint_written(self) -> bool:
        return self._checkpoint_write is None or self._checkpoint_write.done()

    def _wait_for_checkpoint(self) -> Coroutine[None]:
        """Raises the error of a write that failed."""
        yield self._is_checkpoint_written
        if self._checkpoint_write:
            self._checkpoint_write.result()

    def _evaluate(self, trainer: Trainer, test_key: str) -> None:
        evaluation = evaluate_on_test_sets(trainer, self._context.load_test_data(test_key))
        for name, content in evaluation.files.items():
            self._context.checkpoints.write_file(
                self.request.key, f"{RESULTS_DIRECTORY}/{name}", content
            )
        self._send_result(
            trainer,
            outcome=TrialState.COMPLETED,
            test_metrics=evaluation.metrics,
            detectors=evaluation.detectors,
        )

    def _report_progress(self, trainer: Trainer) -> Coroutine[None]:
        """At a rung, also wait for the driver's decision."""
        epoch = trainer.history[-1]
        self.awaits_decision = epoch.number in self.request.rungs and epoch.forecast is not None
        self._send_result(trainer, awaits_decision=self.awaits_decision)
        yield lambda: not self.awaits_decision

    def _send_result(self, trainer: Trainer, **fields: Any) -> None:
        history = trainer.history
        new_epochs = history[self._reported_epoch_count :]
        self._reported_epoch_count = len(history)
        self._best_epoch = trainer.best_epoch
        result = TrialResult(
            self.request.key,
            new_epochs,
            self._best_epoch,
            tags=dict(self._tags),
            logs=self._take_logs(),
            **fields,
        )
        self._context.results.append(result)

    def _take_logs(self) -> dict[str, str]:
        text = self._output.take_text()
        return {OUTPUT_FILE: _sanitize_text(text)} if text else {}


def _sanitize_text(text: str) -> str:
    """MLflow writes artifacts as UTF-8, which cannot encode a lone surrogate."""
    return redact_secrets(text).encode(errors="backslashreplace").decode()
