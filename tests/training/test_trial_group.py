"""Trials that share a worker: their results, their limit, and their faults."""

import pytest
import torch
from training_helpers import TrainerMember, create_recipe_and_data, run_group

from tuner.device import Device
from tuner.training.trial_group import TrialGroup

CPU = Device(torch.device("cpu"), torch.float32)


class MemoryUser:
    """Holds `size` of a shared `memory` for a few steps, and raises if there is not enough."""

    def __init__(self, memory, size, smaller_size=None, trial_limit=8):
        self.memory, self.size, self.smaller_size = memory, size, smaller_size
        self.trial_limit = trial_limit
        self.is_finished, self.error = False, None

    def iterate(self, stream, clock):
        if self.size > self.memory["free"]:
            raise torch.OutOfMemoryError("injected")
        self.memory["free"] -= self.size
        self.memory["min_free"] = min(self.memory["free"], self.memory.get("min_free", 10**9))
        yield from [None] * 5
        self.memory["free"] += self.size
        self.is_finished = True

    def switch_to_eager(self, error):
        can_reduce = self.smaller_size not in (None, self.size)
        if can_reduce:
            self.size = self.smaller_size
        return can_reduce

    def handle_error(self, error):
        self.error = error


def test_group_gives_the_losses_of_its_trials_alone(workspace):
    """With dropout, and with CSI and JEM, which draw from torch's default generator."""
    trials = [
        create_recipe_and_data(workspace, name, CPU, model="mlp-32")
        for name in ("contreg", "contrank", "csi", "jem", "swag")
    ]
    grouped = [TrainerMember(*trial) for trial in trials]
    run_group(TrialGroup(CPU), grouped)
    for trial, member in zip(trials, grouped, strict=True):
        alone = TrainerMember(*trial)
        run_group(TrialGroup(CPU), [alone])
        assert len(alone.losses) == 3
        assert member.losses == alone.losses
        assert member.history[1].concurrent_trials == pytest.approx(5, abs=0.1)
        assert alone.history[1].concurrent_trials == pytest.approx(1, abs=0.1)


def test_smallest_trial_limit_bounds_the_group():
    memory = {"free": 10}
    members = [MemoryUser(memory, 1, trial_limit=limit) for limit in (3, 2, 3, 3, 3)]
    group = TrialGroup(CPU)
    for member in members:
        group.add(member)
    group.advance()
    assert memory["free"] == 8
    run_group(group, [])
    assert memory["min_free"] == 7
    assert all(member.is_finished for member in members)


def test_out_of_memory_lowers_the_limit_and_retries():
    memory, notes = {"free": 10}, []
    members = [MemoryUser(memory, 3) for _ in range(8)]
    group = TrialGroup(CPU, notes.append)
    run_group(group, members)
    assert all(member.is_finished for member in members)
    assert group.trial_limit == 3
    assert "trial limit is now 3" in notes[-1]


def test_memory_held_for_ended_trials_is_freed_without_lowering_the_limit(monkeypatch):
    memory, group = {"free": 10}, TrialGroup(CPU)
    run_group(group, [MemoryUser(memory, 1) for _ in range(3)])
    memory["free"] = 0
    monkeypatch.setattr(Device, "release_memory", lambda device: memory.update(free=10))
    member = MemoryUser(memory, 5)
    run_group(group, [member])
    assert member.is_finished
    assert group.trial_limit is None


def test_trial_that_does_not_fit_alone_uses_less_memory():
    member = MemoryUser({"free": 10}, 12, smaller_size=9)
    run_group(TrialGroup(CPU), [member])
    assert member.is_finished


def test_trial_that_never_fits_fails_alone_and_leaves_no_limit():
    memory = {"free": 10}
    members = [MemoryUser(memory, size) for size in (1, 1, 11, 1)]
    group = TrialGroup(CPU)
    run_group(group, members)
    assert [member.is_finished for member in members] == [True, True, False, True]
    assert isinstance(members[2].error, torch.OutOfMemoryError)
    assert group.trial_limit is None


def test_error_ends_only_its_own_trial():
    memory = {"free": 10}
    members = [MemoryUser(memory, size) for size in (1, "not a number", 1)]
    run_group(TrialGroup(CPU), members)
    assert [member.is_finished for member in members] == [True, False, True]
    assert isinstance(members[1].error, TypeError)


def test_corrupted_device_ends_the_worker_and_charges_no_trial(monkeypatch):
    def raise_device_error(device):
        raise torch.AcceleratorError("device-side assert triggered")

    monkeypatch.setattr(Device, "synchronize", raise_device_error)
    member = MemoryUser({"free": 10}, "not a number")
    with pytest.raises(torch.AcceleratorError):
        run_group(TrialGroup(CPU), [member])
    assert member.error is None
