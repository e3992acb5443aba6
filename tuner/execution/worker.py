"""The Ray Tune trainable: one process on one device, which trains the trials that it is sent."""

import os
import time
from typing import Any

import ray
import torch
from ray import tune

from tuner.config import plugins
from tuner.data.loaders import DeviceData
from tuner.device import Device, check_gpu, keep_freed_memory
from tuner.execution.trial_runner import TrialRunner, WorkerContext
from tuner.search.messages import Instructions, TrialRequest, WorkerConfig, WorkerStatus
from tuner.storage.checkpoint_storage import CheckpointStorage
from tuner.training.trial_group import TrialGroup

# The longest Tune step without a result. The driver can send instructions only between steps.
STATUS_INTERVAL_SECONDS = 0.5
# A result waits this long for trials to queue work, which the GPU runs while the driver replies.
MAX_RESULT_DELAY_SECONDS = 0.02


class Worker(tune.Trainable):
    """A Tune trial lasts while the worker has tasks. The actor, its data and its compiled code are
    reused by the next one.
    """

    def setup(self, config: dict[str, Any], worker_config: WorkerConfig | None = None) -> None:
        assert worker_config
        keep_freed_memory()
        os.environ.update(worker_config.credentials)
        plugins.PLUGINS.update(worker_config.plugins)
        self._dataset_references = worker_config.dataset_references
        self._has_gpu = bool(ray.get_gpu_ids())
        if self._has_gpu:
            check_gpu(0)  # Otherwise its trials would silently train on the CPU.
        self._device_data: dict[tuple[str, Device], DeviceData] = {}
        self._context = WorkerContext(
            CheckpointStorage(worker_config.checkpoint_root),
            load_training_data=self._load_training_data,
            load_test_data=lambda key: ray.get(self._dataset_references[key]),
            tags={"node": ray.util.get_node_ip_address(), "worker": str(os.getpid())},
        )
        self._group = TrialGroup(Device.select(gpu=self._has_gpu), self._context.messages.append)
        self._runners: dict[str, TrialRunner] = {}
        self._instructions: list[Instructions] = []
        self._has_sent_handle = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._instructions = [Instructions(cancelled=list(self._runners))]
        self._has_sent_handle = False
        return True

    def send_instructions(self, instructions: Instructions) -> None:
        """The driver calls this on the actor, since Tune has no input for a running trial.

        The next step applies them, because Tune sees only the errors of steps.
        """
        self._instructions.append(instructions)

    def step(self) -> dict[str, Any]:
        if not self._has_sent_handle:
            self._has_sent_handle = True
            return {"status": WorkerStatus(actor=ray.get_runtime_context().current_actor)}
        while self._instructions:
            self._apply_instructions(self._instructions.pop(0))
        self._train_until_result()
        results, messages = self._context.results, self._context.messages
        status = WorkerStatus(results.copy(), self._group.trial_limit, messages.copy())
        results.clear()
        messages.clear()
        return {"status": status}

    def _apply_instructions(self, instructions: Instructions) -> None:
        for key in instructions.cancelled:
            self._group.remove(self._runners.pop(key))
        for key in instructions.continued:
            self._runners[key].awaits_decision = False
        for key in instructions.evicted:
            self._runners[key].should_evict = True
        for request in instructions.new_trials:
            torch.set_num_threads(request.recipe.resources.cpus)
            self._runners[request.key] = TrialRunner(request, self._context)
            self._group.add(self._runners[request.key])

    def _train_until_result(self) -> None:
        deadline = time.monotonic() + STATUS_INTERVAL_SECONDS
        while self._group.members and time.monotonic() < deadline:
            has_advanced = self._group.advance()
            if self._context.results:
                if not has_advanced:
                    return
                deadline = min(deadline, time.monotonic() + MAX_RESULT_DELAY_SECONDS)

    def _load_training_data(self, request: TrialRequest) -> DeviceData:
        """Trials with the same data share one copy on the device."""
        device = Device.select(request.recipe.training.precision, gpu=self._has_gpu)
        cache_key = request.training_data_key, device
        if cache_key not in self._device_data:
            self._context.checkpoints.check_marker()
            self._evict_unused_data()
            arrays = ray.get(self._dataset_references[request.training_data_key])
            self._device_data[cache_key] = DeviceData(arrays, device)
        return self._device_data[cache_key]

    def _evict_unused_data(self) -> None:
        used_keys = {runner.request.training_data_key for runner in self._runners.values()}
        for data_key, device in list(self._device_data):
            if data_key not in used_keys:
                del self._device_data[data_key, device]
